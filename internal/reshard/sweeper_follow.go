package reshard

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// roundPause is the rest between rounds once the copies have caught up.
const roundPause = 25 * time.Millisecond

// update changes the sweep, and has the leader hear at once of what it waits for.
func (w *sweeper) update(change func(*Sweep)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	before := w.sweep.Report()
	change(w.sweep)
	if now := w.sweep.Report(); now.Done != before.Done || now.FinishedHold != before.FinishedHold ||
		!slices.Equal(now.ToFreeze, before.ToFreeze) || !slices.Equal(now.Revived, before.Revived) {
		w.urgent.Send()
	}
}

// follow makes attempts at the Follow job until ctx ends or the job fails for good.
func (w *sweeper) follow(ctx context.Context, job *Job) (refused bool) {
	work := w.sweep.Work()
	work.AtOnce, work.Batch = maxServersAtOnce, 2*w.batch
	work.Pace = func(ctx context.Context, source *diff.Node, scanned, copied int) error {
		w.count(source.Old, scanned, copied, 0)
		return w.spend(ctx, scanned+copied*(scansPerMove-1))
	}
	work.CheckAttached = func() error {
		if !w.agent.Attached() {
			return feature.ErrDetached
		}
		return ctx.Err() // in this order: a proxy is attached again only after it has seen the newest plan
	}
	for dead := false; !dead && !refused; pause(ctx) {
		w.awaitAttached(ctx)
		opened, err := w.attempt(ctx, work)
		if blamed, ok := errors.AsType[*bulk.ServerError](err); ok {
			blamed.Err = w.confirmUnreachable(ctx, blamed.Place, blamed.Err)
		}
		if ctx.Err() != nil {
			return false
		}
		w.update(func(s *Sweep) {
			// A proxy that has lost etcd may as well have lost the server.
			if s.StartOver(); err != nil && w.agent.Attached() {
				s.FinishAttempt(err, opened, time.Since(w.started))
			}
			dead, refused = job.done, s.report.Refusal != ""
		})
	}
	return refused
}

// attempt returns no error only if the sweep has refused the edit.
func (w *sweeper) attempt(ctx context.Context, work move.Work) (opened bool, err error) {
	if err := pingAll(ctx, slices.Concat(work.Destinations, work.Sources)); err != nil {
		return false, err
	}
	attempt := redismove.New().Follow(work)
	defer attempt.Close()
	if err := attempt.Open(ctx); err != nil {
		return false, err
	}
	if err := attempt.Fill(ctx); err != nil {
		return true, err
	}
	for due, refused := false, false; !refused; {
		held, holdID, changed := w.agent.holding()
		if ctx.Err() != nil {
			return true, ctx.Err()
		}
		if w.update(func(s *Sweep) { due = s.RoundIsDue(held, holdID) }); !due {
			await(ctx, changed, nil)
			continue
		}
		began := time.Now()
		round, err := attempt.CatchUp(ctx)
		if err != nil {
			return true, err
		}
		caughtUp := false
		w.update(func(s *Sweep) {
			s.FinishRound(round, holdID, time.Since(began))
			caughtUp, refused = s.caughtUp, s.report.Refusal != ""
		})
		if caughtUp || len(round.ToFreeze) > 0 {
			await(ctx, changed, time.After(roundPause))
		}
	}
	return true, nil
}

// finishEachHold is for a sweep that has no last copies to make.
func (w *sweeper) finishEachHold(ctx context.Context) {
	for ctx.Err() == nil {
		_, holdID, changed := w.agent.holding()
		w.update(func(s *Sweep) { s.FinishHold(holdID) })
		await(ctx, changed, nil)
	}
}

func await(ctx context.Context, changed <-chan struct{}, due <-chan time.Time) {
	select {
	case <-ctx.Done():
	case <-changed:
	case <-due:
	}
}
