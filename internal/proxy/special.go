package proxy

import (
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/proxy/memcachecmd"
	"github.com/cacheproxy/cacheproxy/internal/proxy/rediscmd"
	"github.com/cacheproxy/cacheproxy/internal/proxy/unlisted"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// This file and run.go are the session as special commands see it. Each exported
// method is described by the interface that asks for it.

// offer lets the handlers have a request before it is routed.
func (s *session) offer(req *protocol.Request) (outcome command.Outcome) {
	switch {
	case s.access != nil:
		outcome = s.access.Handle(req)
	case s.listener.Protocol == protocol.Memcached:
		outcome = memcachecmd.Handle(s, req)
	default:
		if s.redis == nil {
			s.redis = rediscmd.NewClient(s, &s.worker.proxy.shared)
		}
		outcome = s.redis.Handle(req)
		s.noteCommandState()
	}
	if outcome == command.Wait && s.state <= awaitingRoom { // or Forward has said what for
		s.state = awaitingIdle
	}
	return outcome
}

func (s *session) noteCommandState() {
	if s.access != nil {
		s.intercepted, s.parser.Apart = s.access.Intercepts(), s.access.Confined()
	}
	if s.redis != nil {
		kept := s.redis.Footprint()
		s.worker.memory.kept += kept - s.kept
		s.kept, s.intercepted = kept, s.redis.Intercepts()
	}
}

// tellCommands has what outlasts a plan follow a change: blocked commands, watches,
// subscriptions, tracking, and tasks that wait.
func (w *worker) tellCommands(tell func(*rediscmd.Client)) {
	for s := range w.sessions {
		if s.redis != nil && s.phase != closed {
			tell(s.redis)
		}
	}
	w.tasks.WakeAll()
}

func (s *session) Answer(result stage.Result) command.Outcome {
	if counters := s.newestHome().stats; s.task == nil {
		counters.countLocal(!command.Succeeded(result))
	} else {
		counters.countUnrouted(!command.Succeeded(result))
	}
	if result.Err != nil {
		result.Reply = s.errorReply(protocol.ServerError, result.Err.Message)
	}
	s.answer(result.Reply)
	s.deliver()
	return command.Done
}

func (s *session) Forward(req *protocol.Request, via command.Via) command.Outcome {
	if !s.route(req, via) {
		return command.Wait
	}
	return command.Done
}

func (s *session) Alone(req *protocol.Request, run command.Slow) command.Outcome {
	if !s.Idle() {
		return command.Wait
	}
	s.state, req = suspended, req.Clone()
	s.Go(func(t *command.Task) {
		s.task = t
		result := run(t, req)
		if req.Quiet {
			result = stage.Result{Failed: !command.Succeeded(result)}
		}
		s.Answer(result)
		if t.AfterAnswer != nil {
			t.AfterAnswer()
		}
		if s.task = nil; s.state == suspended {
			s.state = reading
		}
		s.endWait(awaitingCommand)
		s.noteCommandState()
		s.deliver()
	})
	return command.Done
}

func (s *session) Pause() (resume func()) {
	s.state = awaitingServers
	return func() {
		s.endWait(awaitingServers)
		s.deliver()
	}
}

func (s *session) Catalogs() *unlisted.Catalogs { return &s.worker.catalogs }

func (s *session) ItemLimits() *memcachecmd.ItemLimits { return &s.worker.itemLimits }

func (s *session) Go(body func(*command.Task)) { s.worker.tasks.Go(s, body) }

func (s *session) Later(delay time.Duration, task func()) (cancel func()) {
	loop, timer := s.worker.loop, &netloop.Timer{Fire: task}
	loop.Schedule(timer, loop.Now()+delay)
	return func() { loop.Cancel(timer) }
}

// Routes has the newest routes, which a session with requests in flight has not bound yet.
func (s *session) Routes() command.Routes {
	w := s.worker
	return command.Routes{View: w.routes.view, Home: s.newestHome().table, Env: w.routes, Detached: w.detached()}
}

func (s *session) newestHome() *poolRoutes {
	if newest := s.worker.routes; newest != s.routes {
		if home := s.homeIn(newest); home != nil {
			return home
		}
	}
	return s.lastHome
}

func (s *session) Listener() *config.Listener { return s.listener }
func (s *session) Peer() net.Addr             { return s.peer }
func (s *session) Codec() protocol.Codec      { return s.codec }
func (s *session) Client() stage.Client       { return stage.Client{Account: s, RESP3: s.resp3} }
func (s *session) Idle() bool                 { return s.flow.inFlight == 0 }
func (s *session) Leaving() bool              { return s.phase != open || s.worker.draining }
func (s *session) SendsAway() bool            { return s.worker.sendsAway && s.listener.ClusterMode }
func (s *session) SetRESP3(on bool)           { s.resp3 = on }

func (s *session) SetAnonymous(on bool) {
	s.flow.budget = s.worker.limits.ClientBuffer
	if s.anonymous = on; on {
		s.flow.budget = anonymousBudget
	}
}

func (s *session) Push(message []byte) {
	switch {
	case s.phase >= closing:
		return
	case s.replyBytes() >= s.flow.budget:
		s.Overflow()
		return
	case s.tail != nil && s.tail.finished:
		s.tail.keep(message) // so that only their bytes bound the messages behind a slow reply
	default:
		s.answer(message)
	}
	s.deliver()
}

func (s *session) Overflow() {
	s.drop(closedStalled, "its unread messages are over limits.client_buffer")
}

func (s *session) Disconnect(cause string) {
	if s.phase < closing {
		s.logClose(closedForServer, cause)
		s.advance(closing)
		s.hurry()
	}
}
