package reshard

import (
	"context"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Fleet is what an Agent needs of its proxy's membership.
type Fleet interface {
	ID() string
	// AttachedUntil is when barriers may stop waiting for this proxy; zero is never.
	AttachedUntil() time.Time
	Report(plan.ReshardReport)
}

// An Agent is one proxy's part in reshards. It runs the sweeps assigned to it.
type Agent struct {
	movers  Movers
	answers pool.Pinger
	log     *zap.Logger
	news    chan struct{}

	mu       sync.Mutex
	view     *plan.View
	replaced chan struct{} // closed when view is
	running  *running      // the newest sweep that was started, until it has stopped
	report   plan.ReshardReport
	totals   map[string]totals // by pool
	features int
}

type running struct {
	id      string
	stop    context.CancelFunc
	stopped chan struct{}
}

type totals struct{ scanned, moved, deleted int }

// NewAgent returns an agent that has seen no plan.
func NewAgent(movers Movers, answers pool.Pinger, log *zap.Logger) *Agent {
	return &Agent{movers: movers, answers: answers, log: log, news: make(chan struct{}, 1), replaced: make(chan struct{}), totals: map[string]totals{}}
}

func assignment(view *plan.View) plan.Assignment {
	if view == nil || view.Plan.Reshard == nil {
		return plan.Assignment{}
	}
	return view.Plan.Reshard.Sweep
}

// Follow takes up a plan, and stops a sweep that the plan no longer calls for.
func (a *Agent) Follow(view *plan.View, _ <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	close(a.replaced)
	a.view, a.replaced = view, make(chan struct{})
	if view.Change == nil {
		maps.DeleteFunc(a.totals, func(pool string, _ totals) bool { return view.Table.Pool(pool) == nil })
	}
	if a.running != nil && a.running.id != assignment(view).ID {
		a.running.stop()
	}
	select {
	case a.news <- struct{}{}:
	default:
	}
}

// holding returns the state of the hold, and a channel that closes when it may have
// changed. A sweep that the plan no longer calls for has been stopped by then.
func (a *Agent) holding() (held bool, seal string, changed <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if r := a.view.Plan.Reshard; r != nil {
		held, seal = r.Phase == plan.PhaseHold, r.HoldID
	}
	return held, seal, a.replaced
}

// Straggling returns nil, or a channel that closes once the sweep of an earlier
// plan has stopped. Until then the proxy has not drained.
func (a *Agent) Straggling() <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.running != nil && a.running.id != assignment(a.view).ID {
		return a.running.stopped
	}
	return nil
}

// Run sweeps until ctx ends.
func (a *Agent) Run(ctx context.Context, fleet Fleet) {
	last := ""
	for {
		select {
		case <-ctx.Done():
			return
		case <-a.news:
		}
		id := fleet.ID()
		a.mu.Lock()
		view, sweep := a.view, assignment(a.view)
		if sweep.ID == last || sweep.Member != id {
			report := a.report
			a.mu.Unlock()
			if poll := pollOf(view); poll.ID != "" && sweep.Member != id {
				if poll.ID != report.Poll {
					a.publish(fleet, a.answer(ctx, view.Change, poll))
				}
			} else if report.Poll != "" || report.Sweep != "" && report.Sweep != sweep.ID {
				a.publish(fleet, plan.ReshardReport{})
			}
			continue
		}
		work, stop := context.WithCancel(ctx)
		current := &running{sweep.ID, stop, make(chan struct{})}
		a.running, last = current, sweep.ID
		a.mu.Unlock()

		newSweeper(a, fleet, view).run(work, view.Plan.Reshard.Phase)
		stop()
		a.mu.Lock()
		a.running = nil
		a.mu.Unlock()
		close(current.stopped)
	}
}

func (a *Agent) publish(fleet Fleet, report plan.ReshardReport) {
	a.mu.Lock()
	before := a.report
	a.report = report
	a.mu.Unlock()
	if report.Trouble != "" && (before.Trouble == "" || before.Sweep != report.Sweep) {
		a.log.Warn("the reshard's sweep is held up", zap.String("cause", report.Trouble))
	}
	fleet.Report(report)
}

func (a *Agent) count(pool string, scanned, moved, deleted int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := a.totals[pool]
	a.totals[pool] = totals{t.scanned + scanned, t.moved + moved, t.deleted + deleted}
}

// Feature makes one event loop's side of the agent.
func (a *Agent) Feature() stage.Feature {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.features++
	return feature{agent: a, reports: a.features == 1}
}

type feature struct {
	agent   *Agent
	reports bool // a scrape adds up the loops, so only one speaks for the agent
}

func (f feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	return f.agent.movers.Bind(env, view, pool, next)
}

var (
	phaseMetric   = stats.Gauge("reshard_phase", "1 for the phase of the reshard under way.", "phase")
	pendingMetric = stats.Gauge("reshard_servers_pending", "Servers that this proxy's sweep has yet to finish.")
	heldUpMetric  = stats.Gauge("reshard_held_up", "1 while this proxy's sweep is retrying after a failure.")
	scannedMetric = stats.Counter("reshard_keys_scanned_total", "Keys that this proxy's sweeps looked at.", "pool")
	movedMetric   = stats.Counter("reshard_keys_moved_total", "Keys that this proxy's sweeps brought to their new server.", "pool")
	deletedMetric = stats.Counter("reshard_keys_deleted_total", "Strays and leftovers that this proxy's sweeps deleted.", "pool")
)

func (f feature) Report(sheet *stats.Sheet) {
	if !f.reports {
		return
	}
	a := f.agent
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.view != nil && a.view.Plan.Reshard != nil {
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
