package proxy

import (
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/proxy/memcachecmd"
	"github.com/cacheproxy/cacheproxy/internal/proxy/rediscmd"
)

// A state says what a session's next request waits for. In each of the awaiting
// states, that request lies unconsumed in the input.
//
//	reading         ─▶ awaitingRoom     mayAdmit says no
//	                ─▶ awaitingIdle     a command must have the session to itself
//	                ─▶ awaitingKey      it could overtake an earlier request on its key
//	                ─▶ awaitingPlan     a stage holds it, or the lease has just run out
//	                ─▶ awaitingServers  they are being asked about its command
//	                ─▶ suspended        a slow command starts
//	suspended       ─▶ reading          that command ends
//	                ─▶ awaitingCommand  more input comes first
//	awaitingIdle, awaitingKey, awaitingPlan, awaitingServers, awaitingCommand
//	                ─▶ awaitingRoom     the wait is over
//	awaitingRoom    ─▶ reading          mayAdmit says yes
type state uint8

const (
	reading state = iota
	awaitingRoom
	awaitingIdle
	awaitingKey
	awaitingPlan
	awaitingServers
	awaitingCommand
	suspended
)

// stalled reports whether a request waits in the input.
func (st state) stalled() bool { return st != reading && st != suspended }

func (st state) inCommand() bool { return st >= awaitingCommand }

// A phase says how near a session is to its end, in whatever state. It only rises.
type phase uint8

const (
	open       phase = iota
	halfClosed       // the client has sent its last request, which has yet to start
	closing          // takes no more requests, and answers those that it has
	closed           // takes no more replies either; requests in flight run to their end
)

// session is one client connection.
type session struct {
	worker   *worker
	conn     *netloop.Conn
	listener *config.Listener
	peer     net.Addr
	codec    protocol.Codec
	parser   protocol.ParseState

	state      state
	phase      phase
	receiving  bool // inside Receive, which decides about the socket when it is done
	midRequest bool // part of a request has arrived
	resp3      bool
	anonymous  bool   // has yet to authenticate
	number     uint16 // spreads sessions over replicas
	database   uint16

	routes   *routes     // those that its requests in flight were admitted under
	home     *poolRoutes // its database of the listener's pool in those routes, or nil
	lastHome *poolRoutes // the latest that it had

	redis       *rediscmd.Client    // nil until a special command comes
	access      *memcachecmd.Access // nil but on a memcached listener with users
	task        *command.Task       // the slow command, if there is one
	intercepted bool                // redis or access sees plain requests too
	kept        int                 // bytes that redis holds

	head, tail *request // not yet delivered, in the order asked
	queued     int
	guards     int // keys of its requests in flight that later ones must wait for
	entered    int // of those, in the worker's guards
	batched    batched
	flow       flow

	timer  netloop.Timer
	sendBy time.Duration // when delayed replies must go; zero if there are none
}

func (w *worker) openSession(stream netloop.Stream, listener *config.Listener, peer net.Addr) {
	s := &session{worker: w, listener: listener, peer: peer, codec: w.codecs[listener.Protocol], flow: flow{window: firstWindow, budget: w.limits.ClientBuffer}}
	w.opened++
	s.number = w.opened
	s.timer.Fire = s.onTimer
	var err error
	if s.conn, err = w.loop.Attach(stream, s); err != nil {
		w.log.Warn("cannot accept a client", zap.Error(err))
		w.proxy.clientLeft()
		return
	}
	w.sessions[s] = struct{}{}
	switch {
	case len(listener.Users) == 0:
	case listener.Protocol == protocol.Memcached:
		s.access = memcachecmd.NewAccess(s, &w.proxy.shared.Logins)
		s.noteCommandState()
	default:
		s.intercepted, s.redis = true, rediscmd.NewClient(s, &w.proxy.shared)
	}
}

// bind moves the session, with nothing in flight, to the newest plan.
func (s *session) bind() {
	s.routes = s.worker.routes
	if s.home = s.homeIn(s.routes); s.home != nil {
		s.lastHome = s.home
	}
}

// endWait lets the next request go on, if that is what it waits for.
func (s *session) endWait(over state) {
	if s.state == over {
		s.state = awaitingRoom
	}
}

func (s *session) advance(to phase) { s.phase = max(s.phase, to) }

// InputEnded implements netloop.Handler. What was asked before a half-close is answered.
func (s *session) InputEnded() {
	if s.advance(halfClosed); !s.state.stalled() {
		s.advance(closing)
	}
	s.hurry()
}

// hurry ends a command that waits, and closes the connection if nothing is left to do.
func (s *session) hurry() {
	if s.redis != nil {
		s.redis.Hurry()
	}
	s.deliver()
}

// Closed implements netloop.Handler.
func (s *session) Closed(error) {
	s.discardReplies()
	if s.task != nil {
		s.task.Cancel()
	}
	if s.redis != nil {
		s.redis.Reset()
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
	s.advance(closed)
	for r := s.head; r != nil; r = r.next {
		s.flow.buffered -= r.reply.Len()
		r.reply.Reset()
	}
}

func (s *session) logClose(reason closeReason, cause string) {
	s.worker.closes[reason]++
	s.worker.log.Warn("closing a client", zap.Stringer("client", s.peer), zap.String("listener", s.listener.Address), zap.String("cause", cause))
}
