package failover

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// maxOutages bounds the servers that are out in all pools together, and with
// that the size of a plan.
const maxOutages = 128

// advance takes servers out of service and readmits them.
func advance(d *feature.Draft) bool {
	s := newStep(d)
	if d.Table == nil || s.nextTable == nil {
		return false
	}
	var outages []plan.Outage
	drained := d.BarrierPassed()
	for _, outage := range s.relocate() {
		s.updateWriters(&outage)
		if over := drained && s.advanceOutage(&outage); !over {
			outages = append(outages, outage)
		}
	}
	if drained && !d.Plan.MovesKeys() && !d.Next.MovesKeys() && d.HasRoom(feature.High) {
		outages = s.eject(outages)
	}
	if len(outages)+len(d.Next.Outages) == 0 || reflect.DeepEqual(outages, d.Next.Outages) {
		return false
	}
	d.Next.Outages = outages
	return true
}

// awaitsReadmission reports whether an edit would disturb the keys of a server
// that is out and stays in the table.
func awaitsReadmission(d *feature.Draft, change *diff.Change) bool {
	return dropsDatabases(d.Next.Outages, change.Old, change.New) || slices.ContainsFunc(d.Next.OutagesByName(), func(outage plan.Outage) bool {
		node := outage.Name().NodeIn(change)
		if node == nil || node.New.Pool == nil {
			return false
		}
		failover := change.Old.Pool(outage.Pool).Failover
		return node.Source || node.Destination || change.Affects(outage.Pool) || failover != nil && change.Affects(failover.Pool.Name)
	})
}

// resume refuses the keys of the servers that were out, until their outages advance.
func resume(d *feature.Draft) {
	d.Next.Outages = slices.Clone(d.Next.Outages)
	for i := range d.Next.Outages {
		backToDown(&d.Next.Outages[i])
	}
	d.Next.Outages = newStep(d).relocate()
}

func backToDown(o *plan.Outage) {
	o.State, o.Diversion, o.Round, o.Executor = plan.OutageDown, nil, "", ""
}

// A step is one look at the members' verdicts on servers.
type step struct {
	*feature.Draft
	nextTable *routing.Table
	// token is unique to the next plan.
	token string
	// out has the outages that the next plan began with, under the names that nextTable has.
	out plan.Plan

	voters    []*plan.Member // the members that follow plans
	downVotes map[plan.ServerName]int
	handedOff int // bytes
}

func newStep(d *feature.Draft) *step {
	s := &step{Draft: d, nextTable: d.TableOf(d.Next.Routing), downVotes: map[plan.ServerName]int{}}
	s.token = fmt.Sprintf("%d-%s", d.Next.Generation.Number+1, d.Nonce)
	for i := range d.Members {
		if member := &d.Members[i]; member.Fault == "" {
			s.voters = append(s.voters, member)
		}
	}
	if !d.Shared { // other proxies would not follow a diversion
		for _, member := range s.voters {
			for _, name := range member.Failover.Down {
				s.downVotes[name]++
			}
		}
	}
	for _, outage := range d.Next.Outages {
		for _, handoff := range outage.Handoffs {
			s.handedOff += len(handoff)
		}
	}
	return s
}

func (s *step) votedDown(name plan.ServerName) bool { return 2*s.downVotes[name] > len(s.voters) }

// reportOf returns a member's report on an outage, and whether it is present.
func (s *step) reportOf(id string, o *plan.Outage) (plan.OutageReport, bool) {
	i := slices.IndexFunc(s.voters, func(m *plan.Member) bool { return m.ID == id })
	if i < 0 {
		return plan.OutageReport{}, false
	}
	return s.voters[i].Failover.Outage(o.ID), true
}

// eject adds an outage for each server that most members find down.
func (s *step) eject(outages []plan.Outage) []plan.Outage {
	if len(s.downVotes) == 0 {
		return outages
	}
	for _, place := range s.nextTable.DeclaredPlaces() {
		name, listed := plan.NameOf(place), plan.Plan{Outages: outages}
		if place.Pool.Failover == nil || !s.votedDown(name) || len(outages) >= maxOutages ||
			s.out.Outage(name.Pool, name.Server) != nil || listed.Outage(name.Pool, name.Server) != nil {
			continue
		}
		o := plan.Outage{Pool: name.Pool, Server: name.Server, ID: fmt.Sprintf("%s-%d", s.token, len(outages)), Since: s.Now.UTC(), State: plan.OutageDown}
		if s.name(&o, place.ID()); s.honoured(&o) && s.withinMaxOut(&o, &listed) {
			outages = append(outages, o)
		}
	}
	return outages
}

// withinMaxOut holds a store to the max_out of each of its pools.
func (s *step) withinMaxOut(o *plan.Outage, listed *plan.Plan) bool {
	return !slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		pool, out := s.nextTable.Pool(name.Pool), 0
		for _, server := range pool.Servers {
			if listed.Outage(pool.Name, server.Name) != nil {
				out++
			}
		}
		return pool.Failover != nil && out >= pool.Failover.MaxOut
	})
}

// honoured is false while a member would keep the store in service under an alias.
func (s *step) honoured(o *plan.Outage) bool {
	return len(o.Aliases) == 0 || s.Next.Upgraded()
}

// updateWriters lets members in and out. A client's write or a shutdown is
// waiting and no key changes its place, so it needs no barrier.
func (s *step) updateWriters(o *plan.Outage) {
	for _, member := range s.voters {
		report, listed := member.Failover.Outage(o.ID), slices.Contains(o.Writers, member.ID)
		switch {
		case report.Handoff == nil:
			if report.Writing && !listed && o.State != plan.OutageRecovering && s.HasRoom(feature.High) {
				o.Writers = append(slices.Clip(o.Writers), member.ID)
			}
		case listed && s.HasRoom(feature.Medium) && s.handedOff+len(report.Handoff) <= plan.MaxHandoffBytes:
			s.handedOff += len(report.Handoff)
			o.Handoffs = append(slices.Clip(o.Handoffs), report.Handoff)
			o.Writers = plan.Without(o.Writers, member.ID)
			if o.State == plan.OutageRecovering { // the executor may be past the handoffs
				backToDown(o)
			}
		}
	}
}

// advanceOutage takes an outage one step on, and reports whether it is over.
func (s *step) advanceOutage(o *plan.Outage) (over bool) {
	if o.State == plan.OutageRecovering {
		s.creditCleaning(o)
	}
	o.LostTrack = s.lostTrack(o)
	flushes := o.Remedy == plan.OrderFlush || o.LostTrack != "" && s.mayFlush(o)
	held := o.LostTrack != "" && !flushes
	executor, trouble := s.chooseExecutor(o), s.trouble(o)
	if trouble == "" || s.HasRoom(feature.High) {
		o.Trouble = trouble
	}

	switch {
	case held || trouble != "" || executor == "" || !flushes && !s.allReach(o.Writers, o):
		s.keepOut(o, held)
	case o.State != plan.OutageRecovering, flushes && o.Remedy != plan.OrderFlush,
		o.Executor != "" && !s.allReach([]string{o.Executor}, o):
		s.beginRecovery(o, executor, flushes)
	default:
		return len(o.Writers) == 0 && o.Executor == ""
	}
	return false
}

// mayFlush wants the consent of every pool that keeps data on the store.
func (s *step) mayFlush(o *plan.Outage) bool {
	return !slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		failover := s.nextTable.Pool(name.Pool).Failover
		return failover == nil || failover.OnLostTrack != routing.LostTrackFlush
	})
}

// creditCleaning releases the members that have done their part of this round.
func (s *step) creditCleaning(o *plan.Outage) {
	cleaned := func(id string) bool {
		report, _ := s.reportOf(id, o)
		return report.Cleaned == o.Round && (!report.Overflowed || o.Remedy != "")
	}
	o.Writers = slices.DeleteFunc(slices.Clone(o.Writers), cleaned)
	if cleaned(o.Executor) {
		o.Executor, o.Handoffs = "", nil
	}
}

// lostTrack is worked out afresh each time, so a writer that was only cut off
// ends a hold by coming back.
func (s *step) lostTrack(o *plan.Outage) string {
	if o.Remedy == plan.OrderFlush {
		return o.LostTrack
	}
	for _, id := range o.Writers {
		if _, present := s.reportOf(id, o); !present {
			return fmt.Sprintf("proxy %s diverted writes and has left the fleet", id)
		}
	}
	for _, member := range s.voters {
		if member.Failover.Outage(o.ID).Overflowed && o.Remedy == "" {
			return fmt.Sprintf("proxy %s diverted more keys than it can remember (failover.max_keys)", member.ID)
		}
	}
	return ""
}

// trouble says why a member cannot clean the server. One such member keeps it
// out, since a round for each of the others would refuse its keys as many times.
func (s *step) trouble(o *plan.Outage) string {
	for _, member := range s.voters {
		if cause := member.Failover.Outage(o.ID).Trouble; cause != "" {
			return fmt.Sprintf("proxy %s %s", member.ID, cause)
		}
	}
	return ""
}

// chooseExecutor returns a member that reaches the server, provided that at
// least half of them do.
func (s *step) chooseExecutor(o *plan.Outage) string {
	var reaching []string
	for _, member := range s.voters {
		if member.Failover.Outage(o.ID).Reachable {
			reaching = append(reaching, member.ID)
		}
	}
	if len(reaching) == 0 || 2*len(reaching) < len(s.voters) {
		return ""
	}
	return slices.Min(reaching)
}

func (s *step) allReach(members []string, o *plan.Outage) bool {
	return !slices.ContainsFunc(members, func(id string) bool {
		report, _ := s.reportOf(id, o)
		return !report.Reachable
	})
}

// keepOut diverts the server's keys. Between one choice of stand-ins and the
// next, every proxy refuses them.
func (s *step) keepOut(o *plan.Outage, held bool) {
	o.Round, o.Executor = "", ""
	switch wanted, current := s.diversion(o), o.Diversion; {
	case current == nil:
		if s.HasRoom(feature.High) {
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
func (s *step) diversion(o *plan.Outage) *plan.Diversion {
	pool := s.nextTable.Pool(o.Pool)
	if pool.Failover == nil || !s.honoured(o) {
		return nil
	}
	d := &plan.Diversion{Generation: s.token + "/" + o.ID, Document: s.Next.Routing.Source().Digest}
	standIns := pool.Failover.Pool
	for _, server := range standIns.Servers {
		if s.out.Outage(standIns.Name, server.Name) != nil || s.votedDown(plan.ServerName{Pool: standIns.Name, Server: server.Name}) {
			d.Skip = append(d.Skip, server.Name)
		}
	}
	return d
}

func (s *step) beginRecovery(o *plan.Outage, executor string, flush bool) {
	o.State, o.Diversion, o.Round, o.Executor = plan.OutageRecovering, nil, s.token, ""
	if flush {
		o.Remedy, o.Writers, o.Handoffs = plan.OrderFlush, nil, nil
	}
	if flush || len(o.Handoffs) > 0 {
		o.Executor = executor
	}
}

// orderServer takes up an order about a held server, or says why not. The server
// is readmitted once it passes its probes.
func orderServer(d *feature.Draft, order *plan.Order) error {
	d.Next.Outages = slices.Clone(d.Next.Outages)
	o := d.Next.Outage(order.Pool, order.Server)
	switch {
	case o == nil:
		return fmt.Errorf("server %q of pool %q is not out of service", order.Server, order.Pool)
	case o.State == plan.OutageHeld, o.Remedy == plan.OrderFlush: // a server may refuse to be flushed
	case o.Trouble != "":
		return fmt.Errorf("server %q of pool %q is %s, not held: it is readmitted once it can be cleaned, and %s", order.Server, order.Pool, o.State, o.Trouble)
	default:
		return fmt.Errorf("server %q of pool %q is %s, not held: it is readmitted once it passes its probes", order.Server, order.Pool, o.State)
	}
	s := newStep(d)
	o.Remedy = order.Kind
	o.Writers = slices.DeleteFunc(slices.Clone(o.Writers), func(id string) bool {
		_, present := s.reportOf(id, o)
		return !present
	})
	if o.State == plan.OutageRecovering {
		backToDown(o)
	}
	return nil
}
