package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The way of a request that a stage.Combiner takes. It is in flight like any other, but
// the combiner decides what is sent, and a part is its stage.Pending.

// batched counts a session's requests that are with combiners.
type batched struct {
	order   stage.Sequencer // nil until one is offered
	count   int
	claimed int // of those; each has one guard
}

// combine sets a.combined if the pool's combiner will take the request. It reports false
// if the request must wait.
func (s *session) combine(req *protocol.Request, a *admission) bool {
	if a.combined = s.offerToCombiner(req, a); a.combined {
		// The combiner keeps the order among its own.
		return s.guards == s.batched.claimed || !s.overtakes(req, a)
	}
	keys := req.Keys
	if req.Command.Is(protocol.Script) {
		keys = nil
	}
	return s.sendEarlier(keys) && (s.guards == 0 || !s.overtakes(req, a))
}

func (s *session) sendEarlier(keys [][]byte) bool {
	return s.batched.count == 0 || s.batched.order.SendEarlier(keys)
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
	if s.batched.order == nil {
		s.batched.order = to.combiner.NewSequencer()
	}
	hidden := s.parser.Binary && memcache.IsQuiet(s.parser.Opcode)
	return to.combiner.Offer(s.batched.order, req, stage.Offer{Owner: at.server.index, Claimed: claimed, RESP3: s.resp3, Hidden: hidden})
}

// joinBatch stands in for send.
func (p *part) joinBatch(req *protocol.Request) {
	p.countBatched(1)
	p.server.pool.combiner.Take(req, p)
}

func (p *part) countBatched(change int) {
	s := p.request.session
	s.flow.awaited += change
	if s.batched.count += change; p.claimed {
		s.batched.claimed += change
	}
	if change < 0 {
		s.endWait(awaitingKey)
	}
}

// unchargedReply is the size up to which a server's reply may come in one read, and so
// reach a client without its account being asked.
const unchargedReply = 64 << 10

// Answer implements stage.Pending.
func (p *part) Answer(result stage.Result) {
	p.countBatched(-1)
	if s, size := p.request.session, len(result.Reply); size > unchargedReply && s.phase != closed {
		if s.Charge(size) {
			s.Refund(size)
		} else {
			result = stage.Result{Err: errReplyTooLarge}
		}
	}
	p.receiveResult(result)
}

// Release implements stage.Pending.
func (p *part) Release(wire []byte) {
	s := p.request.session
	p.countBatched(-1)
	p.send(nil, wire)
	if !s.receiving && s.phase != closed {
		s.resumeIfAble()
	}
}

// SendShared implements stage.Pending. No client pays for the reply, since several share it.
func (p *part) SendShared(wire, key []byte, shape protocol.Shape, shared *stage.SharedCall) {
	s, to := p.request.session, p.server.pool
	client := stage.Client{RESP3: s.resp3}
	if p.claimed {
		to.chain.Handle(s.worker.newOp(s.routeTo(p.server), client, wire), shared.Done)
		return
	}
	call := p.server.newStep(to.routes, client, shared.Done)
	call.To.(*step).shared = shared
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
