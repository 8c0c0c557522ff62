package stamp

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// visitsPerRecord is how often a summary is looked for again, which also keeps it from being evicted.
	visitsPerRecord = 8
	// maxWait is how long Await waits for the rest once one server has answered.
	maxWait = 250 * time.Millisecond
)

// A Stamper does the leader's work on the servers. It visits each in a goroutine of
// its own, to keep its stamp and its summary up to date.
type Stamper struct {
	Fleet Fleet
	// Interval is the pause between visits while nothing is waited for.
	Interval time.Duration
	// MayServe reports whether this proxy may serve now.
	MayServe func() bool
	// Peers, if set, is told of every visit.
	Peers *Peers
	// Changed, if set, is sent when a visit may have changed what the Stamper reports.
	Changed wakeup.Signal
	Log     *zap.Logger

	mu      sync.Mutex
	goal    Goal
	packed  []byte // the summary of the goal's plan
	workers map[routing.Location]*worker
	visited wakeup.Signal
}

// A Goal is the state that a Stamper is to bring the servers to.
type Goal struct {
	// View is the plan. Its tables must not be resolved.
	View    *plan.View
	Servers Servers
	// Raise brings every stamp up to the plan's epoch. It must wait until each
	// member has drained the plan, and so claims that epoch.
	Raise bool
	// Fence has the claims of vanished proxies, all of earlier epochs.
	Fence []plan.Claim
}

// A worker is the goroutine that visits one server, and what it has found.
type worker struct {
	serverGoal
	wake wakeup.Signal
	stop context.CancelFunc

	// failed and silent say whether the last visit had an error, and no answer at all.
	tried, failed, silent bool
	// done is the last goal that was reached.
	done serverGoal
	// stamp was there from since until until.
	stamp        Stamp
	since, until time.Time
}

// A serverGoal is a Goal as it concerns one server.
type serverGoal struct {
	store Store
	owner Owner // empty at a second address, or for a server that has left
	pools []string
	epoch int64
	raise bool
	// hurry is set for a witness that a fence is waiting for.
	hurry bool
}

func (g serverGoal) same(other serverGoal) bool {
	return g.owner == other.owner && slices.Equal(g.pools, other.pools) && g.epoch == other.epoch && g.raise == other.raise && g.hurry == other.hurry
}

// SetGoal works towards a goal, until ctx ends or the next is set.
func (s *Stamper) SetGoal(ctx context.Context, goal Goal) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.goal
	if last.View == goal.View && last.Raise == goal.Raise && slices.EqualFunc(last.Fence, goal.Fence, plan.Claim.Equal) {
		return
	}
	if s.workers == nil {
		s.workers, s.visited = map[routing.Location]*worker{}, wakeup.New()
	}
	if s.goal = goal; last.View == nil || last.View.Plan.Epoch != goal.View.Plan.Epoch {
		s.packed = pack(goal.View.Summary())
	}
	goals := goal.perServer()
	maps.DeleteFunc(s.workers, func(at routing.Location, w *worker) bool {
		_, stays := goals[at]
		if !stays {
			w.stop()
		}
		return !stays
	})
	for at, want := range goals {
		w := s.workers[at]
		if w == nil {
			work, stop := context.WithCancel(ctx)
			w = &worker{serverGoal: want, wake: wakeup.New(), stop: stop}
			s.workers[at] = w
			go s.run(work, at, w)
		}
		if !w.same(want) && !w.failed || want.hurry {
			w.wake.Send()
		}
		w.serverGoal = want
	}
}

func (g Goal) perServer() map[routing.Location]serverGoal {
	p, tables := g.View.Plan, []*routing.Table{g.View.Table}
	// Until it has been checked, a new server may be someone else's.
	if change := g.View.Change; change != nil && p.Reshard.Phase != plan.PhaseChecking {
		tables = append(tables, change.Old, change.New)
	}
	goals, pools, stamped := map[routing.Location]serverGoal{}, poolsAt(tables...), map[routing.ServerID]bool{}
	for _, table := range tables {
		for _, place := range table.DeclaredPlaces() {
			at, id := place.Location(), place.ID()
			if _, listed := goals[at]; !listed {
				want := serverGoal{store: g.Servers[at], pools: pools[at], epoch: p.Epoch, raise: g.Raise}
				if !stamped[id] {
					want.owner, stamped[id] = Owner{p.Token, id, at, place.Pool.Name}, true
				}
				goals[at] = want
			}
		}
	}
	for _, claim := range g.Fence {
		for _, at := range claim.Witnesses {
			want := goals[at]
			want.store, want.epoch, want.raise, want.hurry = g.Servers[at], p.Epoch, g.Raise, g.Raise
			goals[at] = want
		}
	}
	maps.DeleteFunc(goals, func(_ routing.Location, want serverGoal) bool { return want.store == nil })
	return goals
}

func (s *Stamper) run(ctx context.Context, at routing.Location, w *worker) {
	for visits := 0; ctx.Err() == nil; visits++ {
		pause := s.Interval
		if hurry := s.visit(at, w, visits%visitsPerRecord == 0); hurry {
			pause = pollInterval
		}
		w.wake.Wait(ctx, pause)
	}
}

// visit stores the summary before the stamp, so whoever sees an epoch finds its summary.
func (s *Stamper) visit(at routing.Location, w *worker, thorough bool) (hurry bool) {
	s.mu.Lock()
	want, packed, last := w.serverGoal, s.packed, w.stamp
	thorough = thorough || w.failed || w.done.epoch != want.epoch || !slices.Equal(w.done.pools, want.pools)
	s.mu.Unlock()

	asked := time.Now()
	var before, after Stamp
	err := s.record(want, packed, thorough)
	if err == nil {
		before, after, err = s.Fleet.update(want.store, want.epoch, s.MayServe, func(stamp *Stamp) { s.edit(stamp, want) })
	}
	if err == nil && after.Mark != last.Mark && !thorough {
		err = s.record(want, packed, true) // the server may have been flushed
	}

	s.mu.Lock()
	changed := !w.tried || w.failed != (err != nil) || err == nil && (after.Epoch != last.Epoch || want.hurry)
	if err != nil && !w.failed {
		s.Log.Warn("cannot stamp a server", zap.String("server", string(at)), zap.Error(err))
	}
	if w.tried, w.failed = true, err != nil; !w.failed {
		if after.Mark != last.Mark {
			w.since = time.Now()
		}
		w.done, w.stamp, w.until = want, after, asked
	}
	if hurry = want.hurry; s.Peers != nil {
		if err == nil {
			changed = s.Peers.note(last.Heartbeat, before.Heartbeat, asked) || changed
		}
		w.silent = isSilence(err)
		s.Peers.Visited(asked, !w.silent, max(before.Epoch, after.Epoch))
		hurry = w.silent && !slices.ContainsFunc(slices.Collect(maps.Values(s.workers)), func(w *worker) bool { return !w.silent })
	}
	s.visited.Send()
	s.mu.Unlock()
	if changed {
		s.Changed.Send()
	}
	return hurry
}

// isSilence tells a server that is out of reach from one that refuses the stamp.
func isSilence(err error) bool {
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func (s *Stamper) record(want serverGoal, packed []byte, needed bool) (err error) {
	for i := 0; needed && err == nil && i < len(want.pools); i++ {
		err = s.Fleet.record(want.store, want.pools[i], want.epoch, packed)
	}
	return err
}

func (s *Stamper) edit(stamp *Stamp, want serverGoal) {
	if want.raise && stamp.Epoch < want.epoch {
		stamp.setEpoch(want.epoch)
	}
	if want.owner != (Owner{}) {
		stamp.Owner = want.owner
	}
	if s.Peers != nil {
		stamp.Heartbeat = s.Peers.nextBeat(stamp.Heartbeat)
	}
}

// Await returns once the servers have what the goal says, but for those that fail or are
// slow. Calls must not overlap.
func (s *Stamper) Await() {
	timeout, shortened := time.After(callTimeout), false
	for {
		s.mu.Lock()
		waiting, served := false, false
		for _, w := range s.workers {
			done := w.done.same(w.serverGoal)
			waiting, served = waiting || !done && !w.failed, served || done
		}
		s.mu.Unlock()
		if !waiting {
			return
		}
		if served && !shortened {
			timeout, shortened = time.After(maxWait), true
		}
		select {
		case <-s.visited:
		case <-timeout:
			return
		}
	}
}

// Report adds to stamped whether each server's last visit went well, and returns the latest epoch seen.
func (s *Stamper) Report(stamped map[routing.Location]bool) (epoch int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for at, w := range s.workers {
		if w.tried {
			stamped[at], epoch = !w.failed, max(epoch, w.stamp.Epoch)
		}
	}
	return epoch
}

// Fenced reports whether no proxy with a claim in the goal's Fence can still be
// confirmed. One Period must do for all the servers and all the claims, since a
// proxy that is confirmed for a moment puts its epoch back on any that is flushed.
func (s *Stamper) Fenced() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	holdsAt := func(end time.Time) bool {
		return !slices.ContainsFunc(s.goal.Fence, func(claim plan.Claim) bool {
			raised := 0
			for _, at := range claim.Witnesses {
				if w := s.workers[at]; w != nil && w.stamp.Epoch > claim.Epoch && !w.since.After(end.Add(-Period)) && !w.until.Before(end) {
					raised++
				}
			}
			return 2*raised < len(claim.Witnesses)
		})
	}
	if !s.goal.Raise {
		return false
	}
	for _, w := range s.workers {
		if w.hurry && holdsAt(w.until) {
			return true
		}
	}
	return holdsAt(time.Now()) // claims with no witnesses
}
