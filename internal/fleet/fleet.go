// Package fleet keeps a proxy on the plan that its fleet has agreed.
//
// A Node is one proxy's part in that. There are two kinds: package etcd joins a
// fleet through etcd, and package file runs a fleet of one from a routing file.
// Both are built from a Follower, which hands plans to the data path, and while
// they lead a Driver, which feeds package leader, where every decision is made.
package fleet

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// DataPath is what a node steers.
type DataPath interface {
	// Apply switches to view. The channel closes once nothing admitted under an
	// older view is in flight. Calls never overlap.
	Apply(view *plan.View) <-chan struct{}
	// ServeUntil makes requests fail from the deadline on. The data path checks
	// it itself, since a timer can fire late in a process that was paused.
	ServeUntil(deadline time.Time)
	// TakeServersForDown fails requests for the servers that keys are moved between.
	TakeServersForDown(down bool)
	// Topology is what this proxy knows of Cluster and Sentinel pools.
	Topology() routing.Topology
}

// Options are what a node of either kind needs.
type Options struct {
	// Scope is from pool.NewScope, or nil. It must outlast Run.
	Scope context.Context
	Self  plan.Member
	Path  DataPath
	// Steps are what the node runs for the features while it leads.
	Steps []feature.Step
	Log   *zap.Logger
	// Successor says that the admin socket came from a process that is still serving.
	Successor bool
	// Standby has the node lead only when no other can.
	Standby bool
}

// A Node is one proxy's part in a fleet.
type Node interface {
	// Run follows the plan until ctx ends, then leaves the fleet. End ctx only
	// after the data path has drained: barriers stop waiting for a node that left.
	Run(ctx context.Context)
	// State answers from memory.
	State() State
	// Report has edit replace some of the FeatureReports in the member record.
	// It does not wait for the store, and quick edits may be written as one.
	Report(edit func(*plan.Member))
	// ReportWithin is Report for what can wait. The edit goes with the next write of
	// the record, and causes one only if there has been none by then.
	ReportWithin(wait time.Duration, edit func(*plan.Member))
	// Reconsider says that the data path's Topology has changed, by which a leader
	// places copies.
	Reconsider()
	// Survey asks the store about the whole fleet.
	Survey(ctx context.Context) (Survey, error)
}

// State is what a node knows of itself.
type State struct {
	ID string
	// Plan is the newest plan taken up, and View the newest that had a table.
	// Each is nil until there is one.
	Plan *plan.Plan
	View *plan.View
	// Fault says why the published plan cannot be followed.
	Fault string

	// Proxies is the size of the fleet when last counted.
	Proxies int
	Leading bool
	// Discovery is set while leading.
	Discovery []plan.DiscoveryReport
	// Detached means that the fleet may be changing plans without this proxy.
	Detached bool
	// ServesUntil is when requests will fail unless etcd or the servers confirm
	// the plan again. It is zero before they first have.
	ServesUntil time.Time
	// Shared says what a proxy on a routing file will not do, as others use its servers.
	Shared string
	// AttachedUntil is when the fleet may stop waiting for this proxy. Unlike
	// Detached it is right just after a pause. It is zero with a routing file.
	AttachedUntil time.Time
	// LastContact is when etcd last answered, or when the node started. It is
	// zero with a routing file.
	LastContact time.Time
	// OutOfTouch is why contact with etcd last failed, until the node has registered again.
	OutOfTouch string
}

// Refusing reports whether requests fail because the plan may no longer stand.
func (s State) Refusing() bool { return !s.ServesUntil.IsZero() && time.Now().After(s.ServesUntil) }

// Explain makes an error of a symptom, and adds Fault or OutOfTouch as its cause.
func (s State) Explain(symptom string) error {
	if cause := cmp.Or(s.Fault, s.OutOfTouch); cause != "" {
		return errors.New(symptom + ": " + cause)
	}
	return errors.New(symptom)
}

// A Survey is the whole fleet at one moment.
type Survey struct {
	Plan     *plan.Plan // nil before the first
	Document plan.Document
	Leader   string // a member's ID; empty between leaders
	Members  []plan.Member
	// Vanished are the proxies that have lost their lease, and may be serving.
	Vanished []plan.RosterEntry
	Order    *plan.Order // the newest, answered or not

	// Document is the text that an operator stored in etcd at the revision WrittenAt,
	// and what it needs of Discovered.
	WrittenAt  int64
	Discovered routing.Discovered
}

// Settled reports whether the newest document has been handled and every member
// has applied and drained the resulting plan, with nothing between two steps.
func (s Survey) Settled() bool {
	return s.Plan != nil && s.Plan.Routing.Exists() && s.Plan.Handled(s.Document) && s.Plan.DrainedBy(s.Members) && len(s.Unfenced()) == 0 &&
		!slices.ContainsFunc(s.Plan.HotKeys, plan.HotKey.Changing) &&
		!slices.ContainsFunc(s.Plan.Outages, plan.Outage.Changing) && s.Plan.Reshard == nil && s.Plan.Level == s.Plan.MinLevel && !s.Plan.Replication.Changing()
}

// Unfenced returns the vanished proxies that the fleet has yet to stop.
func (s Survey) Unfenced() []plan.RosterEntry {
	return slices.DeleteFunc(slices.Clone(s.Vanished), func(entry plan.RosterEntry) bool { return s.Plan == nil || entry.Epoch >= s.Plan.Epoch })
}

// NewMember describes this process. admin is a TCP address that it has bound
// and will hold until it has left the fleet, or empty for a library member.
func NewMember(admin string, needs []plan.Need) plan.Member {
	host, err := os.Hostname()
	if err != nil {
		host = "proxy"
	}
	return plan.Member{ID: host + "-" + Nonce(), Host: host, Admin: admin, AdminSocket: adminSocket(host, admin), Level: plan.Level, Needs: needs}
}

// adminSocket names the socket. A host name would not do, as containers and
// cloned machines share them; but within one boot and one network namespace the
// kernel gives an address to one process only. Without /proc it has no name.
func adminSocket(host, admin string) string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil || admin == "" {
		return ""
	}
	namespace, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return ""
	}
	return strings.Join([]string{host, strings.TrimSpace(string(boot)), namespace, admin}, " ")
}

// Nonce returns ten random letters and digits.
func Nonce() string { return strings.ToLower(rand.Text()[:10]) }
