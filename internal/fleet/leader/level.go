package leader

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A fleet works at the level of its oldest member, and changes level in two plans:
//
//	            ─▶ no outdated member ─▶           ─▶ still none ─▶
//	open to all                           closed                       upgraded
//	            ◀─      a barrier     ◀─           ◀─ one has come ◀─
//
// An outdated proxy cannot read a plan that is not open, so one that registers after it
// never serves. One that registered before it is among the members that come with it.

// adoptLevel has a plan to itself, so that every step sees one level.
func (in *Input) adoptLevel(d *feature.Draft) bool {
	p, next := d.Plan, d.Next
	switch outdated := plan.AnyOutdated(d.Members); {
	case !p.Routing.Exists():
		return false
	case in.rejectedByEarlierRelease(p):
		next.Rejection = nil
	case outdated && p.Upgraded() && len(InUse(p, d.Table)) == 0:
		next.Level, next.Witnesses = 0, nil
	case outdated && p.MinLevel > p.Level && d.BarrierPassed():
		next.MinLevel = p.Level
	case outdated || p.Upgraded() || !d.MembersTrusted:
		return false
	case p.MinLevel < plan.Level:
		next.MinLevel = plan.Level
	default:
		next.Level = plan.Level
	}
	return true
}

// rejectedByEarlierRelease reports whether a leader that could not read the newest
// document has turned it down. Only such a leader's plans have no epoch.
func (in *Input) rejectedByEarlierRelease(p *plan.Plan) bool {
	return in.Findings != nil && p.Epoch == 0 && p.Rejection != nil && p.Handled(in.Newest.Document) && len(in.Newest.Table.Additions()) > 0
}

// setFirstLevel is for a plan that follows none with a table, so no proxy serves yet.
func setFirstLevel(next *plan.Plan, table *routing.Table, members []plan.Member) {
	if !plan.AnyOutdated(members) || len(InUse(next, table)) > 0 {
		next.Level, next.MinLevel = plan.Level, plan.Level
	}
}

// HeldBack reports whether an edit must wait if it needs the upgrade.
func HeldBack(p *plan.Plan, members []plan.Member) bool {
	return !p.Upgraded() || slices.ContainsFunc(members, plan.Member.ServesOutdated)
}

// NeedsUpgrade names what an edit would use that an outdated proxy would not honour.
func NeedsUpgrade(change *diff.Change) []string {
	needs := change.New.Additions()
	if change.Moves() {
		needs = append(needs, "moving keys")
	}
	return needs
}

// InUse names what a plan and its table have that keeps an outdated proxy out.
func InUse(p *plan.Plan, table *routing.Table) []string {
	used := table.Additions()
	if p.Reshard != nil {
		used = append(used, "the reshard")
	}
	if p.Renaming != nil {
		used = append(used, "the change of namespaces")
	}
	for _, o := range p.Outages {
		if len(o.Aliases) > 0 || o.Diversion != nil && o.Diversion.Pool != "" && o.Diversion.Pool != o.Pool {
			used = append(used, fmt.Sprintf("the outage of server %q of pool %q", o.Server, o.Pool))
		}
	}
	for _, absence := range p.Replication.Absences {
		used = append(used, fmt.Sprintf("the absence of %s", absence.Store))
	}
	return used
}
