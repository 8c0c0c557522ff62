package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/commands"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// This file serves what outlasts a plan: blocked commands, subscriptions and tracking.

func (w *worker) eachClient(tell func(*commands.Client)) {
	for s := range w.sessions {
		if s.commands != nil && !s.dropped {
			tell(s.commands)
		}
	}
}

// serveBefore moves the end of the proxy's right to serve.
func (w *worker) serveBefore(until time.Duration) {
	if w.refusing() && w.detachment.IsSet() { // after a pause, this may come before the timer
		w.detachClients()
	}
	w.serveUntil = until
	w.loop.Schedule(&w.detachment, until)
}

func (w *worker) detachClients() { w.eachClient((*commands.Client).Detach) }

// DelayBarrier implements commands.Session.
func (s *session) DelayBarrier() (release func()) {
	previous := s.worker.outgoing[len(s.worker.outgoing)-1]
	previous.inFlight++
	return previous.landed
}

// Holds implements commands.Session.
func (s *session) Holds(req *protocol.Request) bool {
	s.bind()
	return !s.homeless && s.routes.staged && s.screen(req) == stage.Hold
}

// Settle implements commands.Session.
func (s *session) Settle(req *protocol.Request, answer stage.Result, done stage.Done) {
	if s.bind(); s.homeless {
		done(answer)
		return
	}
	routes, client, reached := s.routes, s.Client(), false
	client.Private = refusePrivate // nothing may send it again, or answer in its place
	client.Waiter = func(done stage.Done) stage.Done {
		reached = true
		done(answer)
		return nil
	}
	server := routes.locate(s.home, req.Keys[0])
	routes.inFlight++
	server.pool.chain.Handle(s.worker.opFor(s.routeTo(server), client, req, req.Wire), func(result stage.Result) {
		switch table := server.pool.table; {
		case reached:
		case routes.view.Plan.Outage(table.Name, table.Servers[server.index].Name) != nil:
			result = answer // it was turned away last of all, so its copies are cleared
		default:
			result = stage.Result{Err: errUnsettled}
		}
		done(result)
		routes.landed()
	})
}

var (
	errAnswered  = &pool.Error{Failure: pool.Unavailable, Message: "the request has already run"}
	errUnsettled = &pool.Error{Failure: pool.Timeout, Message: "the request may have taken effect, but a copy of a hot key could not be cleared"}
)

func refusePrivate(*routing.Pool, int) (*pool.Backend, *pool.Error) { return nil, errAnswered }
