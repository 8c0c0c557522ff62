package nearcache

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	maxFills   = 1024
	maxWaiters = 1024
	// maxHandedOut bounds the bytes that one reply turns into for its waiters,
	// since those do not pass the accounts that pace a client's large replies.
	maxHandedOut = 4 << 20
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
		if result.Err != nil || result.Failed || store.IsPersonal(result) || op.Pool.Stampede.Lease > 0 && store.IsMiss(op, result) {
			e.expires = 0
		}
		if e.fresh(s.env.Now()) {
			replies.put(e, result.Reply)
		}
		done(result)
		s.answerWaiters(f, result)
	}
	store.For(op.Pool.Protocol).TTL(op.Keys[0]).Run(store.Chain{Env: s.env, Next: s.next, Op: op}, func(reply store.Reply) {
		e.expires = asked + min(e.expires-asked, reply.MinLife())
		s.miss(op, finish)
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
