package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
)

// The first leg of a request: from the client's socket to route, in forward.go.

// Receive implements netloop.Handler. A request that must wait is left in the
// input, so a stalled client is held back by TCP and costs no queue.
func (s *session) Receive(in []byte) (consumed int) {
	req := &s.worker.parsed
	s.receiving = true
	for consumed < len(in) && s.phase < closing {
		if !s.mayAdmit() {
			s.stall()
			break
		}
		before := s.parser
		n := s.codec.Parse(&s.parser, in[consumed:], req)
		if req.Action != protocol.Incomplete && !s.dispatch(req) {
			s.parser = before
			s.stall()
			break
		}
		if n == 0 {
			break
		}
		consumed += n
	}
	s.receiving = false
	if !s.state.stalled() {
		s.flow.stalledAt, s.flow.heldSince = 0, 0
		if s.phase == halfClosed {
			s.advance(closing)
		}
	}
	if s.tail != nil && s.state != awaitingRoom {
		s.tail.endsBatch = true
	}
	if s.anonymous && len(in)-consumed > anonymousBudget && s.phase < closing {
		s.closeAnonymous()
	}
	if s.phase >= closing {
		consumed = len(in)
	}
	s.midRequest = consumed < len(in) || s.parser.Discard > 0
	s.deliver()
	return consumed
}

// mayAdmit reports whether the client's next request can start now.
func (s *session) mayAdmit() bool {
	f := &s.flow
	if s.state > awaitingRoom || s.replyBytes() >= f.budget {
		return false
	}
	// Requests under an older plan finish first: the next may go to another
	// server, and would overtake them.
	return f.inFlight == 0 || s.routes == s.worker.routes &&
		f.hasRoom() && f.inFlight < maxInFlight && f.paced == nil && f.parked == 0 && s.queued < maxQueued
}

// dispatch starts one request, or reports false if it must be offered again.
func (s *session) dispatch(req *protocol.Request) bool {
	if s.routes != s.worker.routes {
		s.bind()
	}
	if s.intercepted || req.Action == protocol.Special || req.Unlisted || s.SendsAway() {
		if s.home == nil && req.Action != protocol.Close && s.homeless() == &noPool {
			s.reject(req, &noPool)
			return true
		}
		if req.Action == protocol.Special && !s.sendEarlier(nil) {
			s.state = awaitingKey
			return false
		}
		if outcome := s.offer(req); outcome != command.Pass {
			return outcome == command.Done
		}
	}
	switch req.Action {
	case protocol.Forward:
		return s.route(req, nil)
	case protocol.Special:
		s.reject(req, &unhandled)
	default:
		s.answerLocally(req)
	}
	return true
}

func (s *session) answerLocally(req *protocol.Request) {
	if req.Action == protocol.Close {
		s.advance(closing)
		if req.Cause != "" {
			s.logClose(closedBadInput, req.Cause)
		}
	}
	// An empty request, or the tail of a refused one, is not one more.
	if s.home != nil && (req.Command != nil || req.Rejected) {
		s.home.stats.countLocal(req.Rejected)
	}
	s.answer(req.Reply)
}

// anonymousBudget is what a client may make the proxy hold before it logs in.
const anonymousBudget = 4 << 10

func (s *session) closeAnonymous() {
	if !s.state.inCommand() { // or this would give away a refusal that is being kept back
		s.answer(s.errorReply(protocol.ClientError, "too much input before authentication"))
	}
	s.logClose(closedBadInput, "it sent too much before it authenticated")
	s.advance(closing)
}
