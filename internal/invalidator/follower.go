package invalidator

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	// tick is how often the position is saved, and a standby tries for the lock.
	tick = 500 * time.Millisecond
	// reviewEvery is how often the settings and the tables are checked again.
	reviewEvery = 3 * time.Second

	firstPause, longestPause = 50 * time.Millisecond, 2 * time.Second
)

// A follower runs one session after another.
type follower[M any] struct {
	config  *Config
	keyring *credentials.Keyring
	connect func(context.Context) (change.Session[M], error)

	log    *zap.Logger
	status *status
	// settled is set once it has followed or stood by. From then on it outlasts problems.
	settled atomic.Bool
}

func (f *follower[M]) Run(ctx context.Context, log *zap.Logger) error {
	f.log, f.status = log, newStatus(f.config.tables, log)
	stop, err := serveAdmin(f.config.Admin, f.status, log)
	if err != nil {
		return err
	}
	defer stop()
	ctx = credentials.NewContext(ctx, f.keyring)
	go f.keyring.Watch(ctx, log)
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		began := time.Now()
		err := f.session(ctx)
		if ctx.Err() != nil {
			return nil
		} else if isProblem(err) && !f.settled.Load() {
			return err
		}
		if f.status.disconnected(err); time.Since(began) > longestPause {
			pause = firstPause
		}
		wakeup.Sleep(ctx, pause)
	}
}

func (f *follower[M]) session(ctx context.Context) error {
	session, err := f.connect(ctx)
	if err != nil {
		return err
	}
	defer session.Close()
	if err := f.check(ctx, session.Check); err != nil {
		return err
	}
	if stoodBy, err := f.awaitLock(ctx, session); err != nil {
		return err
	} else if stoodBy {
		if err := f.check(ctx, session.Check); err != nil {
			return err
		}
	}
	f.status.enter(starting)
	if err := session.Start(ctx); err != nil {
		return err
	}
	// Before it can be ready, it must know of the gaps that earlier sessions left.
	proxy := &target{spec: f.config.Target}
	defer proxy.close()
	if err := f.inspect(ctx, session, proxy); err != nil {
		return err
	}

	queue := change.NewQueue[M]()
	group, running := errgroup.WithContext(ctx)
	group.Go(func() error {
		return session.Read(running, queue, func() { f.settled.Store(true); f.status.enter(following) })
	})
	group.Go(func() error { return (&deleter[M]{follower: f, session: session}).run(running, queue) })
	group.Go(func() error { return f.monitor(running, session, proxy) })
	err = group.Wait()
	if !errors.Is(err, change.ErrLost) {
		_, _ = session.Save(context.WithoutCancel(ctx)) // only spares the next session some work
	}
	return err
}

// check fails for any problem at first. Later, it is better to go on with what can be done.
func (f *follower[M]) check(ctx context.Context, look func(context.Context) (change.Findings, error)) error {
	findings, err := look(ctx)
	if err != nil {
		return err
	}
	if len(findings.Blocking) > 0 || len(findings.Partial) > 0 && !f.settled.Load() {
		return slices.Concat(findings.Blocking, findings.Partial)
	}
	f.status.found(findings)
	return nil
}

func (f *follower[M]) awaitLock(ctx context.Context, session change.Session[M]) (stoodBy bool, err error) {
	for ; ; stoodBy = true {
		if held, err := session.Lock(ctx); held || err != nil {
			return stoodBy, err
		}
		f.settled.Store(true)
		f.status.enter(standingBy)
		if err := change.Sleep(ctx, tick); err != nil {
			return true, err
		}
	}
}

// monitor's queries also keep the lock, which the database takes from a silent session.
func (f *follower[M]) monitor(ctx context.Context, session change.Session[M], proxy *target) error {
	group, ctx := errgroup.WithContext(ctx)
	every := func(pause time.Duration, work func() error) {
		group.Go(func() (err error) {
			for err == nil {
				if err = change.Sleep(ctx, pause); err == nil {
					err = work()
				}
			}
			return err
		})
	}
	every(tick, func() error {
		retained, err := session.Save(ctx)
		if err == nil {
			f.status.retained.Store(retained)
		}
		return err
	})
	every(tick, func() error { return f.inspect(ctx, session, proxy) })
	every(reviewEvery, func() error { return f.check(ctx, session.Review) })
	return group.Wait()
}

// inspect tries the proxy, and closes those of the recorded gaps that a namespace can.
func (f *follower[M]) inspect(ctx context.Context, session change.Session[M], proxy *target) error {
	unreachable := proxy.check(ctx)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	f.status.targetAnswered(unreachable)
	version := f.status.gapsVersion()
	gaps, err := session.Gaps(ctx, nil)
	if err != nil {
		return err
	}
	closed := change.Gaps{}
	for _, table := range f.config.tables {
		// A failed try deletes the table's constant keys, so it is not made at every tick.
		if gap, open := gaps[table.String()]; open && unreachable == nil && f.status.due(table, gap) && f.close(ctx, proxy, table, gap) {
			closed[table.String()] = gap
		}
	}
	if len(closed) > 0 {
		gaps, err = session.Gaps(ctx, func(gaps change.Gaps) {
			maps.DeleteFunc(gaps, func(table string, gap change.Gap) bool { return closed[table].At.Equal(gap.At) })
		})
	}
	if err == nil {
		f.status.recorded(gaps, version)
	}
	return err
}

// close reports whether a gap could be closed by invalidating all of the table's keys.
func (f *follower[M]) close(ctx context.Context, proxy *target, table *change.Table, gap change.Gap) bool {
	err := proxy.clear(ctx, table)
	f.status.tried(table, gap, err)
	return err == nil
}
