package replica

import (
	"context"
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var (
	shortMetric    = stats.Gauge("replica_short_keys_ratio", "The share of a replicated pool's keys that have a server down or out of service.", "pool")
	lostMetric     = stats.Gauge("replica_lost_keys_ratio", "The share of a replicated pool's keys that have no server up and in service.", "pool")
	progressMetric = stats.Gauge("replica_refill_progress_ratio", "How far this proxy has come with a refill, while it runs one.")
	heldUpMetric   = stats.Gauge("replica_refill_held_up", "1 while this proxy's refill is retrying after a failure.")
	copiedMetric   = stats.Counter("replica_refill_keys_total", "Keys that this proxy's refills copied.")
)

// An agent probes the servers of one proxy's replicated pools, and sweeps them if the
// plan says so.
type agent struct {
	feature.Host
	view           atomic.Pointer[plan.View]
	probes, sweeps wakeup.Signal
	suspects       sync.Map // the names of pools
	fillFailedAt   atomic.Pointer[time.Time]
	copied         atomic.Uint64

	mu       sync.Mutex
	report   plan.ReplicaReport
	sweeping *sweeping // the newest sweep that was started, until it has stopped
}

type sweeping struct {
	id      string
	stop    context.CancelFunc
	stopped chan struct{}
}

func newAgent(host feature.Host) *agent {
	a := &agent{Host: host, probes: wakeup.New(), sweeps: wakeup.New()}
	a.view.Store(&plan.View{Plan: &plan.Plan{}, Table: &routing.Table{}})
	return a
}

func (a *agent) stages() []stage.Feature { return []stage.Feature{NewLoop(a.Zone, a)} }

// Suspect implements Alerts.
func (a *agent) Suspect(pool string) {
	a.suspects.Store(pool, true)
	a.probes.Send()
}

// FillFailed implements Alerts.
func (a *agent) FillFailed() {
	a.fillFailedAt.Store(new(time.Now()))
	a.publish(func(r *plan.ReplicaReport) { r.FillFailed = true })
	a.probes.Send()
}

// follow stops a sweep that the plan no longer calls for.
func (a *agent) follow(view *plan.View, _ <-chan struct{}) (stopped <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.view.Swap(view)
	if reflect.ValueOf(before.Plan.Replication).IsZero() && reflect.ValueOf(view.Plan.Replication).IsZero() && Checker(view.Plan) != a.ID {
		return nil
	}
	a.logChanges(before, view)
	a.probes.Send()
	a.sweeps.Send()
	if a.sweeping == nil || a.sweeping.id == view.Plan.Replication.Sweep {
		return nil
	}
	a.sweeping.stop()
	return a.sweeping.stopped
}

func (a *agent) logChanges(before, after *plan.View) {
	for _, pool := range after.Table.ReplicatedPools() {
		was := before.Plan.Replication.Service(pool).States
		for i, state := range after.Plan.Replication.Service(pool).States {
			if state == was[i] {
				continue
			}
			switch log := a.Log.With(zap.String("pool", pool.Name), zap.String("server", pool.Servers[i].Name)); state {
			case plan.Out:
				log.Warn("server out of service; its replicas serve its keys")
			case plan.Refilling:
				log.Info("server emptied; refilling it")
			case plan.InService:
				log.Info("server back in service")
			}
		}
	}
}

func (a *agent) run(ctx context.Context) {
	var running sync.WaitGroup
	running.Go(func() { (&monitor{agent: a}).run(ctx) })
	a.sweepWhenAsked(ctx)
	running.Wait()
}

func (a *agent) sweepWhenAsked(ctx context.Context) {
	for swept := ""; ; {
		select {
		case <-ctx.Done():
			return
		case <-a.sweeps:
		}
		work, stop := context.WithCancel(ctx)
		a.mu.Lock()
		view := a.view.Load()
		r := &view.Plan.Replication
		assigned := r.Monitor == a.ID && r.Sweep != "" && r.Sweep != swept
		if assigned {
			a.sweeping, swept = &sweeping{r.Sweep, stop, make(chan struct{})}, r.Sweep
		}
		a.mu.Unlock()
		if assigned {
			newSweeper(a, view).run(work)
			a.mu.Lock()
			close(a.sweeping.stopped)
			a.sweeping = nil
			a.mu.Unlock()
		} else if r.Sweep != swept {
			a.publish(func(r *plan.ReplicaReport) { r.Refill = plan.RefillReport{} })
		}
		stop()
	}
}

// publish has edit replace parts of the report.
func (a *agent) publish(edit func(*plan.ReplicaReport)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	report := a.report
	if edit(&report); !reflect.DeepEqual(report, a.report) {
		a.report = report
		a.Report(func(m *plan.Member) { m.Replicas = report })
	}
}

func (a *agent) metrics(sheet *stats.Sheet) {
	view := a.view.Load()
	pools := view.Table.ReplicatedPools()
	if len(pools) == 0 {
		return
	}
	a.mu.Lock()
	report := a.report
	a.mu.Unlock()
	if view.Plan.Replication.Monitor != a.ID { // it may be this proxy that is cut off
		report.Down = nil
	}
	for _, pool := range pools {
		short, lost := Shortfall(&view.Plan.Replication, pool, report.Down)
		sheet.Add(shortMetric, short, pool.Name)
		sheet.Add(lostMetric, lost, pool.Name)
	}
	sheet.Add(copiedMetric, float64(a.copied.Load()))
	sheet.Add(heldUpMetric, 0)
	if refill := report.Refill; refill.Sweep != "" && refill.Sweep == view.Plan.Replication.Sweep {
		sheet.Add(progressMetric, refill.Share())
		if refill.Trouble != "" {
			sheet.Add(heldUpMetric, 1)
		}
	}
}
