// Package leader decides what the fleet does next. Next is a pure function: it
// does no I/O, reads no clock and draws no random number, so etcd, a routing
// file and a simulation can all drive it.
package leader

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Input is all that the leader knows at one moment.
type Input struct {
	// Plan is the published plan, or nil before the first.
	Plan *plan.Plan
	// InForce is Plan's document and Newest is the operator's.
	InForce, Newest Parsed
	// Members must include everyone who registered before Plan was published.
	Members []plan.Member
	// Vanished has the roster's proxies that are not among Members.
	Vanished []plan.RosterEntry
	Outage   Outage
	// Findings is nil where no server is asked, and the plan then has no epoch.
	Findings *Findings
	// Order is the operator's newest, or nil.
	Order *plan.Order
	// Topology is the leader's own, and only guides where copies go.
	Topology routing.Topology
	// Alone is set for a proxy on a routing file.
	Alone bool
	// Vet, if set, says why the leader's own host would not read a file.
	Vet func(credentials.Reference) error

	Now time.Time
	// Nonce is random; it becomes part of the next plan's generation.
	Nonce string

	thrift thrift
	// placeholders is set for a step that must also wait for those to expire.
	placeholders bool
}

// A step looks after one section of the plan. It edits next, a shallow copy of
// in.Plan, so it must replace rather than modify what next points to. It
// reports whether it changed anything. A step that changes how requests are
// handled waits for in.barrierPassed.
type step func(in *Input, next *plan.Plan) (changed bool)

var steps = []step{adoptDocument, advanceCalmly, failOver, promoteHotKeys, rememberHomes, chooseWitnesses}

// Next returns the plan to publish, or nil if the published one stands.
func Next(in *Input) *plan.Plan {
	attempt := *in
	if in.Plan != nil {
		attempt.InForce.Table, attempt.Newest.Table = in.InForce.Table.Identify(in.Plan.Identities), in.Newest.Table.Identify(in.Plan.Identities)
	}
	for ; ; attempt.thrift++ {
		if next := draft(&attempt); next == nil || attempt.thrift == noNewDocument || attempt.fits(next) {
			return next
		}
	}
}

// draft is Next with no regard for size.
func draft(in *Input) *plan.Plan {
	var next plan.Plan
	if in.Plan != nil {
		next = *in.Plan
	}
	changed := in.unanswered()
	if changed {
		obey(in, &next)
	} else if changed = adoptIdentities(in, &next); !changed {
		for _, step := range steps {
			changed = step(in, &next) || changed
		}
	}
	noteLeftovers(in, &next)
	changed = advanceEpoch(in, &next, changed) || changed
	if !changed {
		return nil
	}
	next.Generation = plan.Generation{Number: next.Generation.Number + 1, Nonce: in.Nonce}
	next.Published = in.Now.UTC()
	return &next
}

// barrierPassed reports whether no proxy still acts on an earlier plan.
func (in *Input) barrierPassed() bool {
	return !in.placeholders && in.MembersTrusted() && len(in.Vanished) == 0 && in.Plan.DrainedBy(in.Members)
}

// An Outage is the leader's last loss of contact with the store. Others may
// have lost their leases too, and be serving without a member record.
type Outage struct {
	// GraceEnds is when every live proxy has had time to register again.
	GraceEnds time.Time
	// Roster lists the members' IDs from just before, or is empty if unknown.
	Roster []string
}

// MembersTrusted reports whether Members can be taken for the whole fleet.
func (in *Input) MembersTrusted() bool {
	if !in.Now.Before(in.Outage.GraceEnds) {
		return true
	}
	present := make(map[string]bool, len(in.Members))
	for i := range in.Members {
		present[in.Members[i].ID] = true
	}
	absent := func(id string) bool { return !present[id] }
	return len(in.Outage.Roster) > 0 && !slices.ContainsFunc(in.Outage.Roster, absent)
}
