package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const twinServers = 3

// twinScenario has outages of servers that two pools list. The second pool and its
// servers keep changing their names, and each pool its stand-ins. distort, if not
// nil, may edit the outages as one pool sees them.
func twinScenario(distort func(o *plan.Outage, view *plan.View, pool *routing.Pool)) *scenario {
	return &scenario{
		features: func(p *proxy) []stage.Feature {
			return []stage.Feature{twinFeature{p.tracker.Feature(), p.world, distort}}
		},
		setUp:  setUpTwins,
		finish: heal,
		steps:  3000,
		ttls:   []time.Duration{0},
		moves: slices.Concat(outageFaults, outageMoves, []move{
			{weight: 2, play: hangServer}, {weight: 1, play: editTwins}, {weight: 6, play: startWrite},
		}),
		onLead: []func(*world, *leader.Input){func(_ *world, in *leader.Input) {
			for i := range in.Members {
				in.Members[i].Level = plan.Level
			}
		}},
	}
}

func setUpTwins(w *world) {
	w.store.pool = w.twin(poolName, "s", w.anyFailover())
	w.renameTwin(w.anyFailover())
}

func (w *world) anyFailover() string {
	if to := w.anyOf([]string{"", "gutter", "next"}); to != "" {
		return fmt.Sprintf("failover: {to: %s, ttl: 20h}", to)
	}
	return ""
}

// twin places keys by the order of the servers, whatever their names.
func (w *world) twin(name, serverPrefix, failover string) testbed.Pool {
	var servers []string
	for i, addr := range w.addrs()[:twinServers] {
		servers = append(servers, fmt.Sprintf("{name: %s%d, address: %q}", serverPrefix, i, addr))
	}
	return testbed.Pool{Name: name, Protocol: string(w.protocol)}.With(failover, "placement: jump", "servers: ["+strings.Join(servers, ", ")+"]")
}

func (w *world) renameTwin(failover string) {
	gutter := testbed.Pool{Name: "gutter", Protocol: string(w.protocol), Servers: w.addrs()[twinServers:]}.With("placement: jump")
	w.store.others = []testbed.Pool{w.twin(w.anyOf([]string{"alias", "twin"}), w.anyOf([]string{"s", "t"}), failover), gutter}
	w.edit(w.store.pool)
}

func editTwins(w *world) bool {
	view := w.store.newest()
	if view == nil || view.Plan.Routing != w.store.document.Document || !w.oneIn(2) {
		return false
	}
	w.seen["edit during an outage"] += len(view.Plan.Outages)
	failover := w.store.others[0].Settings[0]
	switch w.random.IntN(4) {
	case 0:
		failover = w.anyFailover()
	case 1:
		w.store.pool = w.twin(poolName, "s", w.anyFailover())
	}
	w.renameTwin(failover)
	return true
}

// twinFeature sends each request through either pool, as two listeners would.
type twinFeature struct {
	stage.Feature
	world   *world
	distort func(*plan.Outage, *plan.View, *routing.Pool)
}

func (f twinFeature) Bind(env stage.Env, view *plan.View, _ *routing.Pool, next stage.Handler) stage.Stage {
	s := &twinStage{world: f.world, next: next}
	for _, pool := range view.Table.Pools {
		if pool.Name != "gutter" {
			s.routes = append(s.routes, twinRoute{pool, f.Feature.Bind(env, f.seenBy(pool, view), pool, next)})
		}
	}
	return s
}

func (f twinFeature) seenBy(pool *routing.Pool, view *plan.View) *plan.View {
	if f.distort == nil {
		return view
	}
	seen, p := *view, *view.Plan
	seen.Plan, p.Outages = &p, slices.Clone(p.Outages)
	for i := range p.Outages {
		f.distort(&p.Outages[i], view, pool)
	}
	return &seen
}

type twinStage struct {
	world  *world
	next   stage.Handler
	routes []twinRoute
	chosen twinRoute // for the request that was screened last
}

type twinRoute struct {
	pool  *routing.Pool
	stage stage.Stage // nil if the pool needs none
}

func (s *twinStage) Screen(access *stage.Access) stage.Verdict {
	if s.chosen, _ = pick(s.world, s.routes, nil); s.chosen.stage == nil {
		return stage.Claim
	}
	return max(stage.Claim, s.chosen.stage.Screen(access))
}

func (s *twinStage) Handle(op *stage.Op, done stage.Done) {
	if op.Home, op.Pool = s.chosen.pool, s.chosen.pool; s.chosen.stage == nil {
		s.next.Handle(op, done)
	} else {
		s.chosen.stage.Handle(op, done)
	}
}
