package reshard

import (
	"cmp"
	"context"
	"maps"
	"sync"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// An agent is one proxy's part in reshards. It runs the sweeps assigned to it.
type agent struct {
	feature.Host
	movers Movers
	news   wakeup.Signal

	mu       sync.Mutex
	view     *plan.View
	replaced chan struct{} // closed when view is
	running  *running      // the newest sweep that was started, until it has stopped
	report   plan.ReshardReport
	totals   map[string]totals // by pool
}

type running struct {
	id      string
	stop    context.CancelFunc
	stopped chan struct{}
}

type totals struct{ scanned, moved, deleted int }

func newAgent(host feature.Host) *agent {
	failures := &memcachemove.FillFailures{Report: func(failure plan.FillFailure) {
		host.Report(func(m *plan.Member) { m.FillFailure = failure })
	}}
	return &agent{
		Host: host, news: wakeup.New(), replaced: make(chan struct{}), totals: map[string]totals{},
		view: &plan.View{Plan: &plan.Plan{}}, movers: Movers{protocol.Redis: redismove.New(), protocol.Memcached: memcachemove.New(failures.Note)},
	}
}

// follow stops a sweep that the plan no longer calls for.
func (a *agent) follow(view *plan.View, _ <-chan struct{}) (stopped <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.logChange(a.view.Plan.Reshard, view.Plan.Reshard)
	close(a.replaced)
	a.view, a.replaced = view, make(chan struct{})
	if view.Change == nil {
		maps.DeleteFunc(a.totals, func(pool string, _ totals) bool { return view.Table.Pool(pool) == nil })
	}
	a.news.Send()
	if a.running == nil || a.running.id == a.reshard().Sweep.ID {
		return nil
	}
	a.running.stop()
	return a.running.stopped
}

func (a *agent) logChange(before, after *plan.Reshard) {
	switch {
	case after == nil && before != nil:
		a.Log.Info("reshard over")
	case after == nil:
	case before == nil || before.Phase != after.Phase:
		a.Log.Info("reshard", zap.String("phase", string(after.Phase)), zap.Int64("to_revision", after.To), zap.Strings("abandoned", after.Abandoned))
	case after.GivenUp && !before.GivenUp:
		a.Log.Warn("purge abandoned; the old servers keep their leftovers")
	case len(after.Abandoned) > len(before.Abandoned):
		a.Log.Warn("servers abandoned; keys that have not moved stay on them, unread", zap.Strings("addresses", after.Abandoned))
	}
}

// reshard returns that of the newest plan, which is zero if there is none.
func (a *agent) reshard() *plan.Reshard { return cmp.Or(a.view.Plan.Reshard, &plan.Reshard{}) }

// holding returns the state of the hold, and a channel that closes when it may have
// changed. A sweep that the plan no longer calls for has been stopped by then.
func (a *agent) holding() (held bool, holdID string, changed <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	r := a.reshard()
	return r.Phase == plan.PhaseHold, r.HoldID, a.replaced
}

// run sweeps, and answers polls, until ctx ends.
func (a *agent) run(ctx context.Context) {
	swept := "" // the ID of the last assignment
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.news:
		}
		work, stop := context.WithCancel(ctx)
		a.mu.Lock()
		view, r, report := a.view, a.reshard(), a.report
		assigned := r.Sweep.Member == a.ID && r.Sweep.ID != swept
		if assigned {
			a.running, swept = &running{r.Sweep.ID, stop, make(chan struct{})}, r.Sweep.ID
		}
		a.mu.Unlock()
		switch polled := r.Poll.ID != "" && r.Sweep.Member != a.ID; {
		case assigned:
			newSweeper(a, view).run(work, r.Phase)
			a.mu.Lock()
			close(a.running.stopped)
			a.running = nil
			a.mu.Unlock()
		case polled && r.Poll.ID != report.Poll:
			a.publish(a.answer(work, view.Change, r.Poll))
		case !polled && (report.Poll != "" || report.Sweep != "" && report.Sweep != r.Sweep.ID):
			a.publish(plan.ReshardReport{})
		}
		stop()
	}
}

func (a *agent) publish(report plan.ReshardReport) {
	a.mu.Lock()
	before := a.report
	a.report = report
	a.mu.Unlock()
	if report.Trouble != "" && (before.Trouble == "" || before.Sweep != report.Sweep) {
		a.Log.Warn("the reshard's sweep is held up", zap.String("cause", report.Trouble))
	}
	a.Report(func(m *plan.Member) { m.Reshard = report })
}

func (a *agent) count(pool string, scanned, moved, deleted int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := a.totals[pool]
	a.totals[pool] = totals{t.scanned + scanned, t.moved + moved, t.deleted + deleted}
}

func (a *agent) stages() []stage.Feature { return []stage.Feature{a.movers} }

// Report implements stage.Feature. The stages count nothing.
func (Movers) Report(*stats.Sheet) {}

var (
	phaseMetric   = stats.Gauge("reshard_phase", "1 for the phase of the reshard under way.", "phase")
	pendingMetric = stats.Gauge("reshard_servers_pending", "Servers that this proxy's sweep has yet to finish.")
	heldUpMetric  = stats.Gauge("reshard_held_up", "1 while this proxy's sweep is retrying after a failure.")
	scannedMetric = stats.Counter("reshard_keys_scanned_total", "Keys that this proxy's sweeps looked at.", "pool")
	movedMetric   = stats.Counter("reshard_keys_moved_total", "Keys that this proxy's sweeps brought to their new server.", "pool")
	deletedMetric = stats.Counter("reshard_keys_deleted_total", "Strays and leftovers that this proxy's sweeps deleted.", "pool")
)

func (a *agent) metrics(sheet *stats.Sheet) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.view.Plan.Reshard != nil {
		sheet.Add(phaseMetric, 1, string(a.view.Plan.Reshard.Phase))
		sheet.Add(pendingMetric, float64(a.report.Servers-a.report.ServersDone))
		sheet.Add(heldUpMetric, 0)
		if a.report.Trouble != "" && a.report.Sweep == a.view.Plan.Reshard.Sweep.ID {
			sheet.Add(heldUpMetric, 1)
		}
	}
	for pool, t := range a.totals {
		sheet.Add(scannedMetric, float64(t.scanned), pool)
		sheet.Add(movedMetric, float64(t.moved), pool)
		sheet.Add(deletedMetric, float64(t.deleted), pool)
	}
}
