package feature

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const maxCauseSize = 4 << 10

// A Step is a feature's part in the leader, and looks after one section of the
// plan. Its functions are pure: they do no I/O, read no clock and draw no random
// number. Those that return changed say whether they edited Draft.Next. Any field
// may be nil.
//
// For each plan, the leader calls each function of every step before the next
// function, in the order of the fields. It starts with the feature nearest the
// servers, so each sees where those below it have put the keys.
type Step struct {
	// Blocks keeps an edit of the routing document waiting.
	Blocks func(d *Draft, change *diff.Change) bool
	// Prepare does what must come before an edit that nothing blocks. The leader
	// puts the edit in force only if no step has changed anything for it.
	Prepare func(d *Draft, change *diff.Change) (changed bool)
	// Reroute is Advance for a step that may replace Next.Routing.
	Reroute func(d *Draft) (changed bool)
	// Advance takes the section one step on. A change to how requests are handled
	// waits for Draft.BarrierPassed.
	Advance func(d *Draft) (changed bool)

	// Orders are the operator's. Each has a plan to itself, after a barrier.
	Orders Orders
	// Resume mends the section in a plan that was rebuilt from the servers' summary.
	Resume func(d *Draft)
	// Wait returns how soon the step must run again if nothing else happens. It is
	// not positive if there is no such time, or it has come.
	Wait func(p *plan.Plan, now time.Time) time.Duration
}

// Orders has the function that takes up each kind of order, or says why not.
type Orders map[plan.OrderKind]func(d *Draft, order *plan.Order) error

// A Draft is the next plan, and all that a step knows in making it.
type Draft struct {
	// Plan is the published plan, or an empty one before the first. Table is its
	// table, or nil if it has none.
	Plan  *plan.Plan
	Table *routing.Table
	// Next begins as a shallow copy of Plan, so a step must replace, not modify,
	// what it points to.
	Next *plan.Plan
	// Newest is the operator's document.
	Newest plan.Document
	// TableOf returns nil for a document that is missing or invalid.
	TableOf func(plan.Document) *routing.Table

	Members []plan.Member
	// MembersTrusted is false just after an outage of etcd, while some may have yet to register again.
	MembersTrusted bool
	// Complete is set if no proxy but Members can be serving.
	Complete bool
	// Homes are the pools of Table that listeners lead or have led to.
	Homes []string
	// Topology is the leader's own, so it may guide a choice but proves nothing.
	Topology routing.Topology
	// Alone is set for a proxy on a routing file, and Shared if others, which do not
	// follow its plan, may be using its servers. HasPeer is set once one is known to.
	Alone, Shared, HasPeer bool

	Now time.Time
	// Nonce is random; it becomes part of the next plan's generation.
	Nonce string
	// Floor is the least priority for which the plan may grow.
	Floor Priority
}

// A Priority says how late something is left out of a plan that is too large for
// etcd. The leader raises Draft.Floor and runs the steps again until the plan fits.
type Priority int

const (
	// Low is for what only evens out load, such as a hot key.
	Low Priority = iota
	// Medium is for what spares the operator work, such as a stopping proxy's keys.
	Medium
	// High is for what keeps requests served, such as an outage.
	High
	// Highest is for a routing document.
	Highest
)

// HasRoom reports whether the plan may grow for something of that priority.
func (d *Draft) HasRoom(p Priority) bool { return p >= d.Floor }

// BarrierPassed reports whether no proxy still acts on a plan before the published one.
func (d *Draft) BarrierPassed() bool { return d.Complete && d.Plan.DrainedBy(d.Members) }

// Reject turns the newest document down for good.
func (d *Draft) Reject(cause string) {
	d.Next.Rejection = &plan.Rejection{Source: d.Newest.Source(), Cause: truncate(cause, maxCauseSize)}
}
