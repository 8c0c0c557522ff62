package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// How the requests of a slow command reach the stages. Its session has nothing else in
// flight, so each goes by the newest plan, and none can overtake another.

// holdRecheck is how soon a held one notices a hold that lapses with no new plan.
const holdRecheck = 25 * time.Millisecond

func (s *session) Run(req *protocol.Request, client stage.Client, done stage.Done) {
	s.runBy(s.worker.loop.Now()+s.newestHome().table.Timeout, req, client, done)
}

func (s *session) runBy(deadline time.Duration, req *protocol.Request, client stage.Client, done stage.Done) {
	w := s.worker
	s.bind()
	a, refused := s.admit(req, nil)
	switch now := w.loop.Now(); {
	case refused != nil:
	case a.server() == nil:
		refused = &crossServer
	case a.verdict == stage.Hold && now < deadline:
		w.atNextPlan(min(deadline, now+holdRecheck), func() { s.runBy(deadline, req, client, done) })
		return
	case a.verdict == stage.Hold:
		refused = &heldTooLong
	}
	if refused != nil {
		done(stage.Result{Reply: s.codec.AppendError(nil, refused.kind, refused.message), Failed: true})
		return
	}
	server := a.server()
	if server.pool.mirror != nil && client.Private == nil && req.Prelude > 0 {
		server.pool.mirrorWhole(req) // a transaction that no watch can abort
	}
	if req.Prelude > 0 {
		done = s.sightTransaction(req, done)
	}
	// A blocking command keeps its reply, or what it popped would be lost.
	mayBlock := client.Private != nil && req.Prelude == 0
	s.runOn(server, req, client, func(result stage.Result) {
		if result.Err == nil && !mayBlock && w.detached() {
			result = stage.Result{Err: errDetachedInFlight}
		}
		done(result)
	})
}

// runOn sends a request down its pool's chain. It is in flight until done has returned.
func (s *session) runOn(server *serverRoute, req *protocol.Request, client stage.Client, done stage.Done) {
	routes := s.routes
	routes.inFlight++
	server.pool.chain.Handle(s.worker.opFor(s.routeTo(server), client, req, req.Wire), func(result stage.Result) {
		done(result)
		routes.landed()
	})
}

func (s *session) Holds(req *protocol.Request) bool {
	s.bind()
	a, refused := s.admit(req, nil)
	return refused == nil && a.verdict == stage.Hold
}

var (
	errAnswered  = &pool.Error{Failure: pool.Unavailable, Message: "the request has already run"}
	errUnsettled = &pool.Error{Failure: pool.Timeout, Message: "the request may have taken effect, but a copy of a hot key could not be cleared"}
)

// Settle asks for no admission, since it is too late to refuse.
func (s *session) Settle(req *protocol.Request, answer stage.Result, done stage.Done) {
	if s.bind(); s.home == nil {
		done(answer)
		return
	}
	view, client, reached := s.routes.view, s.Client(), false
	// Nothing may send it again, or answer in its place.
	client.Private = func(*routing.Pool, int) (*pool.Backend, *pool.Error) { return nil, errAnswered }
	client.Waiter = func(done stage.Done) stage.Done {
		reached = true
		done(answer)
		return nil
	}
	server := s.home.locate(req.Keys[0])
	s.runOn(server, req, client, func(result stage.Result) {
		switch table := server.pool.table; {
		case reached:
		case view.Plan.Outage(table.Name, table.Servers[server.index].Name) != nil:
			result = answer // it was turned away last of all, so its copies are cleared
		default:
			result = stage.Result{Err: errUnsettled}
		}
		done(result)
	})
}

func (s *session) RunAt(owner routing.Place, wire []byte, done stage.Done) {
	route := stage.Route{Home: owner.Pool, Pool: owner.Pool, Owner: owner.Server}
	s.worker.routes.bindPool(owner.Pool).chain.Handle(s.worker.newOp(route, stage.Client{}, wire), done)
}

func (s *session) Stages(pool *routing.Pool) []stage.Stage {
	if bound := s.worker.routes.bound[pool]; bound != nil {
		return bound.stages
	}
	return nil
}

func (s *session) DelayBarrier() (release func()) {
	previous := s.worker.outgoing[len(s.worker.outgoing)-1]
	previous.inFlight++
	return previous.landed
}
