// Package copies spreads the reads of a hot key over copies on other servers,
// and never serves a value older than an acknowledged write.
//
// Two rules make that so. A write goes to the owner, then clears every copy, and
// only then is answered (write.go). A fill puts a placeholder on the copy, then
// reads the owner, and swaps the placeholder for the value only if it is still
// there (store.Fill). So a fill that read the owner before a write has either lost
// its placeholder or is cleared, by the time that write is answered.
//
// A write that cannot clear a copy waits until nobody can read it: until the leader,
// told by the Tracker, has taken it out of the plan, or else until a tombstone has
// kept fills from it for longer than it lasts (tombstone.go).
package copies

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/reach"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// MaxValueSize is the largest reply, in bytes, that is copied. With a copy's name
// and header it fits memcached's default item size.
const MaxValueSize = 1<<20 - 1<<10

type feature struct {
	tracker *Tracker
	loop    int
	pools   map[string]*poolState

	// Of the newest plan:
	env     stage.Env
	view    *plan.View
	lives   map[string]*life // by promotion
	keys    []reach.Key[*hotKey]
	indexes map[*routing.Pool]*reach.Index[*hotKey]
}

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	counters counters
	health   map[string]*health // by address
}

// Bind implements stage.Feature.
func (f *feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if env != f.env || view != f.view {
		f.follow(env, view)
	}
	index := f.indexes[pool]
	if index == nil {
		return nil
	}
	for _, key := range f.keys {
		if key.Pool == pool {
			key.State.next = next
		}
	}
	return &spreader{Index: index, env: env, pool: pool, next: next}
}

// follow moves all pools to a new plan at once, since a write through one may
// have to clear the copies of another.
func (f *feature) follow(env stage.Env, view *plan.View) {
	maps.DeleteFunc(f.pools, func(name string, _ *poolState) bool { return view.Table.Pool(name) == nil })
	for _, pool := range view.Table.Pools {
		f.pools[pool.Name] = cmp.Or(f.pools[pool.Name], &poolState{})
	}
	lives, holders := map[string]*life{}, map[*routing.Pool]*holder{}
	var keys []reach.Key[*hotKey]
	for _, planned := range view.Plan.HotKeys {
		for _, c := range planned.Copies {
			lives[c.Promotion] = cmp.Or(f.lives[c.Promotion], &life{promotion: c.Promotion})
		}
		pool := view.Table.Pool(planned.Pool)
		if pool == nil || len(planned.Copies) == 0 {
			continue
		}
		if holders[pool] == nil {
			holders[pool] = f.newHolder(env, pool)
		}
		keys = append(keys, reach.Key[*hotKey]{Pool: pool, Name: planned.Key, State: holders[pool].newHotKey(view.Plan, planned, lives)})
	}
	for promotion, l := range f.lives {
		l.over = lives[promotion] == nil
	}
	for _, key := range f.keys {
		key.State.removeTombstones(env, view.Table)
	}
	f.env, f.view, f.lives, f.keys, f.indexes = env, view, lives, keys, reach.Indexes(view.Table, keys)
	f.tracker.follow(f.loop, view.Plan)
}

// holder is a pool that has copies, under one plan.
type holder struct {
	env      stage.Env
	pool     *routing.Pool
	next     stage.Handler
	tracker  *Tracker
	dialect  store.Dialect
	records  store.Records
	counters *counters
	hosts    []host // as in the pool
	spare    []*read
	since    time.Duration // when the loop took up the plan

	// staleness is the longest that a copy lasts after its placeholder was put.
	staleness time.Duration
}

func (f *feature) newHolder(env stage.Env, pool *routing.Pool) *holder {
	ttl, state := pool.HotKeys.CopyTTL, f.pools[pool.Name]
	s := &holder{env: env, pool: pool, tracker: f.tracker, counters: &state.counters, since: env.Now(), staleness: 2*ttl + time.Second}
	s.dialect = store.For(pool.Protocol)
	s.records = s.dialect.Records(ttl)
	zoned := pool.Replication != nil && slices.ContainsFunc(pool.Servers, func(s routing.Server) bool { return s.Zone == f.tracker.zone })
	known := state.health
	state.health = map[string]*health{}
	for index, server := range pool.Servers {
		h := cmp.Or(known[server.Address], &health{})
		state.health[server.Address] = h
		s.hosts = append(s.hosts, host{env.Server(pool, index), h, routing.Place{Pool: pool, Server: index}, zoned && server.Zone != f.tracker.zone})
	}
	return s
}

// spreader is the stage: the copies within one pool's reach, under one plan.
type spreader struct {
	*reach.Index[*hotKey]
	env  stage.Env
	pool *routing.Pool
	next stage.Handler

	clearings []*clearing // one for each copy of a write in flight, or just over
	watching  bool        // they are due to be reviewed
}

// Screen implements stage.Stage.
func (s *spreader) Screen(access *stage.Access) stage.Verdict {
	keys := s.Named(access.Key)
	if len(keys) > 0 && (access.Command.Is(protocol.Write) || s.toSpread(keys, access.Command) != nil) {
		return stage.Claim
	}
	return stage.Pass
}

// toSpread returns the pool's own among keys of one name, if copies may answer a read.
func (s *spreader) toSpread(keys []*hotKey, command *protocol.Command) *hotKey {
	for _, key := range keys {
		if key.pool == s.pool && key.spreads(command) {
			return key
		}
	}
	return nil
}

// Handle implements stage.Handler.
func (s *spreader) Handle(op *stage.Op, done stage.Done) {
	if op.Command.Is(protocol.Write) {
		s.write(op, done)
		return
	}
	if op.Shareable() {
		if key := s.toSpread(s.Named(op.Keys[0]), op.Command); key != nil {
			key.read(reader{op, done})
			return
		}
	}
	s.next.Handle(op, done)
}

var (
	hitsMetric                = stats.Counter("hotkey_copy_hits_total", "Look-ups that a copy of a hot key answered.", "pool")
	fillsMetric               = stats.Counter("hotkey_copy_fills_total", "Replies read from a hot key's owner and offered to a copy.", "pool")
	invalidationsMetric       = stats.Counter("hotkey_invalidations_total", "Attempts to clear a copy after a write.", "pool")
	failedInvalidationsMetric = stats.Counter("hotkey_invalidation_failures_total", "Copies that a write could not clear at once, so that it had to wait.", "pool")
	coalescedMetric           = stats.Counter("hotkey_coalesced_reads_total", "Reads of a hot key that shared another's backend request.", "pool")
)

type counters struct {
	hits, fills, invalidations, failedInvalidations, coalesced uint64
}

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for pool, state := range f.pools {
		c := &state.counters
		sheet.Add(hitsMetric, float64(c.hits), pool)
		sheet.Add(fillsMetric, float64(c.fills), pool)
		sheet.Add(invalidationsMetric, float64(c.invalidations), pool)
		sheet.Add(failedInvalidationsMetric, float64(c.failedInvalidations), pool)
		sheet.Add(coalescedMetric, float64(c.coalesced), pool)
	}
}
