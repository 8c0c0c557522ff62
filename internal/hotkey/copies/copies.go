// Package copies spreads the reads of a hot key over copies on other servers,
// and never serves a value older than an acknowledged write.
//
// Two rules make that so. A write goes to the owner, then clears every copy, and
// only then is answered (write.go). A fill puts a placeholder on the copy, then
// reads the owner, and swaps the placeholder for the value only if it is still
// there (read.go). So a fill that read the owner before a write has either lost
// its placeholder or is cleared, by the time that write is answered.
package copies

import (
	"cmp"
	"maps"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// MaxValueSize is the largest reply, in bytes, that is copied. With a copy's name
// and header it fits memcached's default item size.
const MaxValueSize = 1<<20 - 1<<10

type feature struct {
	pools map[string]*poolState
}

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	counters counters
	health   map[string]*health // by address
}

// New returns the feature for one event loop.
func New() stage.Feature { return &feature{pools: map[string]*poolState{}} }

// Bind implements stage.Feature.
func (f *feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	maps.DeleteFunc(f.pools, func(name string, _ *poolState) bool { return view.Table.Pool(name) == nil })
	state := f.pools[pool.Name]
	if state == nil {
		state = &poolState{}
		f.pools[pool.Name] = state
	}
	var s *spreader
	for _, planned := range view.Plan.HotKeys {
		if planned.Pool != pool.Name || len(planned.Copies) == 0 {
			continue
		}
		if s == nil {
			s = newSpreader(env, pool, state, next)
		}
		s.keys.add(planned.Key, s.newHotKey(view.Plan, pool, planned))
	}
	if s == nil {
		return nil
	}
	return s
}

// spreader is the stage: one pool's copies under one plan.
type spreader struct {
	env      stage.Env
	next     stage.Handler
	dialect  dialect
	counters *counters
	hosts    []host // as in the pool
	keys     keySet
	spare    []*read

	// staleness is the longest that a copy lasts after its owner was read.
	staleness time.Duration
}

func newSpreader(env stage.Env, pool *routing.Pool, state *poolState, next stage.Handler) *spreader {
	ttl := pool.HotKeys.CopyTTL
	s := &spreader{env: env, next: next, counters: &state.counters, staleness: 2*ttl + time.Second}
	if pool.Protocol == protocol.Redis {
		s.dialect = newRedisDialect(ttl)
	} else {
		s.dialect = newMemcachedDialect(ttl)
	}
	known := state.health
	state.health = map[string]*health{}
	for index, server := range pool.Servers {
		h := cmp.Or(known[server.Address], &health{})
		state.health[server.Address] = h
		s.hosts = append(s.hosts, host{Server: env.Server(pool, index), health: h})
	}
	return s
}

// Screen implements stage.Stage.
func (s *spreader) Screen(access *stage.Access) stage.Verdict {
	key := s.keys.find(access.Key)
	if key != nil && (access.Command.Is(protocol.Write) || key.spreads(access.Command)) {
		return stage.Claim
	}
	return stage.Pass
}

// Handle implements stage.Handler.
func (s *spreader) Handle(op *stage.Op, done stage.Done) {
	if op.Command.Is(protocol.Write) {
		s.write(op, done)
		return
	}
	if op.Shareable() {
		if key := s.keys.find(op.Keys[0]); key != nil && key.spreads(op.Command) {
			s.read(key, reader{op, done})
			return
		}
	}
	s.next.Handle(op, done)
}
