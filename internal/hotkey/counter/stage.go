package counter

import (
	"bytes"
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// maxRounds bounds the tries of a request whose counter keeps changing form. It then
// takes the gate, where that stops.
const maxRounds = 3

var errDamaged = &pool.Error{Failure: pool.Unavailable, Message: "a server gave a split counter a reply that makes no sense; it may be full"}

// splitter is the stage: one pool's counters under one plan.
type splitter struct {
	*poolState

	env      stage.Env
	pool     *routing.Pool
	next     stage.Handler
	counters store.Counters
	servers  []stage.Server
	layout   string
	maySplit map[string]bool // by prefix
	held     bool            // some parts may be changing servers

	// By key:
	tallies   map[string]*tally
	surveys   map[string]*survey // the latest in flight
	splitting map[string]bool
}

func newSplitter(env stage.Env, pool *routing.Pool, next stage.Handler, state *poolState) *splitter {
	s := &splitter{
		poolState: state, env: env, pool: pool, next: next, counters: store.CountersFor(pool.Protocol), layout: layoutOf(pool),
		maySplit: map[string]bool{}, tallies: map[string]*tally{}, surveys: map[string]*survey{}, splitting: map[string]bool{},
	}
	for i := range pool.Servers {
		s.servers = append(s.servers, env.Server(pool, i))
	}
	return s
}

// Screen implements stage.Stage.
func (s *splitter) Screen(access *stage.Access) stage.Verdict {
	switch {
	case !s.pool.Counters.Covers(access.Key):
		return stage.Pass
	case s.held:
		return stage.Hold
	}
	return stage.Claim
}

// A request is an op with a key under the prefixes.
type request struct {
	*splitter
	op     *stage.Op
	done   stage.Done
	key    []byte
	need   protocol.Counting
	step   int64
	rounds int
}

// Handle implements stage.Handler. A command that blocks is for no string, so it fails alike on a head.
func (s *splitter) Handle(op *stage.Op, done stage.Done) {
	if op.Client.Waiter != nil || !slices.ContainsFunc(op.Keys, s.pool.Counters.Covers) {
		s.next.Handle(op, done)
		return
	}
	r := &request{splitter: s, op: op, done: done, key: op.Keys[0]}
	r.need, r.step = s.counters.Need(op)
	if r.need != protocol.NeedsNothing && slices.ContainsFunc(op.Keys, func(key []byte) bool { return !bytes.Equal(key, r.key) }) {
		r.need = protocol.NeedsWhole
	}
	if op.Command.Is(protocol.Repeatable) { // a copy of a head could outlast the setting
		own, command := *op, *op.Command
		command.Traits &^= protocol.Repeatable
		own.Command, r.op = &command, &own
	}
	r.try()
}

func (r *request) try() {
	switch r.rounds++; {
	case r.need == protocol.NeedsNothing:
		r.next.Handle(r.op, r.done)
	case r.need == protocol.NeedsWhole || r.rounds > maxRounds:
		r.runWhole()
	case r.need == protocol.NeedsSum:
		r.read()
	default:
		r.count()
	}
}

// site leads through the stages below.
func (r *request) site() site {
	return site{r.pool, r.counters, func(_ []byte, request store.Request, then func(store.Reply)) { request.Run(r, then) }}
}

// Send implements store.Sender. A step has none of the traits by which stages know a
// client's use of a cache, and its scripts touch only their one key.
func (r *request) Send(_ stage.Client, wire []byte, _ protocol.Shape, done stage.Done) {
	op := r.env.Derive(r.op, wire)
	command := *op.Command
	command.Traits &= protocol.Write | protocol.ShowsTokens
	op.Owner, op.Command, op.Client = r.pool.Place(op.Keys[0]), &command, stage.Client{}
	r.next.Handle(op, done)
}

// fold is site.fold with this loop's books kept.
func (r *request) fold(key []byte, h *head, then func(failure *store.Reply)) {
	delete(r.tallies, string(key))
	r.site().fold(key, h, func(f folding) {
		if f.whole {
			r.folds++
		} else if f.lost {
			r.losses++
		}
		then(f.failure)
	})
}

// resultOf passes on a server's own words, such as that it is full, or else the failure.
func resultOf(failure *store.Reply) stage.Result {
	if err, isFailure := errors.AsType[*pool.Error](failure.Err); isFailure {
		return stage.Result{Err: err}
	}
	if failure.Outcome == store.Refused {
		return stage.Result{Reply: slices.Concat(failure.Value, []byte("\r\n")), Failed: true}
	}
	return stage.Result{Err: errDamaged}
}
