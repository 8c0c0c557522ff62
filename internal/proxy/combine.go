package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The way of a request that a stage.Combiner takes. It is in flight like any other, but
// the combiner decides what is sent, and a part is its stage.Rider.

// riders are a session's requests that are with combiners.
type riders struct {
	line    stage.Line // nil until one is offered
	count   int
	claimed int // of those; each has one guard
}

// combine sets a.combined if the pool's combiner will take the request. It reports false
// if the request must wait.
func (s *session) combine(req *protocol.Request, a *admission) bool {
	if a.combined = s.offerToCombiner(req, a); a.combined {
		// The combiner keeps the order among its own.
		return s.guards == s.riders.claimed || !s.overtakes(req, a)
	}
	keys := req.Keys
	if req.Command.Is(protocol.Script) {
		keys = nil
	}
	return s.makeWay(keys) && (s.guards == 0 || !s.overtakes(req, a))
}

func (s *session) makeWay(keys [][]byte) bool {
	return s.riders.count == 0 || s.riders.line.MakeWay(keys)
}

func (s *session) offerToCombiner(req *protocol.Request, a *admission) bool {
	at := a.keys[0]
	to, claimed := at.server.pool, a.verdict == stage.Claim
	if !to.combining || len(req.Keys) != 1 || req.Prelude > 0 || req.Rejected || at.steered || claimed && a.via != nil {
		return false
	}
	if at.server.readers != nil && !req.Command.Is(protocol.Write) || to.namespaced && to.table.NamespaceOf(req.Keys[0]) != nil {
		return false
	}
	if s.riders.line == nil {
		s.riders.line = to.combiner.NewLine()
	}
	hidden := s.parser.Binary && memcache.IsQuiet(s.parser.Opcode)
	return to.combiner.Offer(s.riders.line, req, stage.Offer{Owner: at.server.index, Claimed: claimed, RESP3: s.resp3, Hidden: hidden})
}

// ride stands in for send.
func (p *part) ride(req *protocol.Request) {
	p.countRider(1)
	p.server.pool.combiner.Take(req, p)
}

func (p *part) countRider(change int) {
	s := p.request.session
	s.flow.awaited += change
	if s.riders.count += change; p.claimed {
		s.riders.claimed += change
	}
	if change < 0 {
		s.endWait(awaitingKey)
	}
}

// unchargedReply is the size up to which a server's reply may come in one read, and so
// reach a client without its account being asked.
const unchargedReply = 64 << 10

// Answer implements stage.Rider.
func (p *part) Answer(result stage.Result) {
	p.countRider(-1)
	if s, size := p.request.session, len(result.Reply); size > unchargedReply && s.phase != closed {
		if s.Charge(size) {
			s.Refund(size)
		} else {
			result = stage.Result{Err: errReplyTooLarge}
		}
	}
	p.receiveResult(result)
}

// Release implements stage.Rider.
func (p *part) Release(wire []byte) {
	s := p.request.session
	p.countRider(-1)
	p.send(nil, wire)
	if !s.receiving && s.phase != closed {
		s.resumeIfAble()
	}
}

// Carry implements stage.Rider. No client pays for the reply, since several share it.
func (p *part) Carry(wire, key []byte, shape protocol.Shape, errand *stage.Errand) {
	s, to := p.request.session, p.server.pool
	client := stage.Client{RESP3: s.resp3}
	if p.claimed {
		to.chain.Handle(s.worker.newOp(s.routeTo(p.server), client, wire), errand.Done)
		return
	}
	call := p.server.newStep(to.routes, client, errand.Done)
	call.To.(*step).errand = errand
	expectOne(call, shape, key)
	call.Lookup = p.call.Lookup
	p.server.connection(s.resp3).Send(call, wire)
}

func expectOne(call *pool.Call, shape protocol.Shape, key []byte) {
	call.Prelude = 0
	if call.Exchange.Expect(shape); shape != protocol.Single {
		call.Exchange.AddKey(key)
	}
}
