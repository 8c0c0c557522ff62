package reshard

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// absentReplicas returns the servers of replicated pools that a reshard must do
// without. Their keys are on others too, and they are refilled once it is over.
func absentReplicas(p *plan.Plan, change *diff.Change) []routing.ServerID {
	return change.Stores(func(n *diff.Node) bool { return (n.Source || n.Destination) && p.Replication.Absence(n.ID) != nil })
}

// awaitsProbes keeps keys from a replicated pool's server until its restart would show.
func (s *step) awaitsProbes() bool {
	to := s.TableOf(s.r.Other)
	if len(to.ReplicatedPools()) == 0 {
		return false
	}
	change, err := diff.Tables(s.Table, to, s.r.Homes)
	return err == nil && slices.ContainsFunc(change.Nodes, func(n *diff.Node) bool {
		return n.Destination && n.New.Pool.Replication != nil && s.Next.Replication.Unprobed(n.ID)
	})
}

// skipAbsentReplicas acts in the very plan in which a server leaves service. So its
// barrier ends the sweep, before the server has missed a write.
func skipAbsentReplicas(d *feature.Draft) bool {
	r := d.Next.Reshard
	if r == nil || !slices.ContainsFunc(d.Next.Replication.Absences, func(a plan.Absence) bool { return !slices.Contains(r.Out, a.Store) }) {
		return false
	}
	from, to := d.TableOf(d.Next.Routing), d.TableOf(r.Other)
	if r.Switched() {
		from, to = to, from
	}
	change, err := diff.Tables(from, to, r.Homes)
	if err != nil {
		return false
	}
	absent, strands := plan.Without(absentReplicas(d.Next, change), r.Out...), r.Coming() && d.Next.Replication.Strands(from, to)
	if len(absent) == 0 && !strands {
		return false
	}
	s := newStep(d, *r)
	s.r.Out, s.r.Swept, s.r.Sweep = slices.Concat(r.Out, absent), false, plan.Assignment{}
	switch {
	case strands: // the edit starts again when the server is back
		if s.withdraw(); d.Next.Reshard == nil {
			s.resetStability()
		}
	case r.Phase == plan.PhaseHold:
		s.enter(plan.PhaseCopying)
	}
	return true
}
