package proxy

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// This file is the proxy as stages see it: routes is their stage.Env, and
// serverRoute their stage.Server.

func (r *routes) Now() time.Duration { return r.worker.loop.Now() }
func (r *routes) Iteration() uint64  { return r.worker.loop.Flushes() }

func (r *routes) After(delay time.Duration, task func()) {
	r.inFlight++
	r.worker.loop.Schedule(&netloop.Timer{Fire: func() {
		task()
		r.landed()
	}}, r.Now()+delay)
}

func (r *routes) AfterOlderPlans(task func()) { r.afterOlder = append(r.afterOlder, task) }

func (r *routes) Server(table *routing.Pool, index int) stage.Server {
	return &r.bindPool(table).servers[index]
}

func (r *routes) Derive(from *stage.Op, wire []byte) *stage.Op {
	return describedBy(from.Command, r.worker.newOp(from.Route, from.Client, wire))
}

// opFor makes an op of wire, which is all of req or, if that is nil, a part.
func (w *worker) opFor(route stage.Route, client stage.Client, req *protocol.Request, wire []byte) *stage.Op {
	if req == nil {
		return w.newOp(route, client, wire)
	}
	if req.Prelude == 0 {
		return describedBy(req.Command, w.newOp(route, client, wire))
	}
	op := &stage.Op{Route: route, Client: client, Command: req.Command, Wire: bytes.Clone(wire), Prelude: req.Prelude}
	for _, key := range req.Keys {
		op.Keys = append(op.Keys, bytes.Clone(key))
	}
	return op
}

// newOp parses a copy of wire, so that the op borrows nothing.
func (w *worker) newOp(route stage.Route, client stage.Client, wire []byte) *stage.Op {
	var state protocol.ParseState
	req := &w.reparsed
	room := &roomyOp{}
	wire = slices.Clip(append(room.wire[:0], wire...))
	w.opCodecs[route.Pool.Protocol].Parse(&state, wire, req)
	words := append(append(room.words[:0], req.Args...), req.Keys...)
	room.op = stage.Op{
		Route: route, Client: client, Command: req.Command, Wire: wire,
		Args: slices.Clip(words[:len(req.Args)]), Keys: slices.Clip(words[len(req.Args):]),
	}
	return &room.op
}

// roomyOp makes one allocation do for the read of a hot key.
type roomyOp struct {
	op    stage.Op
	words [3][]byte
	wire  [72]byte
}

// describedBy completes an op whose command the table lacks.
func describedBy(command *protocol.Command, op *stage.Op) *stage.Op {
	if op.Command == nil && command != nil && command.FindKeys != nil {
		op.Command, op.Keys = command, command.FindKeys(op.Args)
	}
	return op
}

// Handle is the end of every chain.
func (p *poolRoutes) Handle(op *stage.Op, done stage.Done) {
	if server := &p.servers[op.Owner]; op.Client.Waiter == nil {
		server.Forward(op, done)
	} else if done = op.Client.Waiter(done); done != nil {
		server.forwardUnder(p.routes.worker.unplanned, op, done)
	}
}

func (s *serverRoute) Load() uint64 {
	if s.resp3 != nil {
		return s.backend.Load() + s.resp3.Load()
	}
	return s.backend.Load()
}

func (s *serverRoute) Available() bool    { return s.backend.Available() }
func (s *serverRoute) Connection() uint64 { return s.backend.Connection() }

func (s *serverRoute) Forward(op *stage.Op, done stage.Done) { s.forwardUnder(s.pool.routes, op, done) }

func (s *serverRoute) forwardUnder(r *routes, op *stage.Op, done stage.Done) {
	var backend *pool.Backend
	var err *pool.Error
	if op.Client.Private == nil {
		backend = s.connection(op.Client.RESP3)
	} else if backend, err = op.Client.Private(s.pool.table, s.index); err != nil {
		s.pool.routes.After(0, func() { done(stage.Result{Err: err}) })
		return
	}
	call := s.newStep(r, op.Client, done)
	expect(call, op.Command, op.Keys)
	call.Prelude = op.Prelude
	backend.Send(call, op.Wire)
}

func (s *serverRoute) Send(client stage.Client, wire []byte, shape protocol.Shape, done stage.Done) {
	client.Private = nil
	call := s.newStep(s.pool.routes, client, done)
	call.Lookup, call.Prelude = false, 0
	call.Exchange.Expect(shape)
	s.backend.Send(call, wire)
}

// step is one backend request that a stage made.
type step struct {
	call    pool.Call
	routes  *routes
	done    stage.Done
	private func(*routing.Pool, int) (*pool.Backend, *pool.Error) // for following a redirect
	lapses  uint64                                                // of the lease, when it was sent
	shared  *stage.SharedCall                                     // if it is a combiner's
	waiting
}

func (s *serverRoute) newStep(r *routes, client stage.Client, done stage.Done) *pool.Call {
	st := r.worker.spare.steps.take()
	st.routes, st.done, st.private = r, done, client.Private
	if st.lapses = r.worker.lease.lapses; client.Impatient {
		s.limitWait(st)
	}
	st.call.To, st.call.Account = st, client.Account
	r.inFlight++
	return &st.call
}

// Receive implements pool.Receiver.
func (st *step) Receive(reply pool.Reply) {
	r := st.routes
	if st.server != nil {
		st.stopWaiting()
	}
	// The fleet may have moved on, and a fill must not go on to copy what this plan's servers hold.
	if reply.Err == nil && (r.worker.detached() || st.lapses != r.worker.lease.lapses) {
		reply = pool.NewReply(nil, errDetachedInFlight)
	}
	st.done(stage.Result{Reply: reply.Bytes(), Failed: reply.Err == nil && st.call.Exchange.Failed, Err: reply.Err})
	st.routes, st.done, st.private, st.shared, st.call.Account = nil, nil, nil, nil, nil
	r.worker.spare.steps.give(st)
	r.landed()
}
