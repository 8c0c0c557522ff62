package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The last leg of a request: from a server's reply to the client's socket.

// Receive implements pool.Receiver.
func (p *part) Receive(reply pool.Reply) {
	if p.watched && p.handOverMisses(reply) {
		return
	}
	r := p.request
	s := r.session
	exchange := &p.call.Exchange
	values := p.values()
	s.flow.awaited -= values
	s.flow.window = min(s.flow.window+values, maxWindow)
	if r.trace != nil {
		r.trace.server = p.server
	}
	if reply.Err == nil && s.worker.detached() {
		reply = pool.NewReply(nil, errDetachedInFlight)
	}
	if p.observed {
		p.settleWrite(reply.Err)
	}
	if reply.Err != nil {
		reply = p.missInstead(reply)
	}
	switch {
	case reply.Err != nil:
		if r.split {
			p.failure = reply.Err
		}
		if r.failure == nil {
			r.failure = reply.Err
		}
	case exchange.Failed:
		r.failed = true
	case p.call.Lookup:
		p.server.pool.stats.hits += uint64(exchange.Hits)
		p.server.pool.stats.misses += uint64(exchange.Misses)
	}
	if r.command.Is(protocol.Terse) && reply.Err == nil && exchange.Usual(r.command) {
		r.silent = true
	}
	if p.sighted {
		p.reportSightings(reply)
	}
	if p.sampled {
		p.weighSamples(reply)
	}
	if reply.Err == nil && !r.silent && s.phase != closed {
		s.flow.noteSize(reply.Len() / values)
		switch {
		case p != &r.whole:
			s.flow.buffered += reply.Len()
			reply.MoveTo(&p.reply)
		case s.parser.Binary:
			r.respond(&r.ticket, reply.Join(&s.worker.packets.joined))
		case r == s.head:
			reply.MoveTo(&s.conn.Out)
		default:
			s.flow.buffered += reply.Len()
			reply.MoveTo(&r.reply)
		}
	}
	if r == s.flow.paced && !r.sending {
		r.sendPaced()
	}
	r.partDone()
}

func (r *request) partDone() {
	if r.pending--; r.pending == 0 {
		r.finish()
	}
}

// finish takes a request that has all its replies out of flight.
func (r *request) finish() {
	s := r.session
	w := s.worker
	switch {
	case r.silent || s.phase == closed:
	case r.split && s.parser.Binary:
		r.respondToBurst()
	case r.failure != nil:
		r.say(s.errorReply(protocol.ServerError, r.failure.Message))
	case r.split:
		r.merge()
	}
	if r.split {
		r.releaseParts()
	}
	if r.guarding {
		r.releaseGuards()
	}
	r.finished = true
	r.stats.countRouted(r, w.loop.Now()-r.since)
	if r.trace != nil {
		r.endTrace()
	}
	if s.flow.inFlight--; s.flow.inFlight == 0 {
		w.awaiting--
		s.endWait(awaitingIdle)
	}
	s.routes.landed()
	if r == s.head || s.state.stalled() {
		s.deliver()
	}
}

// Requests that came in one read are answered in one send, unless a slow backend
// would hold the rest up for maxReplyDelay, or there is much to send.
const (
	maxReplyDelay = 10 * time.Millisecond
	eagerSendSize = 32 << 10
)

// deliver passes finished replies to the socket, in order, and decides whether
// to send them yet, to read on, or to close.
func (s *session) deliver() {
	batchEnded := false
	for r := s.head; r != nil && r.finished; r = s.head {
		if s.head = r.next; s.head != nil { // ready the next two: a request, then its reply
			prefetch.Front(s.head.next, deliverySize)
			s.head.reply.Prefetch()
		}
		s.queued--
		batchEnded = batchEnded || r.endsBatch
		s.flow.buffered -= r.reply.Len()
		if s.phase != closed {
			s.conn.Out.Move(&r.reply, r.reply.Len())
		}
		s.worker.recycle(r)
	}
	if s.head == nil {
		s.tail = nil
	}
	if s.phase == closed || s.receiving {
		return
	}
	switch unsent := s.conn.Out.Len(); {
	case unsent == 0:
	case s.head == nil || batchEnded || unsent >= eagerSendSize:
		s.flush()
	case s.sendBy == 0:
		s.sendBy = s.worker.loop.Now() + maxReplyDelay
		s.worker.loop.ScheduleBy(&s.timer, s.sendBy)
	}
	s.resumeIfAble()
	if s.head == nil && !s.state.inCommand() && (s.phase == closing || s.worker.draining && !s.midRequest) {
		s.advance(closing)
		s.conn.Finish()
		s.watchForStall()
	}
}

// flush has the socket written when the loop's iteration ends.
func (s *session) flush() {
	s.sendBy = 0
	s.conn.Flush()
}

func (s *session) onTimer() {
	loop := s.worker.loop
	if s.sendBy > loop.Now() {
		loop.ScheduleBy(&s.timer, s.sendBy)
	} else if s.sendBy != 0 {
		s.flush()
	}
	s.watchForStall()
}

// answer queues a reply of the proxy's own behind those asked for earlier.
func (s *session) answer(reply []byte) {
	if s.parser.Binary && len(reply) > 0 {
		reply = s.inBinary(s.ticket(), reply)
	}
	s.queueAnswer(reply)
}

func (s *session) queueAnswer(reply []byte) {
	switch {
	case s.phase == closed:
	case s.head == nil || len(reply) == 0:
		s.conn.Out.Append(reply)
	default:
		r := s.enqueue()
		r.finished = true
		r.keep(reply)
	}
}

// say keeps a whole reply of the proxy's own for a forwarded request.
func (r *request) say(reply []byte) {
	if r.session.parser.Binary {
		r.respond(&r.ticket, reply)
	} else {
		r.keep(reply)
	}
}

// keep adds to the reply that waits for its turn.
func (r *request) keep(reply []byte) {
	r.session.flow.buffered += len(reply)
	r.reply.Append(reply)
}
