package hotkey

import (
	"context"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// slowDrain is how long a plan that retires a copy may take to drain before the
	// proxy spends a write to etcd on saying that it has applied it.
	slowDrain = 20 * time.Millisecond
	// A server on which a copy was stuck gets copies again after so many good probes in a row.
	goodProbes    = 3
	probeInterval = time.Second
)

// reportStuckCopies tells the leader of copies that writes cannot clear, and probes their servers.
func (a *agent) reportStuckCopies(ctx context.Context) {
	var probes sync.WaitGroup
	defer probes.Wait()
	probing, recovered := map[routing.ServerID]bool{}, make(chan routing.ServerID)
	var told plan.CopyReport
	var awaited int64 // the number of the plan that the leader may be waiting to hear of
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.overdue:
			awaited = a.view.Load().Plan.Generation.Number
		case <-a.copies.Changed():
		case id := <-recovered:
			delete(probing, id)
			a.copies.Forgive(id)
		}
		report := a.copies.Report()
		if report.Applied.Number != awaited {
			report.Applied = told.Applied
		}
		for _, id := range report.Unreachable {
			if !probing[id] {
				probing[id] = true
				a.Log.Warn("a copy of a hot key could not be cleared; its server gets no copies until it answers", zap.String("server", string(id)))
				probes.Go(func() { a.probe(ctx, id, recovered) })
			}
		}
		if !reflect.DeepEqual(report, told) {
			told = report
			a.Report(func(m *plan.Member) { m.Copies = report })
		}
	}
}

// probe sends id once the server answers steadily, or has left the table.
func (a *agent) probe(ctx context.Context, id routing.ServerID, recovered chan<- routing.ServerID) {
	for passed := 0; passed < goodProbes && ctx.Err() == nil; {
		wakeup.Sleep(ctx, probeInterval)
		places := a.view.Load().Table.PlacesOf(id)
		if len(places) == 0 {
			break
		}
		attempt, cancel := context.WithTimeout(ctx, probeInterval)
		if passed++; !a.Answers(attempt, pool.TargetAt(places[0])) {
			passed = 0
		}
		cancel()
	}
	select {
	case recovered <- id:
	case <-ctx.Done():
	}
}
