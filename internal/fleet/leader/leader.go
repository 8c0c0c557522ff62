// Package leader decides what the fleet does next. Next is a pure function: it
// does no I/O, reads no clock and draws no random number, so etcd, a routing
// file and a simulation can all drive it.
//
// It has what all features share: the routing document, the barrier, the epoch,
// the level, orders and the plan's size. The rest is left to each feature.Step.
package leader

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Input is all that the leader knows at one moment.
type Input struct {
	// Steps are the features', from the servers outwards.
	Steps []feature.Step
	// Plan is the published plan, or nil before the first.
	Plan *plan.Plan
	// InForce is Plan's document and Newest is the operator's.
	InForce, Newest Parsed
	// Members must include everyone who registered before Plan was published.
	Members []plan.Member
	// Vanished has the roster's proxies that are not among Members.
	Vanished     []plan.RosterEntry
	Reconnection Reconnection
	// Findings is nil where no server is asked, and the plan then has no epoch.
	Findings *Findings
	// Order is the operator's newest, or nil.
	Order *plan.Order
	// AcceptRefusal is what came of an OrderAccept, which changes nothing in the plan.
	AcceptRefusal error
	// Topology is the leader's own, and only guides where copies go.
	Topology routing.Topology
	// Alone is set for a proxy on a routing file.
	Alone bool
	// Vet, if set, says why the leader's own host would not read a file.
	Vet func(credentials.Reference) error

	Now time.Time
	// Nonce is random; it becomes part of the next plan's generation.
	Nonce string
}

// Next returns the plan to publish, or nil if the published one stands.
func Next(in *Input) *plan.Plan {
	identified := *in
	if in.Plan != nil {
		identified.InForce.Table, identified.Newest.Table = in.InForce.Table.Identify(in.Plan.Identities), in.Newest.Table.Identify(in.Plan.Identities)
	}
	for floor := feature.Low; ; floor++ {
		if d := identified.newDraft(floor); !identified.decide(d) {
			return nil
		} else if floor > feature.Highest || fits(d) {
			return d.Next
		}
	}
}

// Wait returns how long after Now a step needs to run again if nothing else
// happens. It is 0 if none does.
func (in *Input) Wait() (soonest time.Duration) {
	for _, step := range in.Steps {
		if step.Wait == nil || in.Plan == nil {
			continue
		}
		if wait := step.Wait(in.Plan, in.Now); wait > 0 && (soonest == 0 || wait < soonest) {
			soonest = wait
		}
	}
	return soonest
}

func (in *Input) newDraft(floor feature.Priority) *feature.Draft {
	published := cmp.Or(in.Plan, &plan.Plan{})
	return &feature.Draft{
		Plan: published, Table: in.InForce.Table, Next: new(*published), Newest: in.Newest.Document,
		TableOf: func(document plan.Document) *routing.Table {
			return Parse(document, in.InForce, in.Newest).Table.Identify(published.Identities)
		},
		Members: in.Members, Complete: in.MembersTrusted() && len(in.Vanished) == 0, Homes: homesIn(in.InForce.Table, published.Homes, in.Members),
		Topology: in.Topology, Alone: in.Alone, Shared: in.Findings != nil && in.Findings.Unsure, HasPeer: in.Findings != nil && in.Findings.Peer != "",
		Now: in.Now, Nonce: in.Nonce, Floor: floor, MembersTrusted: in.MembersTrusted(),
	}
}

// decide makes the next plan, whatever its size, and reports whether it is new.
func (in *Input) decide(d *feature.Draft) bool {
	changed := in.adoptLevel(d) || in.answerOrder(d) || in.adoptIdentities(d) || in.runSteps(d)
	in.noteLeftovers(d)
	changed = in.advanceEpoch(d, changed) || changed
	if d.Next.Extends = (plan.Generation{}); asksOnlyTheSweep(d) {
		d.Next.Extends = d.Plan.Generation
	}
	d.Next.Generation = plan.Generation{Number: d.Plan.Generation.Number + 1, Nonce: in.Nonce}
	d.Next.Published = in.Now.UTC()
	return changed
}

// asksOnlyTheSweep reports whether the next plan does no more than call for a hold's last
// copies. Requests are waiting then, and a barrier for it would double their wait.
func asksOnlyTheSweep(d *feature.Draft) bool {
	if d.Plan.Reshard == nil || d.Next.Reshard == nil || d.Plan.Reshard.HoldID != "" || d.Next.Reshard.HoldID == "" {
		return false
	}
	without := *d.Next
	without.Reshard = new(*without.Reshard)
	without.Reshard.HoldID = ""
	return reflect.DeepEqual(&without, d.Plan)
}

func (in *Input) runSteps(d *feature.Draft) bool {
	changed := in.adoptDocument(d)
	for _, step := range in.Steps {
		changed = step.Reroute != nil && step.Reroute(d) || changed
	}
	for _, step := range in.Steps {
		changed = step.Advance != nil && step.Advance(d) || changed
	}
	changed = rememberHomes(d) || changed
	return in.chooseWitnesses(d) || changed
}

// answerOrder has a plan to itself, so that no step undoes what was ordered.
func (in *Input) answerOrder(d *feature.Draft) bool {
	order := in.Order
	if order == nil || in.Plan == nil || in.Plan.Receipt.ID == order.ID || !d.BarrierPassed() {
		return false
	}
	err := fmt.Errorf("the leader knows no order %q", order.Kind)
	if order.Kind == plan.OrderAccept {
		err = in.AcceptRefusal
	}
	for _, step := range in.Steps {
		if takeUp := step.Orders[order.Kind]; takeUp != nil {
			err = takeUp(d, order)
		}
	}
	if d.Next.Receipt = (plan.Receipt{ID: order.ID}); err != nil {
		d.Next.Receipt.Refusal = err.Error()
	}
	return true
}

// A Reconnection follows the leader's loss of contact with the store. Others may
// have lost their leases too, and be serving without a member record.
type Reconnection struct {
	// GraceEnds is when every live proxy has had time to register again.
	GraceEnds time.Time
	// Roster lists the members' IDs from just before, or is empty if unknown.
	Roster []string
}

// MembersTrusted reports whether Members can be taken for the whole fleet.
func (in *Input) MembersTrusted() bool {
	if !in.Now.Before(in.Reconnection.GraceEnds) {
		return true
	}
	present := make(map[string]bool, len(in.Members))
	for i := range in.Members {
		present[in.Members[i].ID] = true
	}
	absent := func(id string) bool { return !present[id] }
	return len(in.Reconnection.Roster) > 0 && !slices.ContainsFunc(in.Reconnection.Roster, absent)
}

// etcd takes requests of up to 1,536 KiB, and the parts of a plan, each within
// its own bound, can add up to more. What these leave is for the steps that
// cannot be given up, such as a rejection.
const (
	// softSizeLimit bounds a plan that grows for anything of less than high priority.
	softSizeLimit = 1504 << 10
	// hardSizeLimit bounds one that grows at all.
	hardSizeLimit = 1516 << 10
)

// fits reports whether the next plan is small enough, or no larger than the published one.
func fits(d *feature.Draft) bool {
	limit := hardSizeLimit
	if d.HasRoom(feature.Medium) {
		limit = softSizeLimit
	}
	size := len(plan.Encode(d.Next))
	return size <= limit || size <= len(plan.Encode(d.Plan))
}
