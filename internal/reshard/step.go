package reshard

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A step is one look at the reshard under way.
type step struct {
	*feature.Draft
	// r is a copy of the published reshard, and is the next plan's.
	r *plan.Reshard
	// report is zero until the sweeper has made one.
	report       plan.ReshardReport
	sweeperLives bool
	// drained is set once the barrier has passed, and no placeholder can be left.
	drained bool
}

func newStep(d *feature.Draft, r plan.Reshard) *step {
	s := &step{Draft: d, r: &r, drained: d.BarrierPassed()}
	d.Next.Reshard = s.r
	i := slices.IndexFunc(d.Members, func(m plan.Member) bool { return m.ID == r.Sweep.Member && m.Fault == "" })
	if s.sweeperLives = i >= 0; s.sweeperLives && d.Members[i].Reshard.Sweep == r.Sweep.ID {
		s.report = d.Members[i].Reshard
	}
	return s
}

// begin makes a reshard of an edit that moves keys.
func begin(d *feature.Draft, change *diff.Change) bool {
	if !change.Moves() {
		return false
	}
	r := plan.Reshard{From: d.Next.Routing.Revision, To: d.Newest.Revision, Other: d.Newest, Homes: d.Homes, Level: plan.Level, HoldLimit: holdLimit(change)}
	abandoned, out := skipOutages(d.Next, change)
	r.Out = append(out, absentReplicas(d.Next, change)...)
	speaks := map[protocol.Name]bool{}
	for _, node := range change.Nodes {
		if node.Source {
			speaks[node.Protocol] = true
			r.Abandoned = append(r.Abandoned, node.Address) // the most that it can come to
		}
	}
	if size := len(plan.Encode(&plan.Plan{Routing: d.Next.Routing, Reshard: &r})); size > plan.MaxDocumentsSize {
		d.Reject(fmt.Sprintf("a move needs both documents in one plan, where they take %d bytes; the limit is %d. "+
			"Shorten them, or use reshard: swap", size, plan.MaxDocumentsSize))
		return true
	}
	r.Abandoned = abandoned
	r.Phases = []plan.Phase{plan.PhaseChecking}
	if speaks[protocol.Memcached] {
		r.Phases = append(r.Phases, plan.PhaseAnnounced)
	}
	r.Phases = append(r.Phases, plan.PhaseCopying, plan.PhaseHold, plan.PhasePurging)
	newStep(d, r).enter(plan.PhaseChecking)
	return true
}

// advance takes the reshard one step on.
func advance(d *feature.Draft) bool {
	if d.Plan.Reshard == nil {
		return false
	}
	s := newStep(d, *d.Plan.Reshard)
	changed := s.watchPlaceholders() || s.advancePhase()
	s.resetStability()
	return changed
}

// advancePhase needs no barrier to go back, since until the switch no proxy has the new table.
func (s *step) advancePhase() bool {
	r := s.r
	newHomes := plan.Without(s.Homes, r.Homes...)
	switch {
	case r.Phase == plan.PhaseMoving:
		return false
	case r.Level < plan.Level && readdresses(s.Table, s.TableOf(r.Other)):
		s.end() // its two addresses were one server then, so no sweep may take them for two
	case r.Coming() && (r.Level < plan.Level || slices.ContainsFunc(s.Members, plan.Member.ServesOutdated)):
		s.withdraw()
	case !r.Switched() && s.drained && s.sharesServers(newHomes):
		s.end() // a retraction could take a new listener's keys for copies
	case r.Coming() && s.drained && len(newHomes) > 0:
		s.withdraw() // a new listener's keys were not reckoned with, so the edit starts again
	case len(r.Frozen) > 0 && s.Now.Sub(r.FrozenSince).Abs() > maxFreeze:
		s.callOff(fmt.Sprintf("a large key that is written all the time was not copied within %d s of holding its writes; "+
			"split it, or stop its writers and apply again", int(maxFreeze.Seconds())))
	case r.Phase == plan.PhaseHold:
		return s.advanceHold()
	case !s.drained:
		return false
	case r.Swept && (!s.readyToHold() || s.returnedSources().any()):
		r.Swept = false
	case r.Swept && timeLeft(s.Plan, s.Now) > 0:
		return false
	case r.Swept || !r.Phase.Sweeps():
		s.enter(s.neighbour(1))
	default:
		return s.followSweep()
	}
	return true
}

// followSweep acts on the sweeper's report.
func (s *step) followSweep() bool {
	if !s.sweeperLives {
		return s.assignSweep()
	}
	r, report := s.r, s.report
	// Each database of a server reports its address.
	dead, back := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(report.Dead))), r.Skips), s.returnedSources()
	switch {
	case report.Refusal != "" && !r.Switched():
		s.callOff(report.Refusal)
	case len(dead) > 0:
		return s.judgeSources(dead)
	case back.any():
		r.Abandoned, r.Out = plan.Without(r.Abandoned, back.revived...), plan.Without(r.Out, back.readmitted...)
		r.Revived = slices.Concat(r.Revived, back.revived)
		s.assignSweepTo(r.Sweep.Member)
	case !slices.Equal(report.ToFreeze, r.Frozen):
		if len(r.Frozen) == 0 {
			r.FrozenSince = s.Now.UTC()
		}
		r.Frozen = report.ToFreeze
	case !report.Done, r.Phase == plan.PhaseChecking && s.awaitsProbes():
		return false
	case s.neighbour(1) == plan.PhaseHold:
		// This plan holds nothing, so its barrier shows at no cost that every proxy answers.
		r.Swept = true
	case s.neighbour(1) != "":
		s.enter(s.neighbour(1))
	default:
		s.end()
	}
	return true
}

// neighbour returns the phase that is offset steps from the present one, or "".
func (s *step) neighbour(offset int) plan.Phase {
	if i := slices.Index(s.r.Phases, s.r.Phase) + offset; i < len(s.r.Phases) {
		return s.r.Phases[i]
	}
	return ""
}

func (s *step) enter(phase plan.Phase) {
	r := s.r
	r.Phase, r.Since, r.HoldID, r.Poll = phase, s.Now.UTC(), "", plan.Poll{}
	if r.Swept {
		r.HoldBarrier = s.holdBarrier()
		return // the sweep goes on, in and out of the hold
	}
	r.Sweep, r.Frozen = plan.Assignment{}, nil
	// A write still running under the phase before copying clears its key and does
	// not fill it again, and one from before retracting may yet fill it. So those
	// sweeps are left for followSweep, after the barrier.
	if phase.Sweeps() && phase != plan.PhaseCopying && phase != plan.PhaseRetracting {
		s.assignSweep()
	}
}

// assignSweep reports false if there is nobody to do it.
func (s *step) assignSweep() bool {
	able := plan.Sweepers(s.Members)
	if len(able) == 0 {
		return false
	}
	i := slices.IndexFunc(able, func(id string) bool { return !slices.Contains(s.r.FormerSweepers, id) })
	s.assignSweepTo(able[max(i, 0)])
	return true
}

func (s *step) assignSweepTo(member string) {
	s.r.Sweep, s.r.Poll, s.r.Frozen = plan.Assignment{ID: s.Nonce, Member: member}, plan.Poll{}, nil
}

// abandon takes up an order to give up the reshard.
func abandon(d *feature.Draft, _ *plan.Order) error {
	if d.Plan.Reshard == nil {
		return errors.New("no reshard is under way")
	}
	if s := newStep(d, *d.Plan.Reshard); s.r.Switched() {
		// Without its assignment the sweep stops. A purge starts again, only to tidy.
		s.r.GivenUp, s.r.Sweep = true, plan.Assignment{}
	} else {
		s.callOff("the operator abandoned the reshard")
	}
	return nil
}

// callOff rejects the edit.
func (s *step) callOff(cause string) {
	if s.r.Coming() && s.r.Other == s.Newest {
		s.Reject(cause)
	}
	s.withdraw()
}

// withdraw stays on the old table. Copies that were made go stale from here on, and
// a later swap would serve them, so later edits wait until they are retracted.
func (s *step) withdraw() {
	if r := s.r; r.Phase == plan.PhaseCopying || r.Phase == plan.PhaseHold && slices.Contains(r.Phases, plan.PhaseCopying) {
		r.Phases, r.Swept, r.LiftedHolds = []plan.Phase{plan.PhaseRetracting}, false, 0
		s.enter(plan.PhaseRetracting)
	} else {
		s.end()
	}
}

// end takes the reshard out of the plan, and lists the servers on which it leaves keys behind.
func (s *step) end() {
	r := s.r
	if s.Next.Reshard = nil; r.Phase == plan.PhaseChecking {
		return
	}
	tidied := func(n *diff.Node) bool {
		return !r.Coming() && s.report.Done && !slices.Contains(s.report.Unclean, n.ID)
	}
	from, to, left := s.Table, s.TableOf(r.Other), func(n *diff.Node) bool { return n.Destination && !tidied(n) }
	if r.Switched() {
		from, to, left = to, from, func(n *diff.Node) bool { return n.Source && (r.SkipsSource(n) || !tidied(n)) }
	}
	if change, err := diff.Tables(from, to, r.Homes); err == nil {
		s.Next.Leftovers = plan.WithLeftovers(s.Next.Leftovers, change.Stores(left)...)
	}
}

func readdresses(a, b *routing.Table) bool {
	return b != nil && slices.ContainsFunc(a.Pools, func(p *routing.Pool) bool {
		return b.Pool(p.Name) != nil && len(diff.Readdressed(p, b.Pool(p.Name))) > 0
	})
}

// sharesServers reports whether some homes lead to a server that the reshard may copy to.
func (s *step) sharesServers(homes []string) bool {
	if len(homes) == 0 {
		return false
	}
	destinations := serversBehind(s.TableOf(s.r.Other), s.r.Homes)
	return slices.ContainsFunc(serversBehind(s.Table, homes), func(id routing.ServerID) bool { return slices.Contains(destinations, id) })
}

func serversBehind(table *routing.Table, homes []string) (ids []routing.ServerID) {
	for _, pool := range table.Pools {
		if slices.Contains(homes, pool.Name) {
			for _, reached := range pool.Reach() {
				for i := range reached.Servers {
					ids = append(ids, reached.ServerID(i))
				}
			}
		}
	}
	return ids
}
