package nearcache

import (
	"github.com/cacheproxy/cacheproxy/internal/hotkey/reach"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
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
