// Package proxy serves clients: it parses their requests, routes them by the
// plan in force, and returns the replies in order.
//
//	client ─▶ receive.go ─▶ forward.go ─▶ pool.Backend ─▶ server
//	client ◀──────── reply.go ◀────────── pool.Backend ◀─ server
//
// Each of those three files reads from top to bottom. A request leaves that path for
// split.go if its keys have several servers, for staged.go if its pool has stages, and
// for special.go if it needs more than a route.
//
// A Proxy is a set of workers that share nothing on that path. Each has its own
// event loop, clients, backend connections and counters.
package proxy

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy/rediscmd"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Options configure a Proxy.
type Options struct {
	// Scope is from pool.NewScope, or nil.
	Scope   context.Context
	Threads int
	IOURing bool // if the system allows it
	// Guest is for a proxy inside another program, whose clients come by Connect.
	Guest   bool
	Limits  config.Limits
	Log     *zap.Logger
	SlowLog SlowLog
	// ReturnMemory, unless nil, gives the system back what a burst has left free.
	ReturnMemory func()
	// Features makes one event loop's features, from the client's side inwards.
	Features func() []stage.Feature
	// Breakers gives each server's breaker. Every event loop calls it.
	Breakers func(pool.Target) pool.Breaker
	// Suspect hears that a pool's topology may be out of date. It must not block.
	Suspect func(pool string)
	// Zone is where this proxy runs, for replica reads.
	Zone string
	// Sampling makes one event loop's source of samplers.
	Sampling func() stage.Sampling
	// Sightings makes the place for one event loop's sightings.
	Sightings func() stage.Sightings
}

// Proxy is the data path of one process.
type Proxy struct {
	limits  config.Limits
	log     *zap.Logger
	zone    string
	workers []*worker
	running sync.WaitGroup // counts their goroutines
	shared  rediscmd.Shared

	returnMemory func() // may be nil

	listenersLock sync.Mutex
	listeners     []net.Listener
	closedToAll   bool
	accepting     sync.WaitGroup
	handshaking   sync.WaitGroup
	open          context.Context // ends at Shutdown, and TLS handshakes with it
	shut          context.CancelFunc

	connected  sync.WaitGroup // counts clients, for Shutdown
	clients    atomic.Int64
	private    atomic.Int64 // backend connections lent to one client, or idle
	maxClients atomic.Int64
	accepted   atomic.Uint64
	turnedAway atomic.Uint64
	buffered   atomic.Int64 // by all workers, each to within bufferReportStep
}

// New starts the event loops.
func New(options Options) (*Proxy, error) {
	p := &Proxy{limits: options.Limits, log: options.Log, zone: options.Zone, returnMemory: options.ReturnMemory}
	p.open, p.shut = context.WithCancel(pool.OrUnscoped(options.Scope))
	roles := &pool.RoleFinder{}
	for range options.Threads {
		w, err := newWorker(p, &options)
		if err != nil {
			p.stopWorkers()
			return nil, err
		}
		if options.IOURing {
			if err := w.loop.ShareSystemCalls(); err != nil {
				p.log.Info("io_uring is not available, so each read and write takes a system call", zap.Error(err))
				options.IOURing = false
			}
		}
		roles.Serve(&w.poolOptions)
		p.workers = append(p.workers, w)
		p.running.Go(w.run)
	}
	return p, nil
}

// Apply makes every worker route by view. The channel closes once nothing
// admitted under an older view is in flight. Calls must not overlap.
func (p *Proxy) Apply(view *plan.View) <-chan struct{} {
	p.fitClientsToDescriptors(view)
	drained := make(chan struct{})
	resumeBlocked := p.shared.Line.Pause()
	var unapplied, remaining atomic.Int64
	unapplied.Store(int64(len(p.workers)))
	remaining.Store(int64(len(p.workers)))
	for _, w := range p.workers {
		w.loop.Post(func() {
			w.apply(view, func() {
				if remaining.Add(-1) == 0 {
					close(drained)
				}
			})
			if unapplied.Add(-1) == 0 {
				resumeBlocked()
			}
		})
	}
	return drained
}

// ServeUntil makes every routed request fail from the deadline on.
func (p *Proxy) ServeUntil(deadline time.Time) {
	until := netloop.Clock() + time.Until(deadline)
	for _, w := range p.workers {
		w.loop.Call(func() { w.renewLease(until) })
	}
}

// TakeServersForDown opens, or releases, the breakers of all servers but replicas and a Cluster's.
func (p *Proxy) TakeServersForDown(down bool) {
	for _, w := range p.workers {
		w.loop.Call(func() { w.poolOptions.AllDown = down })
	}
}

// SendAway has listeners with cluster_mode redirect their clients, once they are off the map.
func (p *Proxy) SendAway() {
	for _, w := range p.workers {
		w.loop.Call(func() { w.sendsAway = true })
	}
}

// Answers is a pool.Pinger.
func (p *Proxy) Answers(ctx context.Context, target pool.Target) bool {
	answered := make(chan bool, len(p.workers))
	for _, w := range p.workers {
		w.loop.Post(func() {
			if backend := w.backends[target.First()]; backend != nil && backend.Available() {
				backend.Ping(answered)
			} else {
				answered <- false
			}
		})
	}
	for range p.workers {
		select {
		case yes := <-answered:
			if yes {
				return true
			}
		case <-ctx.Done():
			return false
		}
	}
	return false
}

// Retire stops accepting, and serves the clients it has until they have all left
// or ctx ends. Shutdown must follow.
func (p *Proxy) Retire(ctx context.Context) {
	p.closeListeners()
	_ = p.awaitClients(ctx)
}

// Shutdown stops accepting, answers what clients have sent and closes them.
// When ctx ends first, it drops the rest and returns ctx's error.
func (p *Proxy) Shutdown(ctx context.Context) error {
	p.closeListeners()
	p.shut()
	p.handshaking.Wait()
	for _, w := range p.workers {
		w.loop.Post(w.drain)
	}
	defer p.stopWorkers()
	return p.awaitClients(ctx)
}

func (p *Proxy) awaitClients(ctx context.Context) error {
	gone := make(chan struct{})
	go func() {
		p.connected.Wait()
		close(gone)
	}()
	select {
	case <-gone:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *Proxy) stopWorkers() {
	for _, w := range p.workers {
		w.loop.Post(w.closeAll)
		w.loop.Stop()
	}
	p.running.Wait()
}
