package leader

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxOutages bounds the servers that are out in all pools together, and with
// that the size of a plan.
const maxOutages = 128

// failOver takes servers out of service and readmits them. docs/failover.md
// describes the states.
func failOver(in *Input, next *plan.Plan) bool {
	table := in.tableOf(next.Routing)
	if in.InForce.Table == nil || table == nil {
		return false
	}
	t := newTriage(in, next, table)
	var outages []plan.Outage
	for _, outage := range t.relocate() {
		t.updateWriters(&outage)
		if in.barrierPassed() && t.advance(&outage) {
			continue
		}
		outages = append(outages, outage)
	}
	if in.barrierPassed() && !movesKeys(in.Plan) && !movesKeys(next) && in.thrift < noOutageGrowth {
		outages = t.eject(outages)
	}
	if len(outages)+len(next.Outages) == 0 || reflect.DeepEqual(outages, next.Outages) {
		return false
	}
	next.Outages = outages
	return true
}

// A triage is one look at the members' verdicts on servers.
type triage struct {
	*Input
	next  *plan.Plan
	table *routing.Table
	// token is unique to the next plan.
	token string
	// out has the outages that next began with, under the names that table has.
	out plan.Plan

	voters     []*plan.Member // the members that follow plans
	downVotes  map[plan.ServerName]int
	bequeathed int // bytes
}

func newTriage(in *Input, next *plan.Plan, table *routing.Table) *triage {
	t := &triage{Input: in, next: next, table: table, downVotes: map[plan.ServerName]int{}}
	t.token = fmt.Sprintf("%d-%s", next.Generation.Number+1, in.Nonce)
	for i := range in.Members {
		if member := &in.Members[i]; member.Fault == "" {
			t.voters = append(t.voters, member)
			for _, name := range member.Failover.Down {
				t.downVotes[name]++
			}
		}
	}
	for _, outage := range next.Outages {
		for _, bequest := range outage.Handoffs {
			t.bequeathed += len(bequest)
		}
	}
	return t
}

func (t *triage) votedDown(name plan.ServerName) bool { return 2*t.downVotes[name] > len(t.voters) }

// reportOf returns a member's report on an outage, and whether it is present.
func (t *triage) reportOf(id string, o *plan.Outage) (plan.OutageReport, bool) {
	i := slices.IndexFunc(t.voters, func(m *plan.Member) bool { return m.ID == id })
	if i < 0 {
		return plan.OutageReport{}, false
	}
	return t.voters[i].Failover.Outage(o.ID), true
}

// eject adds an outage for each server that most members find down.
func (t *triage) eject(outages []plan.Outage) []plan.Outage {
	if len(t.downVotes) == 0 {
		return outages
	}
	for _, place := range t.table.Places() {
		name, listed := plan.NameOf(place), plan.Plan{Outages: outages}
		if place.Pool.Failover == nil || !t.votedDown(name) || len(outages) >= maxOutages ||
			t.out.Outage(name.Pool, name.Server) != nil || listed.Outage(name.Pool, name.Server) != nil {
			continue
		}
		o := plan.Outage{Pool: name.Pool, Server: name.Server, ID: fmt.Sprintf("%s-%d", t.token, len(outages)), Since: t.Now.UTC(), State: plan.OutageDown}
		if t.name(&o, place.ID()); t.honoured(&o) && t.hasRoom(&o, &listed) {
			outages = append(outages, o)
		}
	}
	return outages
}

// hasRoom holds a store to the max_out of each of its pools.
func (t *triage) hasRoom(o *plan.Outage, listed *plan.Plan) bool {
	return !slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		pool, out := t.table.Pool(name.Pool), 0
		for _, server := range pool.Servers {
			if listed.Outage(pool.Name, server.Name) != nil {
				out++
			}
		}
		return pool.Failover != nil && out >= pool.Failover.MaxOut
	})
}

// honoured is false while a member would keep the store in service under an alias.
func (t *triage) honoured(o *plan.Outage) bool {
	return len(o.Aliases) == 0 || plan.Outdated(t.Members) == nil
}

// updateWriters lets members in and out. A client's write or a shutdown is
// waiting and no key changes its place, so it needs no barrier.
func (t *triage) updateWriters(o *plan.Outage) {
	for _, member := range t.voters {
		report, listed := member.Failover.Outage(o.ID), slices.Contains(o.Writers, member.ID)
		switch {
		case report.Handoff == nil:
			if report.Writing && !listed && o.State != plan.OutageRecovering && t.thrift < noOutageGrowth {
				o.Writers = append(slices.Clip(o.Writers), member.ID)
			}
		case listed && t.thrift < noNewBequests && t.bequeathed+len(report.Handoff) <= plan.MaxHandoffBytes:
			t.bequeathed += len(report.Handoff)
			o.Handoffs = append(slices.Clip(o.Handoffs), report.Handoff)
			o.Writers = without(o.Writers, func(id string) bool { return id == member.ID })
			if o.State == plan.OutageRecovering { // the executor may be past the bequests
				o.State, o.Round, o.Executor = plan.OutageDown, "", ""
			}
		}
	}
}

// advance takes an outage one step on, and reports whether it is over.
func (t *triage) advance(o *plan.Outage) (over bool) {
	if o.State == plan.OutageRecovering {
		t.creditCleaning(o)
	}
	o.LostTrack = t.lostTrack(o)
	flushes := o.Remedy == plan.OrderFlush || o.LostTrack != "" && t.mayFlush(o)
	held := o.LostTrack != "" && !flushes
	executor, trouble := t.chooseExecutor(o), t.trouble(o)
	if trouble == "" || t.thrift < noOutageGrowth {
		o.Trouble = trouble
	}

	switch {
	case held || trouble != "" || executor == "" || !flushes && !t.allReach(o.Writers, o):
		t.keepOut(o, held)
	case o.State != plan.OutageRecovering, flushes && o.Remedy != plan.OrderFlush,
		o.Executor != "" && !t.allReach([]string{o.Executor}, o):
		t.beginRecovery(o, executor, flushes)
	default:
		return len(o.Writers) == 0 && o.Executor == ""
	}
	return false
}

// mayFlush wants the consent of every pool that keeps data on the store.
func (t *triage) mayFlush(o *plan.Outage) bool {
	return !slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		failover := t.table.Pool(name.Pool).Failover
		return failover == nil || failover.OnLostTrack != routing.LostTrackFlush
	})
}

// creditCleaning releases the members that have done their part of this round.
func (t *triage) creditCleaning(o *plan.Outage) {
	cleaned := func(id string) bool {
		report, _ := t.reportOf(id, o)
		return report.Cleaned == o.Round && (!report.Overflowed || o.Remedy != "")
	}
	o.Writers = without(o.Writers, cleaned)
	if cleaned(o.Executor) {
		o.Executor, o.Handoffs = "", nil
	}
}

// lostTrack is worked out afresh each time, so a writer that was only cut off
// ends a hold by coming back.
func (t *triage) lostTrack(o *plan.Outage) string {
	if o.Remedy == plan.OrderFlush {
		return o.LostTrack
	}
	for _, id := range o.Writers {
		if _, present := t.reportOf(id, o); !present {
			return fmt.Sprintf("proxy %s diverted writes and has left the fleet", id)
		}
	}
	for _, member := range t.voters {
		if member.Failover.Outage(o.ID).Overflowed && o.Remedy == "" {
			return fmt.Sprintf("proxy %s diverted more keys than it can remember (failover.max_keys)", member.ID)
		}
	}
	return ""
}

// trouble says why a member cannot clean the server. One such member keeps it
// out, since a round for each of the others would refuse its keys as many times.
func (t *triage) trouble(o *plan.Outage) string {
	for _, member := range t.voters {
		if cause := member.Failover.Outage(o.ID).Trouble; cause != "" {
			return fmt.Sprintf("proxy %s %s", member.ID, cause)
		}
	}
	return ""
}

// chooseExecutor returns a member that reaches the server, provided that at
// least half of them do.
func (t *triage) chooseExecutor(o *plan.Outage) string {
	var reaching []string
	for _, member := range t.voters {
		if member.Failover.Outage(o.ID).Reachable {
			reaching = append(reaching, member.ID)
		}
	}
	if len(reaching) == 0 || 2*len(reaching) < len(t.voters) {
		return ""
	}
	return slices.Min(reaching)
}

func (t *triage) allReach(members []string, o *plan.Outage) bool {
	return !slices.ContainsFunc(members, func(id string) bool {
		report, _ := t.reportOf(id, o)
		return !report.Reachable
	})
}

// keepOut diverts the server's keys. Between one choice of stand-ins and the
// next, every proxy refuses them.
func (t *triage) keepOut(o *plan.Outage, held bool) {
	o.Round, o.Executor = "", ""
	switch wanted, current := t.diversion(o), o.Diversion; {
	case current == nil:
		if t.thrift < noOutageGrowth {
			o.Diversion = wanted
		}
	case wanted == nil || wanted.Document != current.Document || !slices.Equal(wanted.Skip, current.Skip):
		o.Diversion = nil
	}
	switch {
	case held:
		o.State = plan.OutageHeld
	case o.Diversion != nil:
		o.State = plan.OutageDiverted
	default:
		o.State = plan.OutageDown
	}
}

// diversion returns the stand-ins that an outage should use now, if any.
func (t *triage) diversion(o *plan.Outage) *plan.Diversion {
	pool := t.table.Pool(o.Pool)
	if pool.Failover == nil || !t.honoured(o) {
		return nil
	}
	d := &plan.Diversion{Generation: t.token + "/" + o.ID, Document: t.next.Routing.Source().Digest}
	standIns := pool.Failover.Pool
	for _, server := range standIns.Servers {
		if t.out.Outage(standIns.Name, server.Name) != nil || t.votedDown(plan.ServerName{Pool: standIns.Name, Server: server.Name}) {
			d.Skip = append(d.Skip, server.Name)
		}
	}
	return d
}

func (t *triage) beginRecovery(o *plan.Outage, executor string, flush bool) {
	o.State, o.Diversion, o.Round, o.Executor = plan.OutageRecovering, nil, t.token, ""
	if flush {
		o.Remedy, o.Writers, o.Handoffs = plan.OrderFlush, nil, nil
	}
	if flush || len(o.Handoffs) > 0 {
		o.Executor = executor
	}
	for _, name := range o.Names() {
		t.renameCopies(name)
	}
}

// renameCopies disowns the hot-key copies on a recovering server, which may have
// missed invalidations, and the copies of its keys, which may record a stand-in's
// miss. It takes no barrier: until the next step nobody can fill the new names.
func (t *triage) renameCopies(o plan.ServerName) {
	pool := t.table.Pool(o.Pool)
	keys := slices.Clone(t.next.HotKeys)
	for i := range keys {
		key := &keys[i]
		if key.Pool != o.Pool {
			continue
		}
		owned := t.next.Routing == t.Plan.Routing && pool.Servers[pool.Place(key.Key)].Name == o.Server
		key.Copies = slices.Clone(key.Copies)
		for j := range key.Copies {
			if c := &key.Copies[j]; owned || c.Server == o.Server {
				c.Promotion = t.token
			}
		}
	}
	t.next.HotKeys = keys
}

// orderServer takes up an order about a held server, or says why not. The server
// is readmitted once it passes its probes.
func orderServer(in *Input, next *plan.Plan) error {
	order := in.Order
	next.Outages = slices.Clone(next.Outages)
	o := next.Outage(order.Pool, order.Server)
	switch {
	case o == nil:
		return fmt.Errorf("server %q of pool %q is not out of service", order.Server, order.Pool)
	case o.State == plan.OutageHeld, o.Remedy == plan.OrderFlush: // a server may refuse to be flushed
	case o.Trouble != "":
		return fmt.Errorf("server %q of pool %q is %s, not held: it is readmitted once it can be cleaned, and %s", order.Server, order.Pool, o.State, o.Trouble)
	default:
		return fmt.Errorf("server %q of pool %q is %s, not held: it is readmitted once it passes its probes", order.Server, order.Pool, o.State)
	}
	t := newTriage(in, next, in.InForce.Table)
	o.Remedy = order.Kind
	o.Writers = without(o.Writers, func(id string) bool {
		_, present := t.reportOf(id, o)
		return !present
	})
	if o.State == plan.OutageRecovering {
		o.State, o.Round, o.Executor = plan.OutageDown, "", ""
	}
	return nil
}

// without leaves ids as it is, since a published plan shares it.
func without(ids []string, drop func(id string) bool) []string {
	return slices.DeleteFunc(slices.Clone(ids), drop)
}
