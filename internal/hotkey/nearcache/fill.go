package nearcache

import (
	"bytes"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/stampede"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	maxFills   = 1024
	maxWaiters = 1024
	// maxHandedOut bounds the bytes that one reply turns into for its waiters,
	// since those do not pass the accounts that pace a client's large replies.
	maxHandedOut = 4 << 20

	// forever is longer than any ttl that can be configured.
	forever = 24 * time.Hour
)

// A fill is a read whose reply is to become an entry.
type fill struct {
	entry   *entry
	waiters []waiter // identical reads that came while the entry was fresh
}

type waiter struct {
	op      *stage.Op
	done    stage.Done
	arrived time.Duration
}

// startFill asks for the key's expiry and only then reads it. In the other order,
// a key that expired in between would look like one that has no expiry to keep.
func (s *cacheStage) startFill(op *stage.Op, done stage.Done, e *entry) {
	f, replies, asked := &fill{entry: e}, s.cache.replies, s.env.Now()
	s.fills[op.Request()] = f
	finish := func(result stage.Result) {
		delete(s.fills, op.Request())
		if result.Err != nil || result.Failed || memcache.IsLeased(result.Reply) || op.Pool.Stampede.Lease > 0 && stampede.IsMiss(op, result) {
			e.expires = 0
		}
		if e.fresh(s.env.Now()) {
			replies.put(e, result.Reply)
		}
		done(result)
		s.answerWaiters(f, result)
	}
	// Down the chain, since a reshard or an outage may have the key elsewhere.
	s.next.Handle(s.env.Derive(op, lifetimeRequest(op)), func(result stage.Result) {
		e.expires = min(e.expires, asked+parseLifetime(result.Reply))
		lease := memcache.ReturnLease(op.Keys[0], result.Reply)
		if lease == nil {
			s.miss(op, finish)
			return
		}
		undo := s.env.Derive(op, lease)
		undo.Client = stage.Client{} // it must be sent even if the client has left
		s.next.Handle(undo, func(stage.Result) { s.miss(op, finish) })
	})
}

func (s *cacheStage) answerWaiters(f *fill, result stage.Result) {
	for i, w := range f.waiters {
		switch {
		case result.Err != nil && result.Err.Failure == pool.Timeout: // they have waited long enough
			w.done(result)
		case w.arrived < f.entry.expires && (i+1)*len(result.Reply) <= maxHandedOut:
			s.cache.hits++
			w.done(result)
		default:
			s.miss(w.op, w.done)
		}
	}
}

func lifetimeRequest(op *stage.Op) []byte {
	if op.Pool.Protocol == protocol.Memcached {
		return memcache.AppendMetaLine(nil, "mg", op.Keys[0], " t c")
	}
	return resp.AppendCommand(nil, []byte("PTTL"), op.Keys[0])
}

// parseLifetime returns how long a key is sure to stay as it is unless written,
// which is no time at all if the reply does not say.
func parseLifetime(reply []byte) time.Duration {
	line := bytes.TrimSpace(reply)
	unit := time.Millisecond
	number, found := bytes.CutPrefix(line, []byte(":"))
	if !found {
		unit = time.Second
		number, _ = memcache.ReplyFlag(reply, 't')
	}
	if string(number) == "-1" || string(line) == ":-2" || string(line) == "EN" { // no expiry, or no key
		return forever
	}
	ticks, err := strconv.ParseInt(string(number), 10, 64)
	if err != nil || ticks < 1 {
		return 0
	}
	// The server's clock may be about to tick.
	return time.Duration(min(ticks-1, int64(forever/unit))) * unit
}
