// Package memcachemove treats a moving key's new owner as a copy of the old one,
// until the table switches.
//
// A fill takes the copy's CAS token, then reads the old owner, and changes the copy
// only if it still has that token. So each version of a copy was read later than
// the one before it. A write runs on the old owner, and is answered once the copy
// has a version that was read after it. If that fails the write gets an error, and
// the copy keeps the last value that was acknowledged.
//
// A request that comes late finds its token gone, and does nothing. The exception
// is the one that makes a token for a key with no copy, by putting a placeholder: an
// empty item, which a client would take for a value. It expires at a time on the
// server's own clock, so once that has passed it is gone, or is dead on arrival.
// A proxy that cannot tell what became of one reports a doubt, and the leader does
// not switch until plan.PlaceholderLife after the last doubt or departure.
package memcachemove

import (
	"fmt"
	"math"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type mover struct{ doubt func(cause error) }

// New returns the mover for memcached pools, which is also a move.Prober and a
// move.Measurer. It calls doubt, from any goroutine, before it ends a fill that
// failed at the new owner.
func New(doubt func(cause error)) move.Mover { return mover{doubt} }

// Stage implements move.Mover.
func (m mover) Stage(env stage.Env, phase plan.Phase, moves move.Map, next stage.Handler) stage.Stage {
	if phase != plan.PhaseAnnounced && phase != plan.PhaseCopying {
		return nil
	}
	return &mirror{env: env, moves: moves, next: next, doubt: m.doubt, creates: phase == plan.PhaseCopying, clocks: map[routing.Place]*clock{}}
}

const (
	// placeholderTicks is how many seconds past a reading of the server's clock a
	// placeholder lasts. That clock is set once a second, so this is one less than
	// plan.PlaceholderLife.
	placeholderTicks = int64(plan.PlaceholderLife/time.Second) - 1
	// maxRounds bounds the tries at a key whose placeholder keeps vanishing.
	maxRounds = 32
)

// The requests below each draw one reply of the shape protocol.Meta. With the flag
// u a read is no use of the item, so a sweep leaves the order of eviction alone.

func tokenRequest(key []byte) []byte { return metaLine("mg", key, " c u") }
func readRequest(key []byte) []byte  { return metaLine("mg", key, " v f t c") }
func peekRequest(key []byte) []byte  { return metaLine("mg", key, " v f t c u") }

func metaLine(name string, key []byte, rest string) []byte {
	return memcache.AppendMetaLine(nil, name, key, rest)
}

// claimRequest is a tokenRequest that puts a placeholder if there is no item. now
// is the server's own time.
func claimRequest(key []byte, now int64) []byte {
	return metaLine("mg", key, fmt.Sprintf(" c u N%d", now+placeholderTicks))
}

// releaseRequest removes an item if it still has the token.
func releaseRequest(key []byte, token uint64) []byte {
	return metaLine("md", key, fmt.Sprintf(" C%d", token))
}

// swapRequest makes a copy like the old owner's item, if it still has the token.
func swapRequest(key []byte, token uint64, item memcache.MetaItem) []byte {
	if !worthCopying(item) {
		return releaseRequest(key, token)
	}
	exptime := max(item.TTL, 0)
	if exptime > memcache.MaxRelativeExptime {
		exptime = min(time.Now().Unix()+exptime, math.MaxInt32)
	}
	wire := metaLine("ms", key, fmt.Sprintf(" %d C%d F%d T%d", len(item.Value), token, item.Flags, exptime))
	return append(append(wire, item.Value...), "\r\n"...)
}

// parseItem reads the old owner's reply. An item that a client is refreshing ahead
// of its expiry has a good value, and does not count as leased.
func parseItem(reply []byte) (item memcache.MetaItem, ok bool) {
	item, ok = memcache.ParseMetaItem(reply)
	_, stale := memcache.ReplyFlag(reply, 'X')
	item.Leased = item.Leased && (stale || len(item.Value) == 0)
	return item, ok
}

// worthCopying leaves out a client's lease, which would turn into an empty value.
func worthCopying(item memcache.MetaItem) bool {
	return item.Found && !item.Leased && (item.TTL > 0 || item.TTL == -1)
}
