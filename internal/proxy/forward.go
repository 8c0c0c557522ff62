package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The second leg of a request: from its keys to a server's connection. The reply
// comes back in reply.go.

// route forwards a request or refuses it. It reports false if the request must
// wait, and be offered again.
func (s *session) route(req *protocol.Request, via command.Via) bool {
	a, refused := s.admit(req, via)
	switch {
	case refused == &detached && s.awaitRenewal():
		return false
	case refused != nil:
		s.reject(req, refused)
		return true
	case a.verdict == stage.Hold:
		return s.hold(req)
	}
	s.flow.heldSince = 0
	combining := s.batched.count > 0 || a.keys[0].server.pool.combining
	switch {
	case combining && !s.combine(req, a), !combining && s.guards > 0 && s.overtakes(req, a):
		s.state = awaitingKey
		return false
	case len(req.Keys) > 1 && req.Command.Split != protocol.NoSplit:
		s.forwardSplit(req, a)
	default:
		s.forward(req, a)
	}
	return true
}

// An admission is where a request's keys are, and what the stages make of them.
// A worker has one, which lasts until something is sent.
type admission struct {
	keys     []location    // for a request with none, the first server of its pool
	verdict  stage.Verdict // the strongest
	script   bool          // it may write claimed keys that it does not name
	via      command.Via   // only if it is claimed
	combined bool          // its pool's combiner will take it
}

type location struct {
	server    *serverRoute // the owner
	claimed   bool
	steered   bool
	steeredTo int32 // among the pool's servers
}

// server returns that of all the keys, or nil if they have several.
func (a *admission) server() *serverRoute {
	first := a.keys[0].server
	for i := 1; i < len(a.keys); i++ {
		if a.keys[i].server != first {
			return nil
		}
	}
	return first
}

// manyLookups in one iteration promise enough more to pay for fetching a whole ring.
const manyLookups = 48

// admit locates a request's keys and has them screened. It is the one way in, for a
// client's requests and for those of a slow command.
func (s *session) admit(req *protocol.Request, via command.Via) (*admission, *refusal) {
	switch {
	case s.home == nil:
		return nil, s.homeless()
	case s.worker.detached():
		return nil, &detached
	}
	a := &s.worker.admission
	a.keys, a.verdict, a.script, a.combined = a.keys[:0], stage.Pass, false, false
	screened := via != nil
	before := s.routes.lookups
	if s.routes.lookups += len(req.Keys); before < manyLookups && s.routes.lookups >= manyLookups {
		s.home.table.Route(req.Keys[0]).Prefetch()
	}
	for _, key := range req.Keys {
		if protocol.IsReserved(key) {
			return nil, &reservedKey
		}
		if protocol.IsVersioned(key) {
			return nil, &versionedKey
		}
		to := s.home
		if table := to.table.Route(key); table != to.table {
			to = s.routes.pools[table.Index]
		}
		if len(to.stages) > 0 {
			screened = true
		}
		a.keys = append(a.keys, location{server: &to.servers[to.table.Place(key)]})
	}
	if len(req.Keys) == 0 {
		a.keys, screened = append(a.keys, location{server: &s.home.servers[0]}), true
	}
	if screened {
		s.screen(req, a, via)
	}
	return a, nil
}

// forward sends a request whole to its one server.
func (s *session) forward(req *protocol.Request, a *admission) {
	server, claimed := a.server(), a.verdict == stage.Claim
	if server == nil {
		s.reject(req, &crossServer)
		return
	}
	r := s.begin(req, server.pool)
	r.pending = 1
	p := &r.whole
	p.prepare(r, server, req.Keys)
	p.call.Prelude = req.Prelude
	if req.Command.Shape == protocol.Meta {
		p.rememberMiss(req)
	}
	if claimed {
		p.claim(a)
	} else if at := a.keys[0]; at.steered {
		p.server, p.claimed, p.steered = at.asked(), true, true
		r.guard(req.Keys[0])
	} else if server.pool.watches(req.Command) {
		for _, key := range req.Keys {
			r.guard(key)
		}
	}
	if to := server.pool; len(req.Keys) == 1 && !claimed && to.observer == nil && to.stats.untilSample > 0 {
		to.stats.untilSample-- // all that the loop would do, for most requests
	} else {
		for _, key := range req.Keys {
			p.sample(key, 0)
			p.rememberWrite(key)
			if claimed || server.mayTryAgain(len(req.Keys)) {
				r.guard(key)
			}
		}
	}
	if s.worker.lookout.due(req) {
		r.sight(req)
	}
	if a.combined {
		p.joinBatch(req)
	} else {
		p.send(req, req.Wire)
	}
	if server.pool.mirror != nil {
		server.pool.mirrorWhole(req)
	}
}

// begin queues a request that is about to go to backends, and counts it towards
// the plan's barrier.
func (s *session) begin(req *protocol.Request, to *poolRoutes) *request {
	r := s.enqueue()
	r.command, r.stats, r.since = req.Command, to.stats, s.worker.loop.Now()
	r.silent = req.Quiet || len(req.Reply) > 0
	if s.parser.Binary {
		r.keepTicket(req)
	}
	if r.silent && !req.Quiet {
		r.say(req.Reply)
	}
	if req.Rejected {
		to.stats.rejected++
	}
	if s.worker.slowLog.Threshold > 0 {
		r.startTrace(req)
	}
	f := &s.flow
	if f.stalledAt != 0 {
		to.stats.queueTime.Observe(r.since - f.stalledAt)
		r.since = f.stalledAt
	}
	if f.inFlight == 0 {
		s.worker.awaiting++
	}
	f.inFlight++
	f.noteSize(len(req.Wire) / max(len(req.Keys), 1))
	s.routes.inFlight++
	return r
}

func (s *session) enqueue() *request {
	r := s.worker.newRequest()
	r.session = s
	if s.tail == nil {
		s.head = r
	} else {
		s.tail.next = r
	}
	s.tail = r
	s.queued++
	return r
}

func (p *part) prepare(r *request, server *serverRoute, keys [][]byte) {
	p.request, p.server, p.claimed = r, server, false
	p.call.To, p.call.Account = p, r.session
	expect(&p.call, r.command, keys)
}

func expect(call *pool.Call, cmd *protocol.Command, keys [][]byte) {
	call.Lookup, call.Prelude = cmd.Is(protocol.Lookup), 0
	call.Exchange.Expect(cmd.Shape)
	if cmd.Shape != protocol.Single {
		for _, key := range keys {
			call.Exchange.AddKey(key)
		}
	}
}

// send starts the part, through the stages if they claimed it. req is nil for a
// part of a split request.
func (p *part) send(req *protocol.Request, wire []byte) {
	s := p.request.session
	s.flow.awaited += p.values()
	if p.server.pool.watcher != nil {
		p.watch(wire)
	}
	if p.claimed {
		p.runStages(req, wire)
		return
	}
	server := p.server
	if server.readers != nil && p.call.Prelude == 0 && (s.redis == nil || !s.redis.Watching()) {
		server = server.reader(p.request.command, s.number)
	}
	server.connection(s.resp3).Send(&p.call, wire)
}

// connection picks by protocol version: replies differ in shape between the
// two, and so pass through untouched.
func (s *serverRoute) connection(resp3 bool) *pool.Backend {
	if !resp3 {
		return s.backend
	}
	if s.resp3 == nil {
		target := s.backend.Target()
		target.RESP3 = true
		s.resp3 = s.pool.routes.worker.backendFor(target, s.pool.table.Timeout)
	}
	return s.resp3
}
