// Package daemon makes a process of a node: it adds the listeners, the admin
// server, signals and restarts.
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
	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/resident"
)

const (
	readyPollInterval = 5 * time.Millisecond
	// startUpTime is how long after its first plan a process is done with starting.
	startUpTime = 500 * time.Millisecond
)

type daemon struct {
	cfg       *config.Config
	log       *zap.Logger
	process   *handover.Process
	adminPort *adminPort
	listeners *listeners
	node      *node.Node

	failed          chan error // one from the listeners, one from the admin server
	droppedLogLines atomic.Uint64
}

// Run serves until ctx ends, then drains and leaves the fleet. It returns an
// error if the proxy could not start or could not go on. A signal on restart
// has it hand its sockets to a new process first. A process may call it once.
func Run(ctx context.Context, cfg *config.Config, restart <-chan os.Signal, log *zap.Logger) error {
	// A busy event loop seldom yields, so everything else needs a processor too.
	if runtime.GOMAXPROCS(0) <= cfg.Threads {
		runtime.GOMAXPROCS(cfg.Threads + 1)
	}
	if !cfg.Pprof { // nobody could ask for the samples, and each walks a stack
		runtime.MemProfileRate = 0
	}
	reload := make(chan os.Signal, 1)
	signal.Notify(reload, syscall.SIGHUP)
	defer signal.Stop(reload)

	d, err := open(cfg, reload, log)
	if err != nil {
		return err
	}
	defer d.adminPort.close()
	d.log.Info("started", zap.Int("pid", os.Getpid()), zap.Stringer("admin", d.adminPort.socket.Addr()), zap.Int("threads", cfg.Threads))

	d.node.Start()
	err = d.serve(ctx, restart)
	d.process.Stopping()
	d.withdraw()
	d.log.Info("draining", zap.Duration("timeout", cfg.DrainTimeout))
	if err := d.node.Stop(); err != nil {
		d.log.Warn("stopped before every request was answered", zap.Error(err))
	}
	d.log.Info("stopped")
	return err
}

// open does all that can fail before the first plan.
func open(cfg *config.Config, reload <-chan os.Signal, log *zap.Logger) (_ *daemon, err error) {
	d := &daemon{cfg: cfg, failed: make(chan error, 2)}
	d.log = node.LimitRate(log, func() { d.droppedLogLines.Add(1) })
	keyring := cfg.NewKeyring()
	if err := cfg.OpenCredentials(keyring); err != nil {
		return nil, err
	}
	if d.process, err = handover.New(cfg.PIDFile, d.log); err != nil {
		return nil, err
	}
	if d.adminPort, err = openAdminPort(d.process, cfg.Admin); err != nil {
		return nil, err
	}
	d.listeners = newListeners(cfg.Listeners, d.process, keyring, d.failed, d.log)
	self := fleet.NewMember(d.adminPort.socket.Addr().String(), d.listeners.needs)
	self.Secrets = cfg.Allowlist()
	started := sync.OnceFunc(func() { time.AfterFunc(startUpTime, resident.Shed) })
	d.node, err = node.New(node.Options{
		Config: cfg, Keyring: keyring, Self: self, Successor: d.process.IsSuccessor(), Reload: reload, Log: d.log, ReturnMemory: resident.Shed,
		Applied: func(view *plan.View) {
			d.listeners.follow(view, d.node.Proxy)
			d.advertise()
			started()
		},
	})
	if err != nil {
		d.adminPort.close()
		return nil, err
	}
	return d, nil
}

// serve returns when ctx ends, something fails or a successor has taken over. No
// listener opens and no successor starts after that.
func (d *daemon) serve(ctx context.Context, restart <-chan os.Signal) (err error) {
	mayRestart, endRestarts := context.WithCancel(ctx)
	var restarting sync.WaitGroup
	restarting.Go(func() { d.restartOnRequest(mayRestart, restart) })

	err = d.serveAdmin(ctx)
	if d.process.IsReplaced() {
		d.retire(ctx)
	}
	d.listeners.close()
	endRestarts()
	d.process.Abort()
	restarting.Wait()
	return err
}

func (d *daemon) serveAdmin(ctx context.Context) error {
	// Until a successor is ready, probes are for its predecessor to answer.
	for d.process.IsSuccessor() && d.ready() != nil {
		select {
		case <-time.After(readyPollInterval):
		case <-ctx.Done():
			return nil
		case err := <-d.failed:
			return err
		}
	}
	d.adminPort.serve(admin.NewServer(admin.Options{
		Fleet: d.node.Fleet, View: d.node.View, DataPath: d.node.Collector(), Top: d.node.Top, Ready: d.ready,
		Log: d.log, DroppedLogLines: d.droppedLogLines.Load, HideKeys: d.cfg.HidesKeys(), Pprof: d.cfg.Pprof,
		Trusting: d.cfg.TrustsAdminReaders(d.adminPort.onLoopback()), Login: d.cfg.AdminLogin,
	}), d.failed)
	select {
	case <-d.process.Replaced():
	case <-ctx.Done():
	case err := <-d.failed:
		return err
	}
	return nil
}

func (d *daemon) ready() error {
	if d.process.IsReplaced() {
		return nil // the address is served, if not by this process
	}
	if err := d.node.Ready(); err != nil {
		return err
	}
	return d.listeners.ready()
}

// restartOnRequest tries to start a successor at each request, until one has taken over or ctx ends.
func (d *daemon) restartOnRequest(ctx context.Context, requests <-chan os.Signal) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-requests:
		}
		d.log.Info("restarting")
		var err error
		if p := d.node.Fleet.State().Plan; d.cfg.Etcd == nil && p != nil && (p.Reshard != nil || len(p.Outages)+len(p.Replication.Absences) > 0) {
			err = errors.New("a reshard or failover is under way, which without etcd a successor would not know of")
		} else {
			err = d.process.Restart(ctx)
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		d.log.Error("restart failed; this process serves on", zap.Error(err))
		d.process.RestartFailed(err)
	}
}

// retire leaves new clients to the successor. Those already here get a grace
// period, or one accepted a moment ago would be closed before its first request.
func (d *daemon) retire(ctx context.Context) {
	d.log.Info("a successor has taken over", zap.Duration("grace", d.cfg.RestartGrace))
	ctx, cancel := context.WithTimeout(ctx, d.cfg.RestartGrace)
	defer cancel()
	var retiring sync.WaitGroup
	retiring.Go(func() { d.adminPort.retire(ctx) })
	d.node.Proxy.Retire(ctx)
	retiring.Wait()
}
