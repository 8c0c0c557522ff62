package daemon

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/topology"
)

// A gate stands between the fleet and the data path. It opens the listeners at
// the first plan that has all their pools, and knows whether the proxy is ready.
type gate struct {
	*proxy.Proxy
	agents    []agent
	listeners []config.Listener
	needs     []plan.Need
	failed    chan<- error
	log       *zap.Logger

	watcher  *topology.Watcher
	view     atomic.Pointer[plan.View]
	routing  sync.Mutex // orders plans and changes of topology
	planned  *plan.View
	resolver resolver

	mu       sync.Mutex
	opened   bool
	closed   bool
	notReady error
}

func newGate(dataPath *proxy.Proxy, watcher *topology.Watcher, agents []agent, listeners []config.Listener, failed chan<- error, log *zap.Logger) *gate {
	g := &gate{Proxy: dataPath, watcher: watcher, agents: agents, listeners: listeners, failed: failed, log: log, notReady: errors.New("not listening yet")}
	for _, l := range listeners {
		g.needs = append(g.needs, plan.Need{Pool: l.Pool, Protocol: l.Protocol})
	}
	return g
}

// Apply implements fleet.DataPath.
func (g *gate) Apply(view *plan.View) <-chan struct{} {
	g.routing.Lock()
	g.watcher.Follow(view.Table)
	drained := g.route(view)
	g.routing.Unlock()

	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return drained
	}
	if g.notReady = plan.CheckNeeds(g.needs, view.Table); g.notReady != nil {
		g.log.Error("not ready: the routing document does not suit this proxy", zap.Error(g.notReady))
	} else if !g.opened {
		g.opened = true
		if g.notReady = g.listen(); g.notReady != nil {
			g.closed = true
			g.failed <- g.notReady
		}
	}
	return drained
}

func (g *gate) listen() error {
	for _, l := range g.listeners {
		address, err := g.Listen(l)
		if err != nil {
			return fmt.Errorf("%s listener on %s: %w", l.Protocol, l.Address, err)
		}
		g.log.Info("listening", zap.String("protocol", string(l.Protocol)), zap.Stringer("address", address), zap.String("pool", l.Pool))
	}
	return nil
}

// close ends readiness, and makes sure that no listener opens later.
func (g *gate) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed, g.notReady = true, errors.New("draining")
}

func (g *gate) ready() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.notReady
}
