package daemon

import (
	"context"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// resolver fills each plan's tables in with the topology. It keeps the last
// result, so that a table stays the same one while nothing about it changes.
type resolver struct {
	planned, resolved *plan.View
	topology          routing.Topology
}

func (r *resolver) resolve(view *plan.View, topology routing.Topology) (*plan.View, error) {
	resolved := &plan.View{Plan: view.Plan}
	if r.planned != nil && r.planned.Table == view.Table && r.planned.Change == view.Change && r.topology.Equal(topology) {
		resolved.Table, resolved.Change = r.resolved.Table, r.resolved.Change
	} else {
		var err error
		if resolved, err = view.Resolve(topology); err != nil {
			return view, err
		}
	}
	r.planned, r.resolved, r.topology = view, resolved, topology
	return resolved, nil
}

// Topology implements fleet.DataPath.
func (g *gate) Topology() routing.Topology { return g.watcher.Topology() }

// View is what the data path routes by, or nil before the first plan.
func (g *gate) View() *plan.View { return g.view.Load() }

// route switches the data path to a plan under the newest topology.
func (g *gate) route(planned *plan.View) <-chan struct{} {
	view, err := g.resolver.resolve(planned, g.watcher.Topology())
	if err != nil {
		g.log.Error("cannot apply the topology during this reshard", zap.Error(err))
	}
	g.planned = planned
	g.view.Store(view)
	drained := g.Proxy.Apply(view)
	for _, a := range g.agents {
		a.Follow(view, drained)
	}
	return g.sweeps.afterStragglers(drained)
}

// followTopology applies the plan in force again at each change, until ctx ends.
// The fleet has no part in that: every proxy follows Redis by itself.
func (g *gate) followTopology(ctx context.Context, node fleet.Node) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-g.watcher.Changed():
		}
		g.routing.Lock()
		if g.planned != nil && !g.resolver.topology.Equal(g.watcher.Topology()) {
			g.route(g.planned)
		}
		g.routing.Unlock()
		node.Reconsider()
	}
}
