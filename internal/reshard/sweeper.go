package reshard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	maxServersAtOnce = 8
	maxBatch         = 256
	// scansPerMove is how many keys can be looked at for the price of moving one.
	scansPerMove = 10
	// maxBatchFailures in a row have a pass leave a destination for the next.
	maxBatchFailures = 3
	retryPause       = 250 * time.Millisecond
	askTimeout       = 2 * time.Second
	reportInterval   = time.Second
)

// A sweeper carries out one Sweep on real servers.
type sweeper struct {
	agent   *agent
	started time.Time
	pace    *rate.Limiter // in keys scanned
	batch   int
	homes   []string
	slots   chan struct{}
	urgent  wakeup.Signal // signalled when the leader waits for the report

	mu    sync.Mutex
	sweep *Sweep
	room  roomWatch
}

func newSweeper(agent *agent, view *plan.View) *sweeper {
	perSecond := 0
	for _, pool := range view.Change.New.Pools {
		if view.Change.MovesIn(pool) && (perSecond == 0 || pool.Reshard.Rate < perSecond) {
			perSecond = pool.Reshard.Rate
		}
	}
	batch := min(max(perSecond/10, 1), maxBatch)
	return &sweeper{
		agent: agent, started: time.Now(), sweep: NewSweep(view), batch: batch, homes: view.Plan.Reshard.Homes,
		pace:  rate.NewLimiter(rate.Limit(perSecond*scansPerMove), batch*scansPerMove),
		slots: make(chan struct{}, maxServersAtOnce), urgent: wakeup.New(),
		room: newRoomWatch(view),
	}
}

// run returns once the sweep is over or ctx has ended, and no batch is in flight.
func (w *sweeper) run(ctx context.Context, phase plan.Phase) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if phase == plan.PhaseChecking {
		if err := checkAliases(ctx, w.sweep.change); err != nil {
			w.sweep.Refuse(err.Error())
		}
	}
	var jobs sync.WaitGroup
	if phase == plan.PhaseCopying {
		if room := w.measureRoom(ctx); room != nil {
			jobs.Go(func() {
				w.watchRoom(ctx, room)
				stop()
			})
		} else if w.room.needed {
			stop()
		}
	}
	w.mu.Lock()
	pending := w.sweep.Pending()
	w.mu.Unlock()
	go w.estimate(ctx, pending)
	for _, job := range pending {
		jobs.Go(func() {
			work := w.work
			if job.Task == Follow {
				work = w.follow
			}
			if refused := work(ctx, job); refused {
				stop()
			}
			w.urgent.Send()
		})
	}
	if phase == plan.PhaseCopying {
		if w.sweep.follower == nil {
			jobs.Go(func() { w.finishEachHold(ctx) })
		}
		for _, source := range w.sweep.abandoned {
			jobs.Go(func() { w.awaitReturn(ctx, source) })
		}
	}
	over := make(chan struct{})
	go func() {
		if jobs.Wait(); phase == plan.PhaseChecking {
			w.estimateRoom(ctx)
		}
		close(over)
	}()
	progress := time.NewTicker(reportInterval)
	defer progress.Stop()
	for running := true; running; {
		select {
		case <-over:
			running = false
		case <-progress.C:
		case <-w.urgent:
		}
		w.mu.Lock()
		report := w.room.restrict(w.sweep.Report())
		w.mu.Unlock()
		w.agent.publish(report)
	}
}

func (w *sweeper) work(ctx context.Context, job *Job) (refused bool) {
	for done := false; !done && !refused; {
		w.slots <- struct{}{}
		pass := w.pass(ctx, job)
		<-w.slots
		pass.ScanErr = w.confirmUnreachable(ctx, job.Place, pass.ScanErr)
		if ctx.Err() != nil {
			return false
		}
		w.mu.Lock()
		// A proxy that has lost etcd may as well have lost the server.
		if w.agent.Attached() {
			w.sweep.Finish(job, pass, time.Since(w.started))
		}
		done, refused = job.done, w.sweep.report.Refusal != ""
		w.mu.Unlock()
		if !done && !refused && (pass.ScanErr != nil || pass.WorkErr != nil || !w.agent.Attached()) {
			pause(ctx)
		}
	}
	return refused
}

// confirmUnreachable keeps a server that still serves clients from passing for dead.
func (w *sweeper) confirmUnreachable(ctx context.Context, place routing.Place, err error) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	if unreachable(err) && w.agent.Answers(ctx, pool.TargetAt(place)) {
		return errors.New(err.Error() + "; it answers on an older connection, so it may be at its limit of clients")
	}
	return err
}

func pause(ctx context.Context) { wakeup.Sleep(ctx, retryPause) }

func (w *sweeper) awaitAttached(ctx context.Context) {
	for ctx.Err() == nil && !w.agent.Attached() {
		pause(ctx)
	}
}

func (w *sweeper) pass(ctx context.Context, job *Job) (pass Pass) {
	w.awaitAttached(ctx)
	if err := ping(ctx, job.Place); err != nil {
		return Pass{ScanErr: err}
	}
	switch {
	case job.Task == Probe && job.Node.Protocol == protocol.Memcached:
		pass.WorkErr = w.probe(ctx, job)
	case job.Task == Probe:
		pass.WorkErr = w.checkUnswept(ctx, job.Node)
	case job.Task == Tidy, job.Task == Retract && job.Node.Protocol == protocol.Redis:
		pass.ScanErr = redismove.Tidy(ctx, job.Place)
	}
	if job.Task == Probe || job.Task == Tidy || pass.ScanErr != nil {
		return pass
	}
	source := w.agent.movers[job.Node.Protocol].Open(job.Place)
	defer source.Close()
	failures := map[routing.Place]int{}
	pass.ScanErr = source.Scan(ctx, func(keys [][]byte) error {
		w.count(job.Place, len(keys), 0, 0)
		if err := w.spend(ctx, len(keys)); err != nil {
			return err
		}
		for _, batch := range w.sweep.Sort(job, keys, &pass) {
			for rest := batch.Keys; len(rest) > 0 && failures[batch.To] < maxBatchFailures; {
				n := min(len(rest), w.batch)
				batch.Keys, rest = rest[:n], rest[n:]
				err := w.carryOut(ctx, job, source, batch)
				if pass.WorkErr = cmp.Or(err, pass.WorkErr); errors.Is(err, move.ErrImpossible) {
					return err
				} else if err == nil {
					failures[batch.To] = 0
				} else {
					failures[batch.To]++
				}
			}
		}
		return ctx.Err()
	})
	return pass
}

func (w *sweeper) probe(ctx context.Context, job *Job) error {
	for _, to := range inService(w.sweep.change, w.sweep.out, w.sweep.change.Destinations(job.Node)) {
		if err := memcachemove.Probe(ctx, move.Path{From: job.Place, To: to}); err != nil {
			return err
		}
	}
	return nil
}

// spend waits until the pace allows work worth so many scanned keys.
func (w *sweeper) spend(ctx context.Context, cost int) error {
	for ; cost > 0; cost -= w.pace.Burst() {
		if err := w.pace.WaitN(ctx, min(cost, w.pace.Burst())); err != nil {
			return err
		}
	}
	return nil
}

// carryOut is the only place where a sweep changes a server. It acts only while
// barriers wait for this proxy, and so before the fleet has moved on.
func (w *sweeper) carryOut(ctx context.Context, job *Job, source move.Source, batch Batch) error {
	if err := w.spend(ctx, len(batch.Keys)*(scansPerMove-1)); err != nil {
		return err
	}
	w.awaitAttached(ctx)
	// In this order: a proxy is attached again only after it has seen the newest plan.
	until := w.agent.AttachedUntil()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	// A batch that was cut short could still land after the barrier.
	fenced := context.WithoutCancel(ctx)
	if !until.IsZero() {
		var cancel context.CancelFunc
		fenced, cancel = context.WithDeadline(fenced, until)
		defer cancel()
		if fenced.Err() != nil {
			return fenced.Err()
		}
	}
	if batch.Delete {
		err := source.Delete(fenced, batch.Keys)
		if err == nil {
			w.count(job.Place, 0, 0, len(batch.Keys))
		}
		return err
	}
	moved, err := source.(move.Filler).Move(fenced, batch.To, batch.Keys)
	w.count(job.Place, 0, moved, 0)
	if err != nil {
		return fmt.Errorf("to %s: %w", batch.To, err)
	}
	return nil
}

func (w *sweeper) count(place routing.Place, scanned, moved, deleted int) {
	w.mu.Lock()
	w.sweep.Count(scanned, moved, deleted)
	w.mu.Unlock()
	w.agent.count(place.Pool.Name, scanned, moved, deleted)
}
