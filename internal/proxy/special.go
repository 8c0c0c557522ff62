package proxy

import (
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/commands"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// This file is the session as package commands sees it.

const (
	// strangerBudget is what a client may make the proxy hold before it logs in.
	strangerBudget = 4 << 10
	// heldRunRetry is how often a suspended session's held request looks again.
	heldRunRetry = 5 * time.Millisecond
)

// offer lets package commands have a request before it is routed.
func (s *session) offer(req *protocol.Request) commands.Outcome {
	if s.commands == nil {
		s.commands = commands.NewClient(s, s.worker.proxy.shared)
	}
	outcome := s.commands.Handle(req)
	s.noteCommandState()
	if outcome == commands.Wait && !s.flow.deferred {
		s.flow.deferred, s.flow.awaitsIdle = true, true
	}
	return outcome
}

func (s *session) noteCommandState() {
	s.intercepted = s.commands.Intercepts()
	kept := s.commands.Footprint()
	s.worker.memory.kept += kept - s.kept
	s.kept = kept
}

func (s *session) watching() bool { return s.commands != nil && s.commands.Watching() }

func (s *session) Listener() *config.Listener { return s.listener }
func (s *session) Peer() net.Addr             { return s.peer }
func (s *session) Codec() protocol.Codec      { return s.codec }
func (s *session) View() *plan.View           { return s.newest().view }
func (s *session) Env() stage.Env             { return s.newest() }
func (s *session) Client() stage.Client       { return stage.Client{Account: s, RESP3: s.resp3} }
func (s *session) Idle() bool                 { return s.flow.inFlight == 0 }
func (s *session) SetRESP3(on bool)           { s.resp3 = on }

// newest returns the newest routes, which a session with requests in flight has
// not bound yet.
func (s *session) newest() *routes { return s.worker.routes }

func (s *session) newestHome() *poolRoutes {
	if home := s.newest().poolFor(s.listener); home != nil {
		return home
	}
	return s.home // dropped from the table; its requests are refused from now on
}

func (s *session) Home() *routing.Pool { return s.newestHome().table }

func (s *session) Locate(key []byte) stage.Route {
	home := s.Home()
	pool := home.Route(key)
	return stage.Route{Home: home, Pool: pool, Owner: pool.Place(key)}
}

func (s *session) SetStranger(on bool) {
	s.flow.budget = s.worker.limits.ClientBuffer
	if s.flow.stranger = on; on {
		s.flow.budget = strangerBudget
	}
}

func (s *session) Answer(reply []byte) { s.reply(reply, false) }
func (s *session) Refuse(reply []byte) { s.reply(reply, true) }

func (s *session) reply(reply []byte, rejected bool) {
	s.newestHome().stats.countLocal(rejected)
	s.answer(reply)
	s.deliver()
}

func (s *session) Push(message []byte) {
	if s.ending {
		return
	}
	if s.replyBytes() >= s.flow.budget {
		s.Overflow()
		return
	}
	if s.tail != nil && s.tail.finished {
		s.tail.keep(message) // so that only their bytes bound the messages behind a slow reply
	} else {
		s.answer(message)
	}
	s.deliver()
}

func (s *session) Overflow() {
	s.drop(closedStalled, "its unread messages are over limits.client_buffer")
}

func (s *session) Disconnect(cause string) {
	if !s.ending {
		s.logClose(closedForServer, cause)
		s.ending = true
		s.hurry()
		s.deliver()
	}
}

func (s *session) Forward(req *protocol.Request, via commands.Via) bool {
	s.via = via
	consumed := s.route(req)
	s.via = nil
	return consumed
}

func (s *session) Later(delay time.Duration, task func()) (cancel func()) {
	loop, timer := s.worker.loop, &netloop.Timer{Fire: task}
	loop.Schedule(timer, loop.Now()+delay)
	return func() { loop.Cancel(timer) }
}

func (s *session) Post(task func()) { s.worker.loop.Post(task) }

func (s *session) Suspend() { s.flow.suspended = true }

func (s *session) Leaving() bool { return s.flow.inputEnded || s.ending || s.worker.draining }

func (s *session) Detached() bool { return s.worker.refusing() }

func (s *session) Resume() {
	s.flow.suspended = false
	s.noteCommandState()
	s.deliver()
}

func (s *session) Run(req *protocol.Request, client stage.Client, done stage.Done) {
	s.runBy(s.worker.loop.Now()+s.Home().Timeout, req, client, done)
}

func (s *session) RunAt(route stage.Route, wire []byte, done stage.Done) {
	s.newest().bindPool(route.Pool).chain.Handle(s.worker.newOp(route, stage.Client{}, wire), done)
}

func (s *session) runBy(deadline time.Duration, req *protocol.Request, client stage.Client, done stage.Done) {
	w := s.worker
	s.bind()
	refusal := s.objection(req)
	var server *serverRoute
	if refusal == nil {
		if server = s.sharedServer(req); server == nil {
			refusal = &crossServer
		}
	}
	if refusal == nil && s.screen(req) == stage.Hold {
		if w.loop.Now() < deadline {
			w.loop.Schedule(&netloop.Timer{Fire: func() { s.runBy(deadline, req, client, done) }}, w.loop.Now()+heldRunRetry)
			return
		}
		refusal = &heldTooLong
	}
	if refusal != nil {
		done(stage.Result{Reply: s.codec.AppendError(nil, refusal.kind, refusal.message), Failed: true})
		return
	}
	if client.Private == nil && req.Prelude > 0 { // a transaction that no watch can abort
		s.mirror(req)
	}
	routes := s.routes
	routes.inFlight++
	// A blocking command keeps its reply, or what it popped would be lost.
	mayBlock := client.Private != nil && req.Prelude == 0
	server.pool.chain.Handle(w.opFor(s.routeTo(server), client, req, req.Wire), func(result stage.Result) {
		if result.Err == nil && !mayBlock && w.refusing() {
			result = stage.Result{Err: errDetachedInFlight}
		}
		done(result)
		routes.landed()
	})
}
