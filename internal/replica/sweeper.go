package replica

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	maxServersAtOnce = 8
	maxBatch         = 256
	// A server that fails is tried again after pauses that double between these bounds.
	minRetryPause, maxRetryPause = 250 * time.Millisecond, 8 * time.Second
	reportInterval               = 500 * time.Millisecond
)

// A sweeper carries out one Sweep on real servers. It never gives up: the leader ends
// it if a server leaves service.
type sweeper struct {
	*agent
	Sweep
	paces map[*routing.Pool]*rate.Limiter // in keys copied
	slots chan struct{}

	progress sync.Mutex
	refill   plan.RefillReport
	troubles map[routing.Place]string
}

func newSweeper(a *agent, view *plan.View) *sweeper {
	w := &sweeper{
		agent: a, Sweep: NewSweep(view), paces: map[*routing.Pool]*rate.Limiter{}, slots: make(chan struct{}, maxServersAtOnce),
		refill: plan.RefillReport{Sweep: view.Plan.Replication.Sweep}, troubles: map[routing.Place]string{},
	}
	for _, p := range view.Table.ReplicatedPools() {
		w.paces[p] = rate.NewLimiter(rate.Limit(p.Reshard.Rate), min(max(p.Reshard.Rate/10, 1), maxBatch))
	}
	return w
}

// run returns once the sweep is over or ctx has ended.
func (w *sweeper) run(ctx context.Context) {
	var jobs sync.WaitGroup
	for _, place := range w.Clean {
		jobs.Go(func() { w.persist(ctx, place, func(client *pool.Client) error { return w.clean(ctx, client, place) }) })
	}
	for _, source := range w.Sources {
		jobs.Go(func() {
			w.estimate(ctx, source.Place)
			w.persist(ctx, source.Place, func(client *pool.Client) error { return w.copyFrom(ctx, client, source) })
		})
	}
	over := make(chan struct{})
	go func() {
		jobs.Wait()
		close(over)
	}()
	for running := true; running; {
		select {
		case <-over:
			running = false
		case <-time.After(reportInterval):
		}
		w.update(func(r *plan.RefillReport) {
			if r.Done, r.Trouble = !running && ctx.Err() == nil, ""; len(w.troubles) > 0 {
				r.Trouble = slices.Min(slices.Collect(maps.Values(w.troubles)))
			}
			refill := *r
			refill.Cleaned = maps.Clone(r.Cleaned)
			w.publish(func(report *plan.ReplicaReport) { report.Refill = refill })
		})
	}
}

func (w *sweeper) update(edit func(*plan.RefillReport)) {
	w.progress.Lock()
	defer w.progress.Unlock()
	edit(&w.refill)
}

// persist does one server's work until it succeeds.
func (w *sweeper) persist(ctx context.Context, place routing.Place, work func(*pool.Client) error) {
	client := bulk.NewClient()
	defer client.Close()
	for pause := minRetryPause; ; pause = min(2*pause, maxRetryPause) {
		w.slots <- struct{}{}
		err := work(client)
		<-w.slots
		if err == nil || ctx.Err() != nil {
			w.update(func(*plan.RefillReport) { delete(w.troubles, place) })
			return
		}
		if pause == minRetryPause {
			w.Log.Warn("a refill is held up; retrying", zap.String("pool", place.Pool.Name), zap.Error(err))
		}
		w.update(func(*plan.RefillReport) { w.troubles[place] = feature.Trouble(err.Error()) })
		w.Suspect(place.Pool.Name)
		wakeup.Sleep(ctx, pause)
	}
}

// fenced runs work only while barriers wait for this proxy, and so while the primaries are as it thinks.
func (w *sweeper) fenced(ctx context.Context, work func(context.Context) error) error {
	// In this order: a proxy is attached again only after it has seen the newest plan.
	if until := w.AttachedUntil(); !until.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, until)
		defer cancel()
	}
	if ctx.Err() != nil {
		return feature.ErrDetached
	}
	return work(ctx)
}

func (w *sweeper) clean(ctx context.Context, client *pool.Client, place routing.Place) error {
	return w.fenced(ctx, func(ctx context.Context) error {
		return bulk.Use(ctx, client, place, func(s bulk.Server) error {
			stats, err := s.Stats(ctx, "")
			if err != nil {
				return err
			}
			if _, err := store.For(protocol.Memcached).Flush().Do(ctx, s.Conn); err != nil {
				return s.Blame(err)
			}
			w.update(func(r *plan.RefillReport) { r.Cleaned = with(r.Cleaned, place.ID(), stats.Process()) })
			return nil
		})
	})
}

// estimate is only for the display of progress.
func (w *sweeper) estimate(ctx context.Context, place routing.Place) {
	if s, err := bulk.Open(ctx, place); err == nil {
		defer s.Conn.Close()
		stats, _ := s.Stats(ctx, "")
		w.update(func(r *plan.RefillReport) { r.Expected += stats.Number("curr_items") })
	}
}

func (w *sweeper) copyFrom(ctx context.Context, client *pool.Client, source *Source) error {
	pace, scanned := w.paces[source.Pool], 0
	err := bulk.Scan(ctx, source.Place, func(keys [][]byte) error {
		for target, wanted := range source.Sort(keys) {
			for batch := range slices.Chunk(wanted, pace.Burst()) {
				if err := pace.WaitN(ctx, len(batch)); err != nil {
					return err
				}
				if err := w.copy(ctx, client, source, routing.Place{Pool: source.Pool, Server: target}, batch); err != nil {
					return err
				}
			}
		}
		scanned += len(keys)
		w.update(func(r *plan.RefillReport) { r.Scanned += int64(len(keys)) })
		return nil
	})
	if err != nil { // the next pass starts again
		w.update(func(r *plan.RefillReport) { r.Scanned -= int64(scanned) })
	}
	return err
}

func (w *sweeper) copy(ctx context.Context, client *pool.Client, source *Source, target routing.Place, keys [][]byte) error {
	c := bulk.Copy{Layout: func(now int64) bulk.ItemLayout { return store.ReplicasAt(now) }, Over: source.Over, SkipRefused: true}
	err := w.fenced(ctx, func(ctx context.Context) error {
		return bulk.UseBoth(ctx, client, source.Place, target, func(from, to bulk.Server) error { return c.Run(ctx, from, to, keys) })
	})
	if c.Unfinished {
		w.FillFailed()
	}
	w.copied.Add(uint64(c.Copied))
	w.update(func(r *plan.RefillReport) { r.Copied += int64(c.Copied) })
	return err
}
