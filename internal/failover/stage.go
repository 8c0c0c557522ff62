package failover

import (
	"cmp"
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var (
	divertedMetric = stats.Counter("failover_diverted_requests_total", "Requests for a server that went to a stand-in.", "pool", "server")
	refusedMetric  = stats.Counter("failover_refused_requests_total", "Requests that failed because their server was out of service.", "pool", "server")
)

type loopState struct {
	tracker  *Tracker
	loop     int
	counters map[string]map[string]*counters // by pool and server
}

type counters struct{ diverted, refused uint64 }

// Feature returns one event loop's side of the tracker.
func (t *Tracker) Feature() stage.Feature {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.loops++
	return &loopState{tracker: t, loop: t.loops - 1, counters: map[string]map[string]*counters{}}
}

// Bind implements stage.Feature.
func (f *loopState) Bind(env stage.Env, view *plan.View, p *routing.Pool, next stage.Handler) stage.Stage {
	before := f.counters[p.Name]
	maps.DeleteFunc(f.counters, func(name string, _ map[string]*counters) bool { return name == p.Name || view.Table.Pool(name) == nil })
	if p.Failover == nil && !slices.ContainsFunc(view.Plan.OutagesByName(), func(o plan.Outage) bool { return o.Pool == p.Name }) {
		return nil
	}
	t := f.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	s := &poolStage{next: next, database: p.Number, uncertain: make([]*shard, len(p.Servers)), detours: make([]*detour, len(p.Servers))}
	if p.Failover != nil {
		s.maxUncertain = p.Failover.MaxKeys
	}
	f.counters[p.Name] = map[string]*counters{}
	for index, server := range p.Servers {
		c := cmp.Or(before[server.Name], &counters{})
		f.counters[p.Name][server.Name] = c
		s.uncertain[index] = t.uncertainOf(p.FirstID(index)).shard(f.loop)
		if outage := view.Plan.Outage(p.Name, server.Name); outage != nil {
			s.detours[index] = f.newDetour(env, view, routing.Place{Pool: p, Server: index}, outage, c)
		}
	}
	return s
}

// Report implements stage.Feature.
func (f *loopState) Report(sheet *stats.Sheet) {
	for pool, servers := range f.counters {
		for server, c := range servers {
			sheet.Add(divertedMetric, float64(c.diverted), pool, server)
			sheet.Add(refusedMetric, float64(c.refused), pool, server)
		}
	}
}

// poolStage is one pool's outages under one plan.
type poolStage struct {
	next      stage.Handler
	database  int
	uncertain []*shard  // as in the pool
	detours   []*detour // likewise; nil for a server in service

	maxUncertain int // 0 for a pool that does not fail over, and so remembers no key
}

// Screen implements stage.Stage.
func (s *poolStage) Screen(access *stage.Access) stage.Verdict {
	switch d := s.detours[access.Owner]; {
	case d == nil:
		return stage.Pass
	case d.worthWaiting(access.Command):
		return stage.Hold
	}
	return stage.Claim
}

// OutcomeUnknown implements stage.WriteObserver.
func (s *poolStage) OutcomeUnknown(owner int, key []byte) {
	if s.maxUncertain > 0 {
		s.uncertain[owner].add(numbered(s.database, key), s.maxUncertain)
	}
}

// Handle implements stage.Handler.
func (s *poolStage) Handle(op *stage.Op, done stage.Done) {
	switch d := s.detours[op.Owner]; {
	case d != nil:
		d.handle(op, done)
	case op.Command.Is(protocol.Write):
		s.next.Handle(op, func(result stage.Result) {
			if result.Err != nil && result.Err.MayHaveRun() {
				for _, key := range op.Keys {
					s.OutcomeUnknown(op.Owner, key)
				}
			}
			done(result)
		})
	default:
		s.next.Handle(op, done)
	}
}
