package redismove

import (
	"context"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// A kind is a reply to TYPE.
type kind string

const (
	kindString    kind = "string"
	kindList      kind = "list"
	kindSet       kind = "set"
	kindSortedSet kind = "zset"
	kindHash      kind = "hash"
	kindStream    kind = "stream"
)

// firstExpiringHash is the lowest first byte of the dump of a hash whose fields
// expire, in both Redis and Valkey.
const firstExpiringHash = 22

// An item is a key as it was a moment ago. If it has changed since, it is reported
// and copied again, so nothing here needs to be read at one moment.
type item struct {
	key  []byte
	kind kind
	size int64
}

func (src *source) describe(ctx context.Context, keys ...[]byte) ([]item, error) {
	var questions []pool.Request
	for _, key := range keys {
		questions = append(questions, cmd("TYPE", key), cmd("MEMORY", "USAGE", key))
	}
	replies, err := src.ask(ctx, questions...)
	if err != nil {
		return nil, err
	}
	items := make([]item, len(keys))
	for i, key := range keys {
		items[i] = item{key, kind(replies[2*i].Text()), replies[2*i+1].Int() + keyOverhead}
	}
	return items, nil
}

// isLarge is false for a module's type, which has no pieces.
func (a *Attempt) isLarge(it item) bool {
	return it.size > a.sizes.whole && (readers[it.kind] != nil || it.kind == kindStream)
}

// copyKeys makes the destinations equal to the source in some keys, and lists
// those that are too large for that.
func (a *Attempt) copyKeys(ctx context.Context, src *source, keys [][]byte) error {
	for some := range slices.Chunk(keys, maxBatch) {
		src.copiedAny = true
		items, err := src.describe(ctx, some...)
		if err != nil {
			return err
		}
		var batch []item
		var size int64
		for _, it := range items {
			if src.streams.remove(it.key); src.large.keys[string(it.key)] != nil {
				src.markDirty(it.key)
				continue
			}
			if a.isLarge(it) {
				if slices.Contains(src.leaves(it.key).colocated, src) {
					return src.blame(a.tooLargeToEcho(it))
				}
				src.echoing.remove(it.key)
				src.large.put(it.key, &largeKey{kind: it.kind, stale: true})
				continue
			}
			if size += it.size; size > a.sizes.batch {
				if err := a.copyWhole(ctx, src, batch); err != nil {
					return err
				}
				batch, size = nil, it.size
			}
			batch = append(batch, it)
		}
		if err := a.copyWhole(ctx, src, batch); err != nil {
			return err
		}
	}
	return src.blame(src.checkLists())
}

func (a *Attempt) copyWhole(ctx context.Context, src *source, items []item) error {
	var questions []pool.Request
	for _, it := range items {
		if it.kind == kindStream {
			questions = append(questions, src.askExpiry(it.key), cmd("EVAL", dumpStreamScript, 1, it.key))
		} else {
			questions = append(questions, src.askExpiry(it.key), cmd("DUMP", it.key))
		}
	}
	asked := time.Now()
	replies, err := src.ask(ctx, questions...)
	if err != nil {
		return err
	}
	writes := map[*destination]*write{}
	for i, it := range items {
		to := src.leaves(it.key)
		if writes[to] == nil {
			writes[to] = &write{}
		}
		w, skew := writes[to], to.skewFrom(&src.process)
		dump := replies[2*i+1].Bytes()
		if both := replies[2*i+1].Words(); len(both) == 2 { // from dumpStreamScript
			src.streams.put(it.key, string(both[0]))
			dump = both[1]
		}
		expiry := src.expiry(replies[2*i], asked, skew)
		if src.isEcho(it.key, dump, expiry) {
			continue
		}
		// RESTORE's own REPLACE would stall the server on a large key.
		w.add(cmd("UNLINK", it.key))
		switch {
		case len(dump) == 0:
			continue
		case skew != 0 && it.kind == kindHash && dump[0] >= firstExpiringHash: // a dump has those by the source's clock
			if err := a.rebuildHash(ctx, src, it, w); err != nil {
				return err
			}
			w.add(setExpiry(it.key, expiry))
		default:
			w.add(cmd("RESTORE", it.key, expiry, dump, "ABSTTL"))
			src.expectEcho(to, it.key, dump, expiry)
		}
		w.size += max(it.size, int64(len(dump)))
	}
	for _, to := range a.destinations {
		if w := writes[to]; w != nil {
			if err := to.commit(ctx, *w); err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *Attempt) rebuildHash(ctx context.Context, src *source, it item, w *write) error {
	for r := a.newReader(src, it, it.key); !r.ended; {
		piece, err := r.next(ctx)
		if changedUnderway(err) {
			break
		} else if err != nil {
			return err
		}
		w.add(piece.commands...)
	}
	return nil
}

// tellsExpiryTimes is false before Redis 7, which only tells the time that is left.
func (p *process) tellsExpiryTimes() bool { return !strings.HasPrefix(p.info["redis_version"], "6.") }

func (src *source) askExpiry(key []byte) pool.Request {
	if src.tellsExpiryTimes() {
		return cmd("PEXPIRETIME", key)
	}
	return cmd("PTTL", key)
}

// expiry turns the reply to askExpiry into the destination's time, or 0 for never.
func (src *source) expiry(reply resp.Value, asked time.Time, skew int64) int64 {
	at := reply.Int()
	switch {
	case at == -1:
		return 0
	case at >= 0 && !src.tellsExpiryTimes():
		skew += asked.Add(src.aheadLeast).UnixMilli()
	}
	return shift(at, skew, math.MaxInt64)
}

// shift gives a time in the past for a key that is gone.
func shift(at, by, limit int64) int64 {
	if at < 0 {
		return 1
	}
	return max(min(at, limit-max(by, 0))+by, 1)
}

func setExpiry(key []byte, at int64) pool.Request {
	if at == 0 {
		return cmd("PERSIST", key)
	}
	return cmd("PEXPIREAT", key, at)
}
