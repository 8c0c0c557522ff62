package node

import (
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/topology"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A path is the fleet.DataPath. It fills each plan's tables in with the topology,
// and gives the result to the event loops and the agents.
type path struct {
	*proxy.Proxy
	agents  agents
	watcher *topology.Watcher
	applied func(*plan.View)
	log     *zap.Logger

	mu sync.Mutex // orders plans and changes of topology
	// resolved is planned with topology filled in.
	planned  *plan.View
	topology routing.Topology
	resolved atomic.Pointer[plan.View]
}

// Apply implements fleet.DataPath.
func (p *path) Apply(view *plan.View) <-chan struct{} {
	p.mu.Lock()
	p.watcher.Follow(view.Table)
	drained := p.route(view)
	p.mu.Unlock()
	p.applied(view)
	return drained
}

// Topology implements fleet.DataPath.
func (p *path) Topology() routing.Topology { return p.watcher.Topology() }

// reroute applies the plan again if the topology has changed.
func (p *path) reroute() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.planned != nil && !p.topology.Equal(p.Topology()) {
		p.route(p.planned)
	}
}

func (p *path) route(planned *plan.View) <-chan struct{} {
	topology := p.Topology()
	view, err := p.resolve(planned, topology)
	if err != nil {
		p.log.Error("cannot apply the topology during this reshard", zap.Error(err))
		view, topology = planned, nil
	}
	p.planned, p.topology = planned, topology
	p.resolved.Store(view)
	return p.agents.follow(view, p.Proxy.Apply(view))
}

// resolve keeps a table the same one while nothing about it changes.
func (p *path) resolve(view *plan.View, topology routing.Topology) (*plan.View, error) {
	if p.planned != nil && p.planned.Table == view.Table && p.planned.Change == view.Change && p.topology.Equal(topology) {
		last := p.resolved.Load()
		return &plan.View{Plan: view.Plan, Table: last.Table, Change: last.Change}, nil
	}
	return view.Resolve(topology)
}
