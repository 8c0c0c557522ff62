package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// What happens to a request on a pool that has stages: they screen it, and it is
// then held, runs down their chain, or takes the plain path after all.

// screen completes an admission with the stages' verdicts. A request with a via
// counts as claimed.
func (s *session) screen(req *protocol.Request, a *admission, via command.Via) {
	least := a.keys[0].server.pool.screenScript(req)
	if a.script = least == stage.Claim; via != nil {
		least = max(least, stage.Claim)
	}
	a.verdict, a.via = least, via
	access := &s.worker.access
	for i, key := range req.Keys {
		at, verdict := &a.keys[i], least
		*access = stage.Access{Route: s.routeTo(at.server), Command: req.Command, Key: key}
		if least == stage.Pass && at.steer(req, access) {
			continue
		}
		for _, st := range at.server.pool.stages {
			verdict = max(verdict, st.Screen(access))
		}
		at.claimed, a.verdict = verdict != stage.Pass, max(a.verdict, verdict)
	}
}

func (p *poolRoutes) screenScript(req *protocol.Request) (verdict stage.Verdict) {
	if !req.Command.Is(protocol.Script) {
		return stage.Pass
	}
	for _, st := range p.stages {
		if screener, ok := st.(stage.ScriptScreener); ok {
			verdict = max(verdict, screener.ScreenScript(req.Command, req.Keys))
		}
	}
	return verdict
}

func (s *session) routeTo(server *serverRoute) stage.Route {
	return stage.Route{Home: s.home.table, Pool: server.pool.table, Owner: server.index}
}

// hold parks the session until the plan changes. Once the timeout has passed it
// fails this request, and any other held one already waiting behind it.
func (s *session) hold(req *protocol.Request) (consumed bool) {
	f, now := &s.flow, s.worker.loop.Now()
	if f.heldSince == 0 {
		f.heldSince = now
	}
	deadline := f.heldSince + s.home.table.Timeout
	if now >= deadline {
		s.reject(req, &heldTooLong)
		return true
	}
	s.awaitPlan(deadline)
	return false
}

func (s *session) awaitPlan(deadline time.Duration) {
	s.state = awaitingPlan
	s.worker.atNextPlan(deadline, func() {
		s.endWait(awaitingPlan)
		s.resumeIfAble()
	})
}

// atNextPlan calls retry once: under the next plan or at the deadline, whichever
// comes first, or perhaps sooner.
func (w *worker) atNextPlan(deadline time.Duration, retry func()) {
	w.held = append(w.held, retry)
	w.loop.ScheduleBy(&w.holdTimer, deadline)
}

func (w *worker) retryHeld() {
	held := w.held
	w.held = nil
	for _, retry := range held {
		retry()
	}
}

// claim sends the part by way of the stages.
func (p *part) claim(a *admission) {
	p.claimed, p.steered, p.via = true, false, a.via
	if a.script {
		p.request.guard(anyClaimedKey)
	}
}

// runStages sends a part down its pool's chain.
func (p *part) runStages(req *protocol.Request, wire []byte) {
	if p.steered {
		p.sendSteered(wire)
		return
	}
	s, via := p.request.session, p.via
	if p.via = nil; p.onResult == nil {
		p.onResult = p.receiveResult
	}
	via.Handle(s.worker.opFor(s.routeTo(p.server), s.Client(), req, wire), p.server.pool.chain, p.onResult)
}

// receiveResult scans a stage's reply as if the owner had sent it.
func (p *part) receiveResult(result stage.Result) {
	if result.Err == nil {
		n, done, err := p.request.session.codec.Scan(&p.call.Exchange, result.Reply)
		if err != nil || !done || n != len(result.Reply) {
			result.Err = &pool.Error{Failure: pool.Disconnected, Message: "a backend holds a damaged copy of the reply"}
		}
	}
	p.Receive(pool.NewReply(result.Reply, result.Err))
}
