// Package daemon wires one proxy process together: the data path, its node in
// the fleet and the admin server.
package daemon

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/daemon/handover"
	"github.com/cacheproxy/cacheproxy/internal/failover"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/fleet/file"
	"github.com/cacheproxy/cacheproxy/internal/fleet/topology"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
)

const readyPollInterval = 5 * time.Millisecond

// Run serves until ctx ends, then drains and leaves the fleet. It returns an
// error if the proxy could not start or could not go on. A signal on restart
// has it hand its sockets to a new process first. A process may call it once.
func Run(ctx context.Context, cfg *config.Config, restart <-chan os.Signal, log *zap.Logger) error {
	// A busy event loop seldom yields, so everything else needs a processor too.
	if runtime.GOMAXPROCS(0) <= cfg.Threads {
		runtime.GOMAXPROCS(cfg.Threads + 1)
	}
	var droppedLogLines atomic.Uint64
	log = limitRate(log, func() { droppedLogLines.Add(1) })
	if err := cfg.OpenCredentials(); err != nil {
		return err
	}
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)

	process, err := handover.New(cfg.PIDFile, log)
	if err != nil {
		return err
	}
	adminPort, err := openAdminPort(process, cfg.Admin)
	if err != nil {
		return err
	}
	defer adminPort.close()

	detector := hotkey.NewDetector(time.Now())
	var dataPath *proxy.Proxy // made of the agents' features, before the agents run
	answers := func(ctx context.Context, target pool.Target) bool { return dataPath.Answers(ctx, target) }
	sweeps, failovers := newReshardAgent(answers, log), failover.NewAgent(answers, log)
	agents, breakers := []agent{newCopyAgent(answers, log), sweeps, failovers}, failovers.Breaker
	watcher := topology.NewWatcher(log)
	defer watcher.Close()
	dataPath, err = proxy.New(proxy.Options{
		Threads: cfg.Threads, IOURing: cfg.IOURing, Limits: cfg.Limits, Log: log,
		SlowLog:  proxy.SlowLog{Threshold: cfg.SlowLog, HideKeys: cfg.HidesKeys()},
		Sampling: detector.Sampling, Features: features(agents), Breakers: breakers,
		Suspect: watcher.Suspect, Zone: cfg.Zone,
	})
	if err != nil {
		return err
	}
	failed := make(chan error, 2) // one from the gate, one from the admin server
	gate := newGate(dataPath, process, watcher, agents, sweeps, cfg.Listeners, failed, log)
	drain := func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cfg.DrainTimeout)
		defer cancel()
		if err := dataPath.Shutdown(ctx); err != nil {
			log.Warn("stopped before every request was answered", zap.Error(err))
		}
	}

	var node fleet.Node
	self := fleet.NewMember(adminPort.socket.Addr().String(), gate.needs)
	self.Secrets = cfg.Allowance()
	options := fleet.Options{Self: self, Path: gate, Log: log, Successor: process.IsSuccessor()}
	if cfg.Etcd != nil {
		node, err = etcd.NewNode(*cfg.Etcd, options)
	} else {
		node, err = file.NewNode(cfg.RoutingFile, reload, options)
	}
	if err != nil {
		drain()
		return err
	}

	ready := func() error {
		switch state := node.State(); {
		case process.IsReplaced():
			return nil // the address is served, if not by this process
		case state.Fault != "" && (state.View == nil || state.Refusing()):
			return errors.New(state.Fault)
		case state.View == nil:
			return state.Explain("no routing table yet")
		case state.Refusing():
			return state.Explain("detached from the fleet, which may have moved on")
		}
		return gate.ready()
	}
	server := admin.NewServer(admin.Options{
		Fleet: node, View: gate.View, Ready: ready, DataPath: dataPath.Collector(), Log: log,
		DroppedLogLines: droppedLogLines.Load, HideKeys: cfg.HidesKeys(), Pprof: cfg.Pprof,
		Trusting: cfg.TrustsAdminReaders(adminPort.onLoopback()), Login: cfg.AdminLogin,
	})
	log.Info("started", zap.Int("pid", os.Getpid()), zap.Stringer("admin", adminPort.socket.Addr()), zap.Int("threads", cfg.Threads))

	// The node outlives ctx: the fleet must wait for this proxy while it drains.
	membership, leave := context.WithCancel(context.WithoutCancel(ctx))
	var running sync.WaitGroup
	running.Go(func() { node.Run(membership) })
	running.Go(func() { credentials.Watch(membership, log) })
	work, stopWork := context.WithCancel(membership)
	var working sync.WaitGroup
	working.Go(func() { reportLoad(work, detector, node, gate.View) })
	working.Go(func() { gate.followTopology(work, node) })
	for _, a := range agents {
		working.Go(func() { a.Run(work, node) })
	}

	mayRestart, endRestarts := context.WithCancel(ctx)
	var restarting sync.WaitGroup
	restarting.Go(func() { restartOnRequest(mayRestart, restart, process, node, cfg.Etcd == nil, log) })

	// Until a successor is ready, probes are for its predecessor to answer.
	for process.IsSuccessor() && ready() != nil && err == nil && ctx.Err() == nil {
		select {
		case <-time.After(readyPollInterval):
		case <-ctx.Done():
		case err = <-failed:
		}
	}
	if err == nil && ctx.Err() == nil {
		adminPort.serve(server, failed)
		select {
		case <-process.Replaced():
		case <-ctx.Done():
		case err = <-failed:
		}
	}
	if process.IsReplaced() {
		log.Info("a successor has taken over", zap.Duration("grace", cfg.RestartGrace))
		retire(ctx, cfg.RestartGrace, adminPort, dataPath)
	}
	gate.close()
	endRestarts()
	process.Abort()
	restarting.Wait()
	process.Stopping()
	log.Info("draining", zap.Duration("timeout", cfg.DrainTimeout))
	drain()
	stopWork()
	working.Wait()
	leave()
	running.Wait()
	log.Info("stopped")
	return err
}
