package failover

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// handOverTimeout is how long a stopping proxy waits for the leader to take its keys.
	handOverTimeout = 3 * time.Second
	// defaultTimeout is for a server that no table lists.
	defaultTimeout = time.Second
)

var (
	stateMetric   = stats.Gauge("server_state", "1 for a server's state in the fleet's plan: up, or that of its outage or its absence from a replicated pool.", "pool", "server", "zone", "state")
	openMetric    = stats.Gauge("server_breaker_open", "1 while this proxy fails a server's requests at once.", "pool", "server")
	tripsMetric   = stats.Counter("server_breaker_trips_total", "Times that this proxy's breaker for a server opened.", "pool", "server")
	cleanedMetric = stats.Counter("failover_cleaned_keys_total", "Keys that this proxy deleted from a server before its return.", "pool", "server")
)

// An agent does the I/O that a Tracker and each server's Health call for.
type agent struct {
	feature.Host
	tracker *Tracker
	news    wakeup.Signal // the report may be out of date

	monitoring context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup

	mu       sync.Mutex // never held while calling the tracker
	monitors map[pool.Target]*monitor
	view     *plan.View
	drained  <-chan struct{}
}

// newAgent returns an agent, whose run must be called to end its goroutines.
func newAgent(host feature.Host) *agent {
	a := &agent{Host: host, view: &plan.View{Plan: &plan.Plan{}, Table: &routing.Table{}}, news: wakeup.New(), monitors: map[pool.Target]*monitor{}}
	a.tracker = NewTracker(host.ID, a.news.Send)
	a.monitoring, a.stop = context.WithCancel(pool.OrUnscoped(host.Scope))
	return a
}

// breaker returns the whole process's breaker for a server.
func (a *agent) breaker(target pool.Target) pool.Breaker {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.monitor(target)
}

// monitor returns a server's monitor, and starts it unless it is running.
func (a *agent) monitor(target pool.Target) *monitor {
	m := a.monitors[target]
	if m == nil {
		m = &monitor{
			target: target, agent: a, failures: wakeup.New(), plans: wakeup.New(),
			log: a.Log.With(zap.String("pool", target.Pool), zap.String("server", target.Server)),
		}
		m.timeout.Store(int64(defaultTimeout))
		a.monitors[target] = m
	}
	if m.stop == nil && a.monitoring.Err() == nil {
		var ctx context.Context
		ctx, m.stop = context.WithCancel(a.monitoring)
		a.running.Go(func() { m.run(ctx) })
	}
	return m
}

func (a *agent) follow(view *plan.View, drained <-chan struct{}) <-chan struct{} {
	a.tracker.Follow(view)
	watched := map[pool.Target]bool{}
	for _, target := range a.tracker.Watched() {
		watched[target] = true
	}
	inUse := pool.TargetsIn(view)
	a.mu.Lock()
	defer a.mu.Unlock()
	for target, timeout := range inUse {
		if target.Number == 0 { // which is the breaker of the other databases too
			a.monitor(target).timeout.Store(int64(timeout))
		}
	}
	maps.DeleteFunc(a.monitors, func(_ pool.Target, m *monitor) bool { return m.stop == nil })
	for target, m := range a.monitors {
		if m.watched.Store(watched[target]); watched[target] {
			m.plans.Send()
		}
	}
	a.logOutages(a.view.Plan, view.Plan)
	a.view, a.drained = view, drained
	a.news.Send()
	return nil
}

func (a *agent) logOutages(before, after *plan.Plan) {
	for _, o := range after.Outages {
		if slices.ContainsFunc(before.Outages, func(old plan.Outage) bool { return old.ID == o.ID && old.State == o.State }) {
			continue
		}
		log := a.Log.With(zap.String("pool", o.Pool), zap.String("server", o.Server))
		if o.State == plan.OutageHeld {
			log.Error("server held out of service: flush or release it", zap.String("cause", o.LostTrack))
		} else {
			log.Warn("server out of service", zap.String("state", string(o.State)))
		}
	}
	for _, o := range before.Outages {
		if !slices.ContainsFunc(after.Outages, func(now plan.Outage) bool { return now.ID == o.ID }) {
			a.Log.Info("outage over", zap.String("pool", o.Pool), zap.String("server", o.Server))
		}
	}
}

// run reports to the fleet until ctx ends, and then hands over its keys.
func (a *agent) run(ctx context.Context) {
	a.report(ctx, func() bool { return false })

	a.mu.Lock()
	a.stop()
	a.mu.Unlock()
	a.running.Wait()
	a.tracker.HandOff()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), handOverTimeout)
	defer cancel()
	a.report(ctx, func() bool { return len(a.tracker.Owes()) == 0 })
	for _, name := range a.tracker.Owes() {
		a.Log.Error("stopping without having handed over the keys diverted from a server; on_lost_track decides",
			zap.String("pool", name.Pool), zap.String("server", name.Server))
	}
}

func (a *agent) report(ctx context.Context, finished func() bool) {
	var reported plan.FailoverReport
	var settled *plan.View
	for !finished() {
		if report := a.tracker.Report(a.verdictOn); !reflect.DeepEqual(report, reported) {
			reported = report
			a.Report(func(m *plan.Member) { m.Failover = report })
		}
		a.mu.Lock()
		view, drained := a.view, a.drained
		a.mu.Unlock()
		if view == settled {
			drained = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-a.news:
		case <-drained:
			settled = view
			a.tracker.Drained(view)
			a.settle(view)
		}
	}
}

func (a *agent) verdictOn(target pool.Target) Verdict {
	a.mu.Lock()
	defer a.mu.Unlock()
	if m := a.monitors[target]; m != nil {
		return Verdict(m.verdict.Load())
	}
	return Unsure
}

// settle starts any cleaning, and stops the monitors of servers that are no longer
// in use. Only follow may forget those: a loop that already has the next plan may
// hold one.
func (a *agent) settle(view *plan.View) {
	inUse := pool.TargetsIn(view)
	a.mu.Lock()
	defer a.mu.Unlock()
	for target, m := range a.monitors {
		switch _, used := inUse[target]; {
		case used && view.Plan.Outage(target.Pool, target.Server) != nil:
			m.plans.Send()
		case !used && a.view == view && m.stop != nil:
			m.stop()
			m.stop = nil
		}
	}
}

func (a *agent) stages() []stage.Feature { return []stage.Feature{a.tracker.Feature()} }

func (a *agent) metrics(sheet *stats.Sheet) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range a.view.Table.DeclaredPools() {
		service := a.view.Plan.Replication.Service(p)
		for index, server := range p.Servers {
			m, state, open := a.monitor(pool.TargetOf(p, index)), "up", 0.0
			if outage := a.view.Plan.Outage(p.Name, server.Name); outage != nil {
				state = string(outage.State)
			} else if service.Absent(index) {
				state = string(service.States[index])
			}
			if m.Open() {
				open = 1
			}
			sheet.Add(stateMetric, 1, p.Name, server.Name, server.Zone, state)
			sheet.Add(openMetric, open, p.Name, server.Name)
			sheet.Add(tripsMetric, float64(m.trips.Load()), p.Name, server.Name)
			sheet.Add(cleanedMetric, float64(m.cleaned.Load()), p.Name, server.Name)
		}
	}
}
