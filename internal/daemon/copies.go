package daemon

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// slowDrain is how long a plan that retires a copy may take to drain before the
	// proxy spends a write to etcd on saying that it has applied it.
	slowDrain = 20 * time.Millisecond
	// A server on which a copy was stuck gets copies again after so many good probes in a row.
	copyProbes        = 3
	copyProbeInterval = time.Second
)

// copyAgent tells the leader of copies that writes cannot clear, and probes their servers.
type copyAgent struct {
	*copies.Tracker
	answers pool.Pinger
	log     *zap.Logger

	view    atomic.Pointer[plan.View]
	overdue chan struct{} // says that a plan which retires a copy is slow to drain
}

func newCopyAgent(answers pool.Pinger, log *zap.Logger) *copyAgent {
	return &copyAgent{Tracker: copies.NewTracker(), answers: answers, log: log, overdue: make(chan struct{}, 1)}
}

// Follow implements agent.
func (a *copyAgent) Follow(view *plan.View, drained <-chan struct{}) {
	a.view.Store(view)
	if !slices.ContainsFunc(view.Plan.HotKeys, plan.HotKey.Retiring) {
		return
	}
	time.AfterFunc(slowDrain, func() {
		select {
		case <-drained:
		default:
			select {
			case a.overdue <- struct{}{}:
			default:
			}
		}
	})
}

// Run implements agent.
func (a *copyAgent) Run(ctx context.Context, node fleet.Node) {
	passed := map[routing.ServerID]int{} // probes in a row
	var nextProbe <-chan time.Time
	probed := make(chan struct{}, 1)
	var probes sync.WaitGroup
	defer probes.Wait()
	var told plan.CopyReport
	var awaited int64 // the number of the plan that the leader may be waiting to hear of
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.overdue:
			awaited = a.view.Load().Plan.Generation.Number
		case <-a.Changed():
		case <-nextProbe:
			probes.Go(func() {
				passed = a.probe(ctx, passed)
				probed <- struct{}{}
			})
		case <-probed:
			nextProbe = nil
		}
		report := a.Report()
		if report.Applied.Number != awaited {
			report.Applied = told.Applied
		}
		for _, id := range report.Unreachable {
			if !slices.Contains(told.Unreachable, id) {
				a.log.Warn("a copy of a hot key could not be cleared; its server gets no copies until it answers", zap.String("server", string(id)))
			}
		}
		if nextProbe == nil && len(report.Unreachable) > 0 {
			nextProbe = time.After(copyProbeInterval)
		}
		if report.Applied != told.Applied || !slices.Equal(report.Stuck, told.Stuck) || !slices.Equal(report.Unreachable, told.Unreachable) {
			told = report
			node.Report(func(m *plan.Member) { m.Copies = report })
		}
	}
}

// probe tries each unreachable server once. It takes and returns how many probes in
// a row each has passed.
func (a *copyAgent) probe(ctx context.Context, before map[routing.ServerID]int) map[routing.ServerID]int {
	ctx, cancel := context.WithTimeout(ctx, copyProbeInterval)
	defer cancel()
	servers, table := a.Report().Unreachable, a.view.Load().Table
	counts := make([]int, len(servers))
	var probes sync.WaitGroup
	for i, id := range servers {
		probes.Go(func() {
			if places := table.PlacesOf(id); len(places) == 0 {
				counts[i] = copyProbes
			} else if a.answers(ctx, pool.TargetOf(places[0].Pool, places[0].Server)) {
				counts[i] = before[id] + 1
			}
		})
	}
	probes.Wait()
	passed := map[routing.ServerID]int{}
	for i, id := range servers {
		if counts[i] < copyProbes {
			passed[id] = counts[i]
		} else {
			a.Forgive(id)
		}
	}
	return passed
}
