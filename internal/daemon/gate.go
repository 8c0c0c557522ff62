package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/handover"
	"github.com/cacheproxy/cacheproxy/internal/fleet/topology"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A gate stands between the fleet and the data path. It opens the listeners at
// the first plan that has all their pools, and knows whether the proxy is ready.
type gate struct {
	*proxy.Proxy
	process   *handover.Process
	agents    []agent
	sweeps    reshardAgent // one of agents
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

func newGate(dataPath *proxy.Proxy, process *handover.Process, watcher *topology.Watcher, agents []agent, sweeps reshardAgent, listeners []config.Listener, failed chan<- error, log *zap.Logger) *gate {
	g := &gate{Proxy: dataPath, process: process, watcher: watcher, agents: agents, sweeps: sweeps, listeners: listeners, failed: failed, log: log, notReady: errors.New("not listening yet")}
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
	if g.notReady = cmp.Or(plan.CheckNeeds(g.needs, view.Table), view.Table.CheckSecrets(credentials.Vet)); g.notReady != nil {
		g.log.Error("not ready: the routing document does not suit this proxy", zap.Error(g.notReady))
		if !g.opened && g.process.IsSuccessor() { // whoever asked for the restart is waiting to hear
			g.closed = true
			g.failed <- g.notReady
		}
	} else if !g.opened {
		g.opened = true
		if g.notReady = g.listen(); g.notReady != nil {
			g.closed = true
			g.failed <- g.notReady
		}
	}
	return drained
}

// listen accepts nobody until nothing can fail any more, so that a successor
// that gives up has taken no client from its predecessor.
func (g *gate) listen() (err error) {
	var sockets []net.Listener
	defer func() {
		if err != nil {
			for _, socket := range sockets {
				_ = socket.Close()
			}
		}
	}()
	for _, l := range g.listeners {
		socket, err := g.open(&l)
		if err != nil {
			return fmt.Errorf("%s listener on %s, for pool %q: %w", l.Protocol, l.Address, l.Pool, err)
		}
		sockets = append(sockets, socket)
	}
	if err := g.process.Ready(); err != nil {
		return err
	}
	for i, l := range g.listeners {
		g.Serve(sockets[i], l)
		g.log.Info("listening", zap.String("protocol", string(l.Protocol)), zap.Stringer("address", sockets[i].Addr()), zap.String("pool", l.Pool))
	}
	return nil
}

func (g *gate) open(l *config.Listener) (net.Listener, error) {
	network, address := routing.SplitAddress(l.Address)
	socket, err := g.process.Listen(network, address)
	if err != nil || l.Mode() == 0 {
		return socket, err
	}
	if err := os.Chmod(address, l.Mode()); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return socket, nil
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
