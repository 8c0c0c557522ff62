package proxy

import (
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/commands"
)

const (
	// Requests that came in one read are answered in one send, unless a slow
	// backend would hold the rest up for maxReplyDelay, or there is much to send.
	maxReplyDelay = 10 * time.Millisecond
	eagerSendSize = 32 << 10
)

// session is one client connection.
type session struct {
	worker   *worker
	conn     *netloop.Conn
	listener *config.Listener
	peer     net.Addr
	codec    protocol.Codec
	parser   protocol.ParseState

	routes   *routes     // those that its requests in flight were admitted under
	home     *poolRoutes // the listener's pool in those routes, unless homeless
	homeless bool
	number   uint16 // spreads sessions over replicas
	resp3    bool

	commands    *commands.Client // nil until a special command comes
	intercepted bool             // commands sees plain requests too
	via         commands.Via     // for the request being forwarded
	kept        int              // bytes that commands holds

	head, tail *request // not yet delivered, in the order asked
	queued     int
	guards     int // keys of its requests in flight that later ones must wait for
	flow       flow

	timer     netloop.Timer
	sendBy    time.Duration // when delayed replies must go; zero if there are none
	receiving bool          // inside Receive, which decides about the socket when it is done
	ending    bool          // takes no more requests
	dropped   bool          // takes no more replies either
}

func (w *worker) openSession(socket *netloop.Socket, listener *config.Listener, peer net.Addr) {
	s := &session{worker: w, listener: listener, peer: peer, codec: w.codecs[listener.Protocol], flow: flow{window: firstWindow, budget: w.limits.ClientBuffer}}
	w.opened++
	s.number = w.opened
	s.timer.Fire = s.onTimer
	var err error
	if s.conn, err = w.loop.Attach(socket, s); err != nil {
		w.log.Warn("cannot accept a client", zap.Error(err))
		w.proxy.clientLeft()
		return
	}
	w.sessions[s] = struct{}{}
	if len(listener.Users) > 0 {
		s.commands, s.intercepted = commands.NewClient(s, w.proxy.shared), true
	}
}

// Receive dispatches the client's complete requests. One that must wait is left
// in the input, so a stalled client is held back by TCP and costs no queue.
func (s *session) Receive(in []byte) (consumed int) {
	req := &s.worker.parsed
	s.receiving = true
	for consumed < len(in) && !s.ending {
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
	if !s.flow.stalled {
		s.flow.stalledAt, s.flow.heldSince = 0, 0
	}
	if s.tail != nil && (!s.flow.stalled || s.flow.deferred) {
		s.tail.endsBatch = true
	}
	if s.flow.stranger && len(in)-consumed > strangerBudget && !s.ending {
		if !s.flow.suspended { // or this would give away a refusal that is being kept back
			s.answer(s.errorReply(protocol.ClientError, "too much input before authentication"))
		}
		s.logClose(closedBadInput, "it sent too much before it authenticated")
		s.ending = true
	}
	if s.flow.inputEnded && !s.flow.stalled {
		s.ending = true
	}
	if s.ending {
		consumed = len(in)
	}
	s.flow.midRequest = consumed < len(in) || s.parser.Discard > 0
	s.deliver()
	return consumed
}

// deliver passes finished replies to the socket, in order, and decides whether
// to send them yet, to read on, or to close.
func (s *session) deliver() {
	batchEnded := false
	for r := s.head; r != nil && r.finished; r = s.head {
		s.head = r.next
		r.prefetchFollowers()
		s.queued--
		batchEnded = batchEnded || r.endsBatch
		s.flow.buffered -= r.reply.Len()
		if !s.dropped {
			s.conn.Out.Move(&r.reply, r.reply.Len())
		}
		s.worker.recycle(r)
	}
	if s.head == nil {
		s.tail = nil
	}
	if s.dropped || s.receiving {
		return
	}
	switch unsent := s.conn.Out.Len(); {
	case unsent == 0:
	case s.head == nil || batchEnded || unsent >= eagerSendSize:
		s.send()
	case s.sendBy == 0:
		s.sendBy = s.worker.loop.Now() + maxReplyDelay
		s.worker.loop.ScheduleBy(&s.timer, s.sendBy)
	}
	s.resumeIfAble()
	if s.head == nil && !s.flow.suspended && (s.ending || s.worker.draining && !s.flow.midRequest) {
		s.ending = true
		s.conn.Finish()
		s.watchForStall()
	}
}

func (s *session) send() {
	s.sendBy = 0
	s.conn.Flush()
}

func (s *session) onTimer() {
	loop := s.worker.loop
	if s.sendBy > loop.Now() {
		loop.ScheduleBy(&s.timer, s.sendBy)
	} else if s.sendBy != 0 {
		s.send()
	}
	s.watchForStall()
}

// Sent implements netloop.Handler.
func (s *session) Sent(int) {
	s.flow.unreadSince = 0
	if s.flow.stalled || s.ending {
		s.resumeIfAble()
		s.watchForStall()
	}
}

// InputEnded answers what was asked before a half-close.
func (s *session) InputEnded() {
	s.flow.inputEnded = true
	s.ending = s.ending || !s.flow.stalled
	s.hurry()
	s.deliver()
}

func (s *session) hurry() {
	if s.commands != nil {
		s.commands.Hurry()
	}
}

// Closed implements netloop.Handler. Requests in flight run to their end.
func (s *session) Closed(error) {
	s.discardReplies()
	if s.commands != nil {
		s.commands.Reset()
		s.noteCommandState()
	}
	s.worker.loop.Cancel(&s.timer)
	delete(s.worker.sessions, s)
	s.worker.proxy.clientLeft()
}

// drop closes the connection at once.
func (s *session) drop(reason closeReason, cause string) {
	s.logClose(reason, cause)
	s.discardReplies()
	s.conn.Reset()
}

func (s *session) discardReplies() {
	s.ending, s.dropped = true, true
	for r := s.head; r != nil; r = r.next {
		s.flow.buffered -= r.reply.Len()
		r.reply.Reset()
	}
}

func (s *session) logClose(reason closeReason, cause string) {
	s.worker.closes[reason]++
	s.worker.log.Warn("closing a client", zap.Stringer("client", s.peer), zap.String("listener", s.listener.Address), zap.String("cause", cause))
}
