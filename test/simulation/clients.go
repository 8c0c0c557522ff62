package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
)

const (
	maxRequests = 10
	// No real TTL runs out during a run. A short one is too short for its key to be
	// copied, and a long one is not.
	shortTTL = 30 * time.Minute
	longTTL  = 24 * time.Hour
)

var clientMoves = []move{
	{weight: 40, play: startRead},
	{weight: 3, play: startWrite},
	{weight: 1, play: startDelete, optional: true},
	{weight: 1, play: timeOutHeld},
}

// A request comes from a client with no other under way.
type request struct {
	*history.Op
	proxy *proxy
	wire  string
	held  bool
	heard func(reply []byte) // if set, checks a reply that is no error
	// result is nil unless the stages gave one.
	result *stage.Result
}

func (w *world) anyOf(choices []string) string { return choices[w.random.IntN(len(choices))] }

// mostly sticks to one choice for a run, so that requests meet each other.
func (w *world) mostly(choices []string, habit int) string {
	if w.oneIn(8) {
		return w.anyOf(choices)
	}
	return choices[habit%len(choices)]
}

func startRead(w *world) bool {
	key := w.mostly(keys, w.keyHabit)
	return w.start(history.Op{Kind: history.Read, Key: key}, w.mostly(w.reads(key), w.readHabit))
}

func startWrite(w *world) bool {
	key, ttl := w.mostly(keys, w.keyHabit), w.ttls[w.random.IntN(len(w.ttls))]
	w.values++
	value := fmt.Sprint(key, w.values)
	if ttl == shortTTL && key != hashKey {
		value += mortalSuffix
	}
	return w.start(history.Op{Kind: history.Write, Key: key, Value: value}, w.write(key, value, ttl))
}

func startDelete(w *world) bool {
	key := w.mostly(keys, w.keyHabit)
	return w.start(history.Op{Kind: history.Delete, Key: key}, w.anyOf(w.deletes(key)))
}

func (w *world) start(op history.Op, wire string) bool {
	r := w.newRequest(&op, wire)
	if r != nil {
		w.ops = append(w.ops, r.Op)
		r.begin()
	}
	return r != nil
}

// newRequest returns nil if no proxy can take one.
func (w *world) newRequest(op *history.Op, wire string) *request {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.started() && !p.stopping })
	if !ok || len(w.requests) == maxRequests {
		return nil
	}
	op.Start, op.Via = w.now, p.id
	return &request{Op: op, proxy: p, wire: wire}
}

func (r *request) begin() {
	w := r.proxy.world
	w.requests = append(w.requests, r)
	w.logf("%s is asked %s", r.proxy.id, brief(r.wire))
	r.dispatch()
}

// dispatch does what a session does with a request of one key.
func (r *request) dispatch() {
	w, e := r.proxy.world, r.proxy.current()
	op, pool := w.parse([]byte(r.wire)), e.view.Table.Pool(poolName)
	op.Route = stage.Route{Home: pool, Pool: pool, Owner: pool.Place(op.Keys[0])}
	verdict := stage.Pass
	for _, st := range e.stages {
		verdict = max(verdict, st.Screen(&stage.Access{Route: op.Route, Command: op.Command, Key: op.Keys[0]}))
	}
	if r.held = verdict == stage.Hold; r.held {
		w.seen["held request"]++
		w.logf("%s holds %s", e.id, brief(r.wire))
		return
	}
	var handler stage.Handler = e
	if verdict == stage.Claim {
		handler = e.chain
	}
	diverted := outageOf(e.view, w.owner(e.view, r.Key)) != nil
	if diverted {
		w.divert(r, e.view)
	}
	e.inFlight++
	w.cause = r
	handler.Handle(op, func(result stage.Result) {
		e.inFlight--
		r.result = &result
		failed := result.Err != nil || result.Failed
		if failed && w.seen["fault"] == 0 {
			panic(fmt.Sprintf("%v failed with no fault: %v %q", r.Op, result.Err, result.Reply))
		}
		if r.Kind == history.Read && !failed {
			r.Value = w.value(result.Reply)
		}
		if r.heard != nil && !failed {
			r.heard(result.Reply)
		}
		if r.Kind != history.Read && result.Err != nil && result.Err.MayHaveRun() {
			w.losses.uncertain[r.Key] = true
			w.reviewLosses()
			if verdict == stage.Pass {
				e.tellObserver(op)
			}
		}
		// A stand-in's miss says nothing of the key.
		r.finish(failed || diverted && r.Kind == history.Read && r.Value == "")
	})
}

func (e *env) tellObserver(op *stage.Op) {
	for _, st := range e.stages {
		if observer, ok := st.(stage.WriteObserver); ok {
			observer.OutcomeUnknown(op.Owner, op.Keys[0])
		}
	}
}

func (r *request) finish(failed bool) {
	w := r.proxy.world
	at := slices.Index(w.requests, r)
	if at < 0 {
		panic("answered twice: " + r.String())
	}
	w.requests = slices.Delete(w.requests, at, at+1)
	r.End, r.Failed = w.now, failed
	w.logf("answered %v", r.Op)
	if w.onAnswer != nil {
		w.onAnswer(w, r)
	}
}

func timeOutHeld(w *world) bool {
	r, ok := pick(w, w.requests, func(r *request) bool { return r.held })
	if ok {
		// It was never sent, so it must never take effect.
		w.ops = slices.DeleteFunc(w.ops, func(op *history.Op) bool { return op == r.Op })
		if r.Key == counterKey {
			w.counter.sent--
		}
		r.finish(true)
	}
	return ok
}
