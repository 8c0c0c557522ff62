// Package node is one member of a fleet, with its data path and its features. It
// opens no listener, handles no signal and changes nothing in the process.
//
//	Fleet ─ plan ─▶ path ─ plan and topology ─▶ Proxy, then the features' agents
//	  ▲                                                               │
//	  └─────────────────────────── reports ───────────────────────────┘
package node

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/fleet/file"
	"github.com/cacheproxy/cacheproxy/internal/fleet/topology"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
)

// Options say how a node joins its fleet.
type Options struct {
	Config  *config.Config
	Keyring *credentials.Keyring
	Self    plan.Member
	// Guest is for a node inside another program.
	Guest bool
	// ReturnMemory is as in proxy.Options.
	ReturnMemory func()
	// Standby has the node lead only when no other can.
	Standby bool
	// Successor says that Self's admin socket came from a process that is still serving.
	Successor bool
	// Reload has a routing file read again at once.
	Reload <-chan os.Signal
	// Applied hears of each plan once the data path has it.
	Applied func(*plan.View)
	Log     *zap.Logger
}

// A Node serves the clients that are given to its Proxy.
type Node struct {
	Proxy *proxy.Proxy
	Fleet fleet.Node
	Top   *top.Tracker

	path         *path
	drainTimeout time.Duration

	scope                     context.Context
	leave, stopWork, endScope func()
}

// New returns a node that has yet to join its fleet.
func New(o Options) (*Node, error) {
	cfg := o.Config
	n := &Node{Top: top.New(), drainTimeout: cfg.DrainTimeout}
	n.scope, n.endScope = pool.NewScope(o.Keyring)
	n.path = &path{agents: newAgents(n.host(o)), watcher: topology.NewWatcher(n.scope, o.Log), applied: o.Applied, log: o.Log}
	tracking := feature.Agent{Follow: n.Top.Follow, Run: n.Top.Run}
	if !cfg.HidesKeys() {
		tracking.Metrics = n.Top.Metrics
	}
	n.path.agents = append(n.path.agents, tracking, feature.Agent{Run: func(ctx context.Context) { o.Keyring.Watch(ctx, o.Log) }})

	options := proxy.Options{
		Scope: n.scope, Threads: cfg.Threads, IOURing: cfg.IOURing && !o.Guest, Guest: o.Guest, Limits: cfg.Limits, Zone: cfg.Zone, Suspect: n.path.watcher.Suspect,
		Log: o.Log, SlowLog: proxy.SlowLog{Threshold: cfg.SlowLog, HideKeys: cfg.HidesKeys()}, Sightings: n.Top.Feed, ReturnMemory: o.ReturnMemory,
	}
	n.path.agents.plugInto(&options)
	var err error
	if n.Proxy, err = proxy.New(options); err != nil {
		return nil, err
	}
	n.path.Proxy = n.Proxy

	member := fleet.Options{Scope: n.scope, Self: o.Self, Standby: o.Standby, Successor: o.Successor, Path: n.path, Steps: Steps(), Log: o.Log}
	if cfg.Etcd != nil {
		n.Fleet, err = etcd.NewNode(*cfg.Etcd, member)
	} else {
		n.Fleet, err = file.NewNode(cfg.RoutingFile, o.Reload, member)
	}
	if err != nil {
		_ = n.drain() // it has no clients
		return nil, err
	}
	return n, nil
}

// host is made before Proxy and Fleet, which need the agents.
func (n *Node) host(o Options) feature.Host {
	return feature.Host{
		Scope: n.scope, ID: o.Self.ID, Zone: o.Config.Zone, Log: o.Log,
		Report:        func(edit func(*plan.Member)) { n.Fleet.Report(edit) },
		ReportWithin:  func(wait time.Duration, edit func(*plan.Member)) { n.Fleet.ReportWithin(wait, edit) },
		Proxies:       func() int { return n.Fleet.State().Proxies },
		AttachedUntil: func() time.Time { return n.Fleet.State().AttachedUntil },
		Answers:       func(ctx context.Context, target pool.Target) bool { return n.Proxy.Answers(ctx, target) },
	}
}

// Start joins the fleet.
func (n *Node) Start() {
	n.leave = n.background(n.Fleet.Run)
	n.stopWork = n.background(append(n.path.agents, feature.Agent{Run: n.followTopology}).run)
}

// Stop answers what clients have sent, and stops the features. Only then does it
// leave the fleet, since barriers must wait for both. It fails if it had to drop requests.
func (n *Node) Stop() error {
	err := n.drain()
	n.stopWork()
	n.leave()
	n.path.watcher.Close()
	n.endScope()
	return err
}

// background starts work, and returns the function that ends it and waits for it.
func (n *Node) background(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(n.scope)
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

// followTopology applies the plan in force again at each change. The fleet has no
// part in that: every proxy follows Redis by itself.
func (n *Node) followTopology(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-n.path.watcher.Changed():
			n.path.reroute()
			n.Fleet.Reconsider()
		}
	}
}

func (n *Node) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), n.drainTimeout)
	defer cancel()
	return n.Proxy.Shutdown(ctx)
}

// View is what the data path routes by, or nil before the first plan.
func (n *Node) View() *plan.View { return n.path.resolved.Load() }

// Ready returns why requests would fail, or nil.
func (n *Node) Ready() error {
	switch state := n.Fleet.State(); {
	case state.Fault != "" && (state.View == nil || state.Refusing()):
		return errors.New(state.Fault)
	case state.View == nil:
		return state.Explain("no routing table yet")
	case state.Refusing():
		return state.Explain("detached from the fleet, which may have moved on")
	}
	return nil
}
