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
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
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
	serveUntil  time.Duration
	detachment  netloop.Timer // fires at serveUntil
	draining    bool
	lapse       lapse

	detours   detours
	slotParts *[placement.SlotCount]*part // nil until a request to a Cluster is split
	opened    uint16
	guards    map[guardKey]guard // bounded by the keys of requests in flight
	held      map[*session]struct{}
	holdTimer netloop.Timer
	access    stage.Access
	claimed   []bool // for each key of the request being dispatched
	reparsed  protocol.Request

	parsed  protocol.Request // the request being dispatched
	scratch []byte           // for a message that is copied at once
	spare   spares
	memory  memoryWatch
	closes  [closeReasons]uint64
}

func newWorker(p *Proxy) (*worker, error) {
	loop, err := netloop.New()
	if err != nil {
		return nil, err
	}
	limits := &p.limits
	w := &worker{
		proxy:    p,
		limits:   limits,
		log:      p.log,
		loop:     loop,
		codecs:   newCodecs(limits),
		opCodecs: newCodecs(&config.Limits{MaxValueSize: math.MaxInt32, MaxItemSize: math.MaxInt32, MaxRequestSize: math.MaxInt32, MaxArguments: math.MaxInt32}),
		poolOptions: pool.Options{
			Loop: loop, Log: p.log, Resolver: net.DefaultResolver,
			MaxUnsent: limits.ProcessBuffer / 4, MaxReplySize: limits.MaxRequestSize,
		},
		backends:    map[pool.Target]*pool.Backend{},
		idlePrivate: map[pool.Target][]idleBackend{},
		sessions:    map[*session]struct{}{},
		guards:      map[guardKey]guard{},
		held:        map[*session]struct{}{},
	}
	w.claimed = []bool{} // never nil, which would mean that nothing is claimed
	w.serveUntil = math.MaxInt64
	w.unplanned = &routes{worker: w, inFlight: 1}
	w.detachment.Fire = w.detachClients
	w.memory.trim.Fire = w.trimMemory
	w.holdTimer.Fire = w.releaseHeld
	w.idleExpiry.Fire = w.closeIdlePrivate
	return w, nil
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
			s.deliver()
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
