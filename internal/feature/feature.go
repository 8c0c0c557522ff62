// Package feature is the contract between the proxy and its features, such as
// failover. A feature has up to three parts, which meet only in the plan and in the
// member records:
//
//	┌─▶ Step, in the leader ─▶ plan ─┬─▶ stages, on each event loop
//	│                                └─▶ Agent.Run, in the background ─┐
//	└────────────────────────── member record ◀────────────────────────┘
//
// Features do not know each other. One that depends on another reads that one's
// section of the plan. Package node lists them all.
package feature

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Feature has no state of its own, so a program can run several proxies.
type Feature struct {
	Step Step
	// NewAgent makes the feature's part in one proxy.
	NewAgent func(Host) Agent
}

// An Agent is a feature at work in one proxy. Any field may be nil.
type Agent struct {
	// Stages makes one event loop's stages, from the client inwards. It is called
	// once for each loop, before the first plan.
	Stages func() []stage.Feature
	// Sampling likewise makes one loop's samplers. Only one feature may have it.
	Sampling func() stage.Sampling
	// Breaker gives a server's circuit breaker to any loop. Only one feature may have it.
	Breaker func(pool.Target) pool.Breaker

	// Follow hears of each plan just after the event loops, and must not block.
	// drained closes once no request of an older plan is in flight. If the agent
	// still has such work of its own, it returns a channel that closes when that
	// has stopped, and the barrier waits for it. Otherwise it returns nil.
	Follow func(view *plan.View, drained <-chan struct{}) (stopped <-chan struct{})
	// Run does the slow work until ctx ends, which is after the last request. The
	// proxy leaves the fleet once it has returned.
	Run func(ctx context.Context)
	// Metrics adds those of the whole proxy to a scrape. Stages report their own.
	Metrics func(*stats.Sheet)
}

// Host is the proxy that an agent works in. Its functions may be called from any
// goroutine, once NewAgent has returned.
type Host struct {
	// Scope is from pool.NewScope, for work that does not descend from Run's context.
	Scope context.Context
	// ID is the proxy's in the fleet.
	ID string
	// Zone is the proxy's own, or empty.
	Zone string
	Log  *zap.Logger
	// Report has edit replace the feature's part of the member record, which the
	// leader reads. It does not block, and quick edits may be written as one.
	Report func(edit func(*plan.Member))
	// ReportWithin is Report for what can wait that long for a write that happens anyway.
	ReportWithin func(wait time.Duration, edit func(*plan.Member))
	// Proxies returns the size of the fleet.
	Proxies func() int
	// AttachedUntil is when barriers may stop waiting for this proxy; zero is never.
	AttachedUntil func() time.Time
	// Answers asks a server on the connections that clients' requests use.
	Answers pool.Pinger
}

// Attached reports whether barriers still wait for this proxy. If not, the fleet
// may have moved on, and the agent must change nothing on the servers.
func (h Host) Attached() bool {
	until := h.AttachedUntil()
	return until.IsZero() || time.Now().Before(until)
}
