package nearcache

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/reach"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// cacheStage is one pool under one plan. It has no cache or watches if the keys
// within its reach are all cached for other pools.
type cacheStage struct {
	*reach.Index[*watch]
	env     stage.Env
	next    stage.Handler
	cache   *poolCache
	watches map[string]*watch
	fills   map[stage.Request]*fill
}

// Screen implements stage.Stage.
func (s *cacheStage) Screen(access *stage.Access) stage.Verdict {
	for _, w := range s.Named(access.Key) {
		if access.Command.Is(protocol.Write) || w.cache == s.cache && w.caches(access.Command) {
			return stage.Claim
		}
	}
	return stage.Pass
}

func (w *watch) caches(command *protocol.Command) bool {
	return command.Is(protocol.Repeatable) && !w.hot.WriteHot && !w.hot.Mild
}

// Handle implements stage.Handler.
func (s *cacheStage) Handle(op *stage.Op, done stage.Done) {
	if op.Command.Is(protocol.Write) {
		s.write(op, done)
		return
	}
	if op.Shareable() {
		if w := s.watches[string(op.Keys[0])]; w != nil && w.caches(op.Command) {
			s.read(w, op, done)
			return
		}
	}
	s.next.Handle(op, done)
}

// write clears its keys as it starts, in case the answer is slow to come, and
// again as it ends, for the fills that began meanwhile.
func (s *cacheStage) write(op *stage.Op, done stage.Done) {
	written := s.Written(op)
	if len(written) == 0 {
		s.next.Handle(op, done)
		return
	}
	for _, w := range written {
		w.cache.invalidations++
		w.key.version.Add(1)
	}
	s.next.Handle(op, func(result stage.Result) {
		for _, w := range written {
			w.key.version.Add(1)
		}
		done(result)
	})
}

func (s *cacheStage) read(w *watch, op *stage.Op, done stage.Done) {
	now := s.env.Now()
	if reply := s.cache.replies.get(op.Wire, op.Client.RESP3, now); reply != nil {
		s.cache.hits++
		done(stage.Result{Reply: reply})
		return
	}
	version, fillable := w.current()
	running := s.fills[op.Request()]
	switch {
	case fillable && running == nil && len(s.fills) < maxFills:
		s.startFill(op, done, &entry{request: op.Wire, resp3: op.Client.RESP3, key: w.key, version: version, expires: now + op.Pool.NearCache.TTL})
	case running != nil && running.entry.fresh(now) && len(running.waiters) < maxWaiters:
		running.waiters = append(running.waiters, waiter{op, done, now})
	default:
		s.miss(op, done)
	}
}

func (s *cacheStage) miss(op *stage.Op, done stage.Done) {
	s.cache.misses++
	s.next.Handle(op, done)
}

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
