package proxy

import (
	"hash/maphash"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// guardKey is a key on which a session has a request in flight that a later one
// could overtake: a claimed one, or one that a Cluster may have sent again. Two
// keys with one hash only wait for each other needlessly.
type guardKey struct {
	session *session
	hash    uint64
}

type guard struct {
	holders int
	written bool
}

var guardSeed = maphash.MakeSeed()

// anyClaimedKey is what a script guards in place of the keys that it does not name.
var anyClaimedKey = []byte(protocol.ReservedPrefix)

func (s *session) guardKey(key []byte) guardKey { return guardKey{s, maphash.Bytes(guardSeed, key)} }

// forwardStaged is forward for a request that stages, a guard or package commands
// may have a say in. It reports false if the request must wait, and be offered again.
func (s *session) forwardStaged(req *protocol.Request) bool {
	verdict := s.screen(req)
	if verdict == stage.Hold {
		return s.hold(req)
	}
	s.flow.heldSince = 0
	if s.guards > 0 && s.overtakes(req, verdict) {
		s.flow.deferred = true
		return false
	}
	if verdict == stage.Pass {
		s.forward(req, nil)
	} else {
		s.forward(req, s.worker.claimed)
	}
	return true
}

// screen asks the stages about each key, and notes in the worker which ones
// they claim.
func (s *session) screen(req *protocol.Request) stage.Verdict {
	w := s.worker
	least := s.screenScript(req)
	if s.via != nil {
		least = max(least, stage.Claim)
	}
	strongest := least
	w.claimed = w.claimed[:0]
	for _, key := range req.Keys {
		server := s.routes.locate(s.home, key)
		w.access = stage.Access{Route: s.routeTo(server), Command: req.Command, Key: key}
		verdict := least
		for _, st := range server.pool.stages {
			verdict = max(verdict, st.Screen(&w.access))
		}
		w.claimed = append(w.claimed, verdict != stage.Pass)
		strongest = max(strongest, verdict)
	}
	return strongest
}

// reachesUnnamed reports whether req is a script that may write a claimed key.
func (s *session) reachesUnnamed(req *protocol.Request) bool {
	return s.screenScript(req) == stage.Claim
}

func (s *session) screenScript(req *protocol.Request) (verdict stage.Verdict) {
	if !req.Command.Is(protocol.Script) {
		return stage.Pass
	}
	at := s.home
	if len(req.Keys) > 0 {
		at = s.routes.locate(s.home, req.Keys[0]).pool
	}
	for _, st := range at.stages {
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
	w, f := s.worker, &s.flow
	if f.heldSince == 0 {
		f.heldSince = w.loop.Now()
	}
	deadline := f.heldSince + s.home.table.Timeout
	if w.loop.Now() >= deadline {
		s.reject(req, &heldTooLong)
		return true
	}
	f.deferred = true
	w.held[s] = struct{}{}
	w.loop.ScheduleBy(&w.holdTimer, deadline)
	return false
}

// releaseHeld offers every held request again.
func (w *worker) releaseHeld() {
	for s := range w.held {
		s.flow.deferred = false
		s.resumeIfAble()
	}
	clear(w.held)
}

// overtakes reports whether req could pass a guarded request on the same key.
func (s *session) overtakes(req *protocol.Request, verdict stage.Verdict) bool {
	if verdict == stage.Claim && (s.worker.guards[s.guardKey(anyClaimedKey)].written || s.reachesUnnamed(req)) {
		return true
	}
	for _, key := range req.Keys {
		if g := s.worker.guards[s.guardKey(key)]; g.written || g.holders > 0 && req.Command.Is(protocol.Write) {
			return true
		}
	}
	return false
}

func (r *request) guard(key []byte) {
	s := r.session
	id := s.guardKey(key)
	s.worker.guards[id] = guard{holders: s.worker.guards[id].holders + 1, written: r.command.Is(protocol.Write)}
	r.guarding, r.guarded = true, append(r.guarded, id.hash)
	s.guards++
}

func (r *request) releaseGuards() {
	s := r.session
	for _, hash := range r.guarded {
		id := guardKey{s, hash}
		g := s.worker.guards[id]
		if g.holders--; g.holders == 0 {
			delete(s.worker.guards, id)
			s.flow.deferred = false
		} else {
			s.worker.guards[id] = g
		}
	}
	s.guards -= len(r.guarded)
	r.guarding, r.guarded = false, emptied(r.guarded)
}

// runStages sends a part down its pool's chain.
func (p *part) runStages(req *protocol.Request, wire []byte) {
	s := p.request.session
	if p.onResult == nil {
		p.onResult = p.receiveResult
	}
	if req != nil && s.reachesUnnamed(req) {
		p.request.guard(anyClaimedKey)
	}
	op := s.worker.opFor(s.routeTo(p.server), s.Client(), req, wire)
	via := s.via
	if p.request.sending {
		via = p.request.via
	}
	if via != nil {
		via(op, p.server.pool.chain, p.onResult)
	} else {
		p.server.pool.chain.Handle(op, p.onResult)
	}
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
