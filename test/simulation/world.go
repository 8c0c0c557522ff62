// Package simulation runs the real leader and the real stages of several
// proxies, on one thread, in an order that a seed decides.
//
// Requests go to real servers one round trip at a time, so the real scripts and
// meta commands run and a seed still repeats exactly. Everything else is
// modelled: etcd, the clock, the connections and the client sessions.
//
// A scenario is a list of features and a list of moves. To cover a new feature,
// fault or routing edit, write its moves in a file of their own and add them to
// a scenario. To run more seeds, or one again with all its steps:
//
//	go test ./test/simulation -seeds 5000
//	go test ./test/simulation -run TestHotKeys/redis -seed 17
package simulation

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// maxSettleSteps is far more than a run's unfinished work needs.
const maxSettleSteps = 10_000

// A scenario says what runs and what may happen to it.
type scenario struct {
	// features makes one proxy's, in the order of its chain.
	features func(*proxy) []stage.Feature
	// setUp puts the first routing document.
	setUp func(w *world)
	// finish, if set, follows the steps.
	finish func(w *world) error
	steps  int
	ttls   []time.Duration // of writes
	// briskClock makes most pauses shorter than a hold may last.
	briskClock bool
	// skipsCleanups is sabotage: servers are readmitted uncleaned.
	skipsCleanups bool
	// follower is sabotage of a Redis sweep.
	follower followerSabotage
	// replicas is sabotage of a replicated pool.
	replicas replicaSabotage
	// extraKeys are swept too, besides storedKeys.
	extraKeys []string
	// clients, if set, replaces clientMoves.
	clients []move
	// moves are added to those of the fleet, the network and the clients.
	moves []move
	// These may edit what the leader is told and what a server is sent.
	onLead []func(w *world, in *leader.Input)
	onSend []func(w *world, c *call)
	// serve, if set, stands between a link and its server.
	serve func(w *world, s *server, c *call, wire []byte) []byte
	// onAnswer, if set, hears of each request that ends.
	onAnswer func(w *world, r *request)
}

// A move is one kind of step.
type move struct {
	weight int
	// optional moves are left out of half the runs, since some faults hide others.
	optional bool
	// play takes one step, or reports that none of this kind is possible.
	play func(w *world) bool
}

// A world is one run.
type world struct {
	*scenario
	*cluster
	random *rand.Rand
	now    time.Duration

	store   store
	leader  leadership
	proxies []*proxy // the live ones
	joined  int
	heardOf map[string]bool // by a leader
	orphans []*routine      // of sweepers that died
	strays  []*link         // connections given up, whose requests may yet arrive

	requests            []*request // unanswered
	cause               *request   // the one whose callback is running
	values              int
	keyHabit, readHabit int
	ops                 []*history.Op
	hotKeys             hotKeyState
	losses              losses
	placeholders        []placeholder
	counter             counter
	replication         replication
	broken              *brokenPromise // the first that is not for the history to find

	steps []step
	// seen counts events by name, to show that the runs reach them.
	seen map[string]int
}

// run plays one seed. A broken promise, a panic and work that never ends are all
// errors.
func (s *scenario) run(c *cluster, seed uint64) (w *world, err error) {
	c.reset()
	w = &world{scenario: s, cluster: c, random: rand.New(rand.NewPCG(seed, 0)), seen: map[string]int{}}
	w.losses = losses{map[string]*history.Op{}, map[string]bool{}, map[string]bool{}}
	w.heardOf = map[string]bool{}
	w.counter.answered = map[int]bool{}
	defer w.endRoutines()
	defer func() {
		if cause := recover(); cause != nil {
			panic(fmt.Sprintf("seed %d: %v\n%s", seed, cause, w.stepsBefore(w.now, 40)))
		}
	}()
	w.keyHabit, w.readHabit = w.random.Int(), w.random.Int()
	s.setUp(w)
	for range 2 + w.random.IntN(2) {
		joinProxy(w)
	}

	var deck []move
	clients := s.clients
	if clients == nil {
		clients = clientMoves
	}
	for _, moves := range [][]move{fleetMoves, networkMoves, clients, s.moves} {
		for _, m := range moves {
			if m.optional && w.oneIn(2) {
				continue
			}
			// Each run has its own weights, so that each kind of step is sometimes slow.
			for range m.weight << w.random.IntN(3) {
				deck = append(deck, m)
			}
		}
	}
	for len(w.steps) < s.steps {
		w.now += time.Microsecond
		deck[w.random.IntN(len(deck))].play(w)
	}
	if s.finish != nil {
		if err := s.finish(w); err != nil {
			return w, err
		}
	}
	if !w.settle() {
		return w, fmt.Errorf("a request or a plan's drain never finished\n%s", w.stepsBefore(w.now, 40))
	}
	w.scrape()
	if w.broken != nil {
		return w, w.broken
	}
	ops := make([]history.Op, len(w.ops))
	for i, op := range w.ops {
		ops[i] = *op
	}
	if violations := history.Check(ops); len(violations) > 0 {
		return w, &brokenPromise{violations[0], w.stepsBefore(violations[0].Read.End, 60)}
	}
	return w, w.counter.err
}

func (w *world) endRoutines() {
	for _, p := range w.proxies {
		if p.sweep != nil {
			w.cutOff(p.sweep.routine)
		}
		p.stopRefill()
	}
	for _, e := range w.orphans {
		w.cutOff(e)
	}
}

type brokenPromise struct {
	history.Violation
	steps string
}

func (b *brokenPromise) Error() string { return b.String() + "\n" + b.steps }

// breach notes that a request, or a look at the servers, has shown a promise broken.
func (w *world) breach(op *history.Op, format string, args ...any) {
	if w.broken == nil {
		w.broken = &brokenPromise{history.Violation{Anomaly: history.Anomaly(fmt.Sprintf(format, args...)), Read: op}, w.stepsBefore(w.now, 60)}
	}
}

// settle finishes what is under way, and reports whether that was all of it.
func (w *world) settle() bool {
	for _, l := range w.links() {
		l.stalled = false
	}
	for range maxSettleSteps {
		w.now += time.Microsecond
		if deliverReply(w) || deliverRequest(w) || timeOutHeld(w) || awaitTimer(w) {
			continue
		}
		_, busy := pick(w, w.proxies, func(p *proxy) bool { return !p.idle() })
		return !busy && len(w.requests) == 0
	}
	return false
}

// scrape adds the live proxies' counters to what was seen.
func (w *world) scrape() {
	sheet, registry := stats.NewSheet(), prometheus.NewRegistry()
	for _, p := range w.proxies {
		for _, feature := range p.features {
			feature.Report(sheet)
		}
	}
	registry.MustRegister(prometheus.CollectorFunc(sheet.Collect))
	for _, family := range must(registry.Gather()) {
		for _, series := range family.GetMetric() {
			w.seen[strings.TrimPrefix(family.GetName(), "cacheproxy_")] += int(series.GetCounter().GetValue())
		}
	}
}

func (w *world) record(op history.Op) *history.Op {
	w.ops = append(w.ops, &op)
	return &op
}

func (w *world) oneIn(n int) bool { return w.random.IntN(n) == 0 }

// pick chooses among the items that fit, or among all if fits is nil.
func pick[T any](w *world, items []T, fits func(T) bool) (chosen T, found bool) {
	n := 0
	for _, item := range items {
		if fits == nil || fits(item) {
			if n++; w.oneIn(n) {
				chosen = item
			}
		}
	}
	return chosen, n > 0
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
