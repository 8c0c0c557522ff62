package proxy

import (
	"math"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/proxy/memcachecmd"
	"github.com/cacheproxy/cacheproxy/internal/proxy/unlisted"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// worker is one event loop and everything on it.
type worker struct {
	proxy       *Proxy
	limits      *config.Limits
	log         *zap.Logger
	slowLog     SlowLog
	loop        *netloop.Loop
	codecs      map[protocol.Name]protocol.Codec
	opCodecs    map[protocol.Name]protocol.Codec // leave the request being dispatched intact
	features    []stage.Feature
	sampling    stage.Sampling
	poolOptions pool.Options

	routes      *routes   // admits new requests
	outgoing    []*routes // older ones with requests in flight, oldest first
	unplanned   *routes   // never drains, and counts the steps that no barrier waits for
	backends    map[pool.Target]*pool.Backend
	idlePrivate map[pool.Target][]idleBackend
	idleExpiry  netloop.Timer
	sessions    map[*session]struct{}
	awaiting    int // sessions with a request in flight
	load        recentLoad
	draining    bool
	sendsAway   bool
	lease       lease
	tasks       *command.Tasks
	catalogs    unlisted.Catalogs
	itemLimits  memcachecmd.ItemLimits

	redirector redirector
	slotParts  *slotParts // nil until a request to a Cluster is split
	opened     uint16
	guards     map[guardKey]guard // bounded by the keys of requests in flight
	held       []func()           // one for each request that waits for a plan
	holdTimer  netloop.Timer
	access     stage.Access
	reparsed   protocol.Request

	lookout lookout

	parsed    protocol.Request // the request being dispatched
	admission admission        // its own
	scratch   []byte           // for a message that is copied at once
	packets   packetSpace
	spare     spares
	memory    memoryWatch
	closes    [closeReasons]uint64
}

func newWorker(p *Proxy, options *Options) (*worker, error) {
	loop, err := netloop.New()
	if err != nil {
		return nil, err
	}
	if options.Guest {
		loop.BeGuest()
	}
	limits := &p.limits
	w := &worker{
		proxy:    p,
		limits:   limits,
		log:      p.log,
		slowLog:  options.SlowLog,
		loop:     loop,
		codecs:   newCodecs(limits),
		opCodecs: newCodecs(&config.Limits{MaxValueSize: math.MaxInt32, MaxItemSize: math.MaxInt32, MaxRequestSize: math.MaxInt32, MaxArguments: math.MaxInt32}),
		poolOptions: pool.Options{
			Scope: options.Scope, Loop: loop, Log: p.log, Resolver: net.DefaultResolver, Breakers: options.Breakers,
			MaxUnsent: limits.ProcessBuffer / 4, MaxReplySize: limits.MaxRequestSize,
		},
		backends:    map[pool.Target]*pool.Backend{},
		idlePrivate: map[pool.Target][]idleBackend{},
		sessions:    map[*session]struct{}{},
		guards:      map[guardKey]guard{},
		lease:       lease{until: math.MaxInt64},
		tasks:       command.NewTasks(loop),
	}
	w.unplanned = &routes{worker: w, inFlight: 1}
	w.lease.expiry.Fire = w.detachClients
	w.memory.trim.Fire = w.trimMemory
	w.holdTimer.Fire = w.retryHeld
	w.idleExpiry.Fire = w.closeIdlePrivate
	if options.Suspect != nil {
		w.redirector = redirector{worker: w, suspect: options.Suspect, waiting: map[string][]redirect{}}
		w.redirector.timer.Fire, w.poolOptions.Follower = w.redirector.retry, &w.redirector
	}
	if options.Features != nil {
		w.features = options.Features()
	}
	w.lookout.start(loop, options.Sightings)
	if options.Sampling != nil {
		w.sampling = options.Sampling()
	}
	return w, nil
}

func (w *worker) run() {
	w.loop.Run(w)
	w.tasks.Stop()
}

func newCodecs(limits *config.Limits) map[protocol.Name]protocol.Codec {
	values := protocol.Limits{MaxValueSize: limits.MaxValueSize, MaxRequestSize: limits.MaxRequestSize, MaxArguments: limits.MaxArguments}
	items := values
	items.MaxValueSize = limits.MaxItemSize
	return map[protocol.Name]protocol.Codec{protocol.Redis: resp.NewCodec(values), protocol.Memcached: memcache.NewCodec(items)}
}

// EndIteration implements netloop.Owner.
func (w *worker) EndIteration(events int, work time.Duration) time.Duration {
	w.watchMemory()
	if w.routes != nil {
		w.routes.lookups = 0
	}
	return w.load.nap(w.loop.Now(), w.awaiting, events, work)
}

// drain closes each client as soon as it has been answered.
func (w *worker) drain() {
	w.draining = true
	// Wait for this iteration's reads, so that requests already here are served.
	w.loop.Schedule(&netloop.Timer{Fire: func() {
		for s := range w.sessions {
			s.hurry()
		}
	}}, w.loop.Now())
}

func (w *worker) closeAll() {
	for s := range w.sessions {
		s.conn.Close()
	}
	for _, backend := range w.backends {
		backend.Close()
	}
	clear(w.backends)
	w.closeIdlePrivate()
}
