package hotkey

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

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

// reportStuckCopies tells the leader of copies that writes cannot clear, and probes their servers.
func (a *agent) reportStuckCopies(ctx context.Context) {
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
		case <-a.copies.Changed():
		case <-nextProbe:
			probes.Go(func() {
				passed = a.probe(ctx, passed)
				probed <- struct{}{}
			})
		case <-probed:
			nextProbe = nil
		}
		report := a.copies.Report()
		if report.Applied.Number != awaited {
			report.Applied = told.Applied
		}
		for _, id := range report.Unreachable {
			if !slices.Contains(told.Unreachable, id) {
				a.Log.Warn("a copy of a hot key could not be cleared; its server gets no copies until it answers", zap.String("server", string(id)))
			}
		}
		if nextProbe == nil && len(report.Unreachable) > 0 {
			nextProbe = time.After(copyProbeInterval)
		}
		if report.Applied != told.Applied || !slices.Equal(report.Stuck, told.Stuck) || !slices.Equal(report.Unreachable, told.Unreachable) {
			told = report
			a.Report(func(m *plan.Member) { m.Copies = report })
		}
	}
}

// probe tries each unreachable server once. It takes and returns how many probes in
// a row each has passed.
func (a *agent) probe(ctx context.Context, before map[routing.ServerID]int) map[routing.ServerID]int {
	ctx, cancel := context.WithTimeout(ctx, copyProbeInterval)
	defer cancel()
	servers, table := a.copies.Report().Unreachable, a.view.Load().Table
	counts := make([]int, len(servers))
	var probes sync.WaitGroup
	for i, id := range servers {
		probes.Go(func() {
			if places := table.PlacesOf(id); len(places) == 0 {
				counts[i] = copyProbes
			} else if a.Answers(ctx, pool.TargetOf(places[0].Pool, places[0].Server)) {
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
			a.copies.Forgive(id)
		}
	}
	return passed
}
