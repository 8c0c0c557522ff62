package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const maxProxies = 4

var leaderSteps = node.Steps()

var fleetMoves = []move{
	{weight: 12, play: lead},
	{weight: 12, play: refreshLeader},
	{weight: 16, play: deliverPlan},
	{weight: 24, play: reportDrain},
	{weight: 4, play: passTime},
	{weight: 8, play: fireTimer},
	{weight: 1, play: joinProxy, optional: true},
	{weight: 1, play: replaceLeader, optional: true},
}

// store is etcd.
type store struct {
	pool     testbed.Pool
	weights  []int    // of its servers, if they have any
	zones    []string // likewise
	others   []testbed.Pool
	order    *plan.Order
	document leader.Parsed
	plans    []*plan.View // all that were published
	members  []plan.Member
}

// leadership is what the leader has in memory. Its copy of the members lags the
// store, but is never older than its own last plan.
type leadership struct {
	members []plan.Member
	outage  leader.Reconnection
}

// edit is the operator putting a routing document.
func (w *world) edit(pool testbed.Pool) {
	s, text := &w.store, w.reweigh(testbed.Routing(append([]testbed.Pool{pool}, w.store.others...)...))
	s.pool, s.document = pool, leader.Parse(plan.Document{Revision: s.document.Revision + 1, Text: text}, w.parsed[text])
	must(s.document.Table, s.document.Err)
	w.parsed[text] = s.document
	w.logf("operator sets %q, weights %v", pool.Settings, s.weights)
}

// order waits for the answer to the last one.
func (w *world) order(order plan.Order) bool {
	if last := w.store.order; last != nil && last.ID != w.store.newest().Plan.Receipt.ID {
		return false
	}
	order.ID = w.now.String()
	w.store.order = &order
	w.logf("operator orders %v", order)
	return true
}

func (w *world) wallClock() time.Time { return time.Unix(1e9, 0).Add(w.now) }

// newest is nil before the first plan.
func (s *store) newest() *plan.View {
	if len(s.plans) == 0 {
		return nil
	}
	return s.plans[len(s.plans)-1]
}

func (s *store) member(p *proxy) *plan.Member {
	return &s.members[slices.IndexFunc(s.members, func(m plan.Member) bool { return m.ID == p.id })]
}

func lead(w *world) bool {
	in := &leader.Input{
		Steps: leaderSteps, Newest: w.store.document, Members: slices.Clone(w.leader.members), Reconnection: w.leader.outage, Order: w.store.order,
		Now: w.wallClock(), Nonce: fmt.Sprintf("%08x", w.random.Uint32()),
	}
	if previous := w.store.newest(); previous != nil {
		in.Plan, in.InForce = previous.Plan, leader.Parsed{Document: previous.Plan.Routing, Table: previous.Table}
	}
	for _, edit := range w.onLead {
		edit(w, in)
	}
	for i := range in.Members {
		w.heardOf[in.Members[i].ID] = true
	}
	next := leader.Next(in)
	if next == nil {
		return false
	}
	stored := must(plan.Decode[plan.Plan]([]byte(plan.Encode(next))))
	known := w.parsed[stored.Routing.Text]
	sameTable := &plan.View{Plan: &plan.Plan{Routing: known.Document}, Table: known.Table}
	if stored.Reshard != nil {
		sameTable = w.store.newest()
	}
	w.store.plans = append(w.store.plans, must(plan.Compile(stored, sameTable)))
	w.seen["plan"]++
	w.logf("leader publishes plan %d:%s", next.Generation.Number, describe(next))
	w.noteEvents(in.Plan, next)
	w.reviewLosses()
	return refreshLeader(w)
}

func describe(p *plan.Plan) string {
	text := describeHotKeys(p) + describeReplicas(p)
	for _, o := range p.Outages {
		text += fmt.Sprintf(" [%s %s, writers %v, diversion %v]", o.Server, o.State, o.Writers, o.Diversion != nil)
	}
	if r := p.Reshard; r != nil {
		text += fmt.Sprintf(" [reshard %s, swept %v, given up %v, abandoned %v %v]", r.Phase, r.Swept, r.GivenUp, r.Abandoned, r.Abandoning)
	}
	return text
}

func (w *world) noteEvents(before, after *plan.Plan) {
	note := func(event string, happened bool) {
		if happened {
			w.seen[event]++
		}
	}
	for _, o := range after.Outages {
		note("plan with a server "+string(o.State), true)
	}
	for _, a := range after.Replication.Absences {
		note("plan with a replica "+string(a.State), true)
		note("absence during a reshard", after.Reshard != nil)
	}
	if r := after.Reshard; r != nil && before.Reshard != nil {
		note("hold lifted", r.LiftedHolds > before.Reshard.LiftedHolds)
		note("switch of tables", r.Switched() && !before.Reshard.Switched())
		note("source abandoned", len(r.Abandoned) > len(before.Reshard.Abandoned))
		note("reshard given up", r.GivenUp)
		note("copies retracted", r.Phase == plan.PhaseRetracting)
		note("outage during a reshard", len(after.Outages) > 0)
	}
}

func refreshLeader(w *world) bool {
	w.leader.members = slices.Clone(w.store.members)
	return true
}

func replaceLeader(w *world) bool {
	if !w.oneIn(4) {
		return false
	}
	w.leader = leadership{}
	if w.oneIn(2) {
		w.leader.outage.GraceEnds = w.wallClock().Add(2 * time.Second)
	}
	w.logf("a new leader takes over")
	return refreshLeader(w)
}

// joinProxy only registers it. It serves once deliverPlan reaches it.
func joinProxy(w *world) bool {
	if len(w.proxies) == maxProxies {
		return false
	}
	w.joined++
	p := &proxy{world: w, id: fmt.Sprint("p", w.joined), nextPlan: max(0, len(w.store.plans)-1)}
	p.watch = newWatch(p.id)
	p.features = w.features(p)
	w.proxies = append(w.proxies, p)
	w.store.members = append(w.store.members, plan.Member{ID: p.id, Level: plan.Level, Needs: []plan.Need{{Pool: poolName, Protocol: w.protocol}}})
	w.logf("%s registers", p.id)
	return true
}

// deliverPlan may skip plans, as a watch that falls behind does.
func deliverPlan(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.nextPlan < len(w.store.plans) })
	if ok {
		p.nextPlan += 1 + w.random.IntN(len(w.store.plans)-p.nextPlan)
		view := w.store.plans[p.nextPlan-1]
		w.logf("%s applies plan %d", p.id, view.Plan.Generation.Number)
		p.apply(view)
	}
	return ok
}

func reportDrain(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		return p.drained() != w.store.member(p).Drained || p.fillFailure() != w.store.member(p).FillFailure
	})
	if ok {
		w.store.member(p).Drained, w.store.member(p).FillFailure = p.drained(), p.fillFailure()
		w.logf("%s reports plan %d drained", p.id, p.drained().Number)
	}
	return ok
}

func passTime(w *world) bool {
	doublings := 25 // up to some hours
	if w.briskClock && !w.oneIn(10) {
		doublings = 8
	}
	w.now += time.Millisecond << w.random.IntN(doublings)
	w.logf("time passes")
	return true
}
