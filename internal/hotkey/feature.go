// Package hotkey finds the keys that draw much of a pool's load, and spreads it.
//
//	event loop ─ sampler ─▶ sketch ─▶ reporter ─▶ member record ─▶ policy ─▶ plan
//	             └────────── Detector ─────────┘                   (leader)
//
// Its subpackages are the stages that act on the plan's hot keys.
package hotkey

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/combine"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/fence"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/nearcache"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/stampede"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Feature returns the detection of hot keys, their copies, combining, the near cache, stampede leases and the fence.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{
			Prepare: func(d *feature.Draft, change *diff.Change) bool { return vacate(d, change.New) },
			Advance: advance,
		},
		NewAgent: func(host feature.Host) feature.Agent {
			a := &agent{Host: host, detector: NewDetector(time.Now()), copies: copies.NewTracker(host.Zone), near: nearcache.NewShared(), overdue: wakeup.New()}
			return feature.Agent{Stages: a.stages, Sampling: a.detector.Sampling, Follow: a.follow, Run: a.run, Metrics: a.counters.report}
		},
	}
}

// An agent tells the leader of one proxy's load, and of the copies that it cannot clear.
type agent struct {
	feature.Host
	detector *Detector
	copies   *copies.Tracker
	near     *nearcache.Shared
	counters counters

	view    atomic.Pointer[plan.View]
	overdue wakeup.Signal // a plan that retires a copy is slow to drain
}

func (a *agent) stages() []stage.Feature {
	return []stage.Feature{fence.New(), stampede.New(), a.near.Feature(), a.copies.Feature(), combine.New()}
}

func (a *agent) follow(view *plan.View, drained <-chan struct{}) <-chan struct{} {
	a.view.Store(view)
	a.counters.follow(view)
	if slices.ContainsFunc(view.Plan.HotKeys, plan.HotKey.Retiring) {
		time.AfterFunc(slowDrain, func() {
			select {
			case <-drained:
			default:
				a.overdue.Send()
			}
		})
	}
	return nil
}

func (a *agent) run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() { a.reportLoad(ctx) })
	a.reportStuckCopies(ctx)
	running.Wait()
}

func (a *agent) reportLoad(ctx context.Context) {
	turn := rand.Float64()
	for {
		a.detector.awaitLoad(ctx)
		if wakeup.Sleep(ctx, HarvestInterval); ctx.Err() != nil {
			return
		}
		if view := a.view.Load(); view != nil {
			proxies := a.Proxies()
			if reports, changed := a.detector.Harvest(time.Now(), view, proxies); changed {
				a.ReportWithin(reportWait(reports, view, proxies, turn), func(m *plan.Member) { m.Reports = reports })
			}
		}
	}
}
