package simulation

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A proxy is one process with one event loop.
type proxy struct {
	world       *world
	id          string
	features    []stage.Feature
	nextPlan    int    // the oldest that it may still be given
	envs        []*env // one for each plan applied, oldest first
	links       []*link
	timers      []*timer
	iteration   uint64
	sweep       *sweep
	refill      *refill
	failedUntil time.Duration
	watch
}

// An env is a proxy under one plan.
type env struct {
	*proxy
	view     *plan.View
	stages   []stage.Stage
	chain    stage.Handler
	inFlight int
}

type timer struct {
	env   *env
	due   time.Duration
	task  func()
	cause *request
}

func (p *proxy) current() *env { return p.envs[len(p.envs)-1] }

func (p *proxy) apply(view *plan.View) {
	e := &env{proxy: p, view: view}
	e.chain = e
	for _, feature := range slices.Backward(p.features) {
		if st := feature.Bind(e, view, view.Table.Pool(poolName), e.chain); st != nil {
			e.stages, e.chain = append(e.stages, st), st
		}
	}
	p.envs = append(p.envs, e)
	p.tracker.Follow(view)
	p.followSweep(view)
	p.followRefill(view)
	for _, r := range slices.Clone(p.world.requests) {
		if r.proxy == p && r.held {
			r.dispatch()
		}
	}
}

// drained is the newest plan with nothing in flight under an older one.
func (p *proxy) drained() (generation plan.Generation) {
	for _, e := range p.envs {
		if generation = e.view.Plan.Generation; e.inFlight > 0 {
			break
		}
	}
	return generation
}

func (p *proxy) idle() bool {
	return !slices.ContainsFunc(p.envs, func(e *env) bool { return e.inFlight != 0 })
}

// Handle is the end of the chain.
func (e *env) Handle(op *stage.Op, done stage.Done) { e.Server(op.Pool, op.Owner).Forward(op, done) }

func (e *env) Now() time.Duration { return e.world.now }
func (e *env) Iteration() uint64  { return e.iteration }

func (e *env) After(delay time.Duration, task func()) {
	e.inFlight++
	e.timers = append(e.timers, &timer{e, e.Now() + delay, task, e.world.cause})
}

// Only namespaces use these two, and the simulated pools have none.
func (e *env) Screen(*stage.Access) stage.Verdict                       { return stage.Pass }
func (e *env) Sample(_ *stage.Op, _ []byte, done stage.Done) stage.Done { return done }

func (e *env) AfterOlderPlans(task func()) {
	first := slices.IndexFunc(e.envs, func(other *env) bool { return other == e || other.inFlight > 0 })
	if first >= 0 && e.envs[first] != e {
		e.After(time.Millisecond, func() { e.AfterOlderPlans(task) })
		return
	}
	task()
}

func (e *env) Server(pool *routing.Pool, index int) stage.Server {
	target := pool.Servers[index]
	server := e.world.serverAt(target.Address)
	at := slices.IndexFunc(e.links, func(l *link) bool { return l.server == server })
	if at < 0 {
		at, e.links = len(e.links), append(e.links, &link{proxy: e.proxy, server: server, name: e.id + ">" + server.name})
	}
	return endpoint{e, e.links[at]}
}

func (e *env) Derive(from *stage.Op, wire []byte) *stage.Op {
	op := e.world.parse(wire)
	op.Route, op.Client = from.Route, from.Client
	return op
}

func (w *world) parse(wire []byte) *stage.Op {
	var req protocol.Request
	wire = bytes.Clone(wire)
	w.newCodec().Parse(&protocol.ParseState{}, wire, &req)
	if req.Command == nil || len(req.Keys) == 0 {
		panic("not a command with keys: " + string(wire))
	}
	return &stage.Op{Command: req.Command, Args: req.Args, Keys: req.Keys, Wire: wire}
}

func (w *world) timers() (all []*timer) {
	for _, p := range w.proxies {
		all = append(all, p.timers...)
	}
	return all
}

func fireTimer(w *world) bool {
	t, ok := pick(w, w.timers(), func(t *timer) bool { return t.due <= w.now })
	if ok {
		p := t.env.proxy
		p.timers = slices.DeleteFunc(p.timers, func(other *timer) bool { return other == t })
		w.logf("%s runs a timer", p.id)
		w.cause = t.cause
		t.task()
		t.env.inFlight--
	}
	return ok
}

func awaitTimer(w *world) bool {
	if t, ok := pick(w, w.timers(), nil); ok {
		w.now = max(w.now, t.due)
	}
	return fireTimer(w)
}
