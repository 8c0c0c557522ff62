package fleet

import (
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A follower hands plans to the data path and notes when each has drained. One
// goroutine drives it; any may read or update its State.
type follower struct {
	path   DataPath
	log    *zap.Logger
	stamps stamp.Fleet
	links  stamp.Links
	// newest has the table that this proxy last built as leader, so that it builds none twice.
	newest atomic.Pointer[plan.View]
	// latestEpoch is one that the witnesses showed and the plan lacked.
	latestEpoch atomic.Int64

	member plan.Member
	// draining closes when the newest plan has drained, and is nil afterwards.
	draining <-chan struct{}
	// news is signalled when latest may have something that member lacks.
	news chan struct{}

	mu       sync.Mutex
	state    State
	latest   plan.Member
	reach    reach
	lapse    *time.Timer
	refusing bool
}

func newFollower(self plan.Member, stamps stamp.Fleet, path DataPath, log *zap.Logger) *follower {
	return &follower{
		path: path, log: log, stamps: stamps, links: stamp.Links{Topology: path.Topology},
		member: self, news: make(chan struct{}, 1), state: State{ID: self.ID, Proxies: 1},
	}
}

// Report implements Node.
func (f *follower) Report(edit func(*plan.Member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit(&f.latest)
	f.Reconsider()
}

// Reconsider implements Node. Over etcd the leader waits for its next pulse instead.
func (f *follower) Reconsider() {
	select {
	case f.news <- struct{}{}:
	default:
	}
}

// takeNews brings member up to date with what has been reported.
func (f *follower) takeNews() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.member.Reports, f.member.Failover, f.member.Reshard = f.latest.Reports, f.latest.Failover, f.latest.Reshard
	f.member.Copies, f.member.FillFailure = f.latest.Copies, f.latest.FillFailure
}

// State implements Node.
func (f *follower) State() State {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state
}

func (f *follower) update(change func(*State)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.state)
}

// serveUntil sets when requests begin to fail. Calls must not overlap.
func (f *follower) serveUntil(deadline time.Time) {
	if deadline.Equal(f.State().ServesUntil) {
		return
	}
	f.path.ServeUntil(deadline)
	f.update(func(s *State) {
		if s.ServesUntil = deadline; f.lapse != nil {
			f.lapse.Stop()
		}
		f.lapse = time.AfterFunc(time.Until(deadline), f.logLapse)
	})
	f.logLapse()
}

func (f *follower) logLapse() {
	f.mu.Lock()
	defer f.mu.Unlock()
	was := f.refusing
	switch f.refusing = f.state.Refusing(); {
	case f.refusing && !was:
		f.log.Error("refusing requests: nothing vouches for the plan in force")
	case was && !f.refusing:
		f.log.Info("serving again")
	}
}

// entitled reports whether the proxy may serve now.
func (f *follower) entitled() bool { return !f.State().Refusing() }

// compile returns nil for a plan that has no table.
func (f *follower) compile(p *plan.Plan) (*plan.View, error) {
	if !p.Routing.Exists() {
		return nil, nil
	}
	return plan.Compile(p, f.State().View, f.newest.Load())
}

// take starts routing by p, whose view compile gave.
func (f *follower) take(p *plan.Plan, view *plan.View) {
	before := f.State()
	if before.Plan != nil && before.Plan.Generation == p.Generation {
		return
	}
	if view != nil {
		f.learn(view)
		f.draining = f.path.Apply(view)
	} else {
		view, f.member.Drained = before.View, p.Generation
	}
	turnover := before.turnoverAfter(view)
	f.update(func(s *State) { s.Plan, s.View, s.Turnover = p, view, turnover })
	f.logChange(before.Plan, p)
}

// drained must be called when draining closes.
func (f *follower) drained() {
	f.draining = nil
	f.takeNews() // whatever was reported while draining must not arrive after the barrier
	f.member.Drained = f.State().Plan.Generation
}

func (f *follower) logChange(before, after *plan.Plan) {
	if before == nil {
		before = &plan.Plan{}
	}
	if after.Routing != before.Routing {
		f.log.Info("routing document in force", zap.Int64("revision", after.Routing.Revision), zap.Int64("plan", after.Generation.Number))
	}
	f.logReshard(before.Reshard, after.Reshard)
	switch r := after.Rejection; {
	case r == nil || before.Rejection != nil && *r == *before.Rejection:
	case r.Source.Revision == 0:
		f.log.Warn("waiting for a routing document", zap.String("cause", r.Cause), zap.Int64("revision_in_force", after.Routing.Revision))
	default:
		f.log.Error("routing document rejected", zap.Int64("revision", r.Source.Revision), zap.String("cause", r.Cause),
			zap.Int64("revision_in_force", after.Routing.Revision))
	}
}

func (f *follower) logReshard(before, after *plan.Reshard) {
	switch {
	case after == nil && before != nil:
		f.log.Info("reshard over")
	case after == nil:
	case before == nil || before.Phase != after.Phase:
		f.log.Info("reshard", zap.String("phase", string(after.Phase)), zap.Int64("to_revision", after.To), zap.Strings("abandoned", after.Abandoned))
	case after.GivenUp && !before.GivenUp:
		f.log.Warn("purge abandoned; the old servers keep their leftovers")
	case len(after.Abandoned) > len(before.Abandoned):
		f.log.Warn("servers abandoned; keys that have not moved stay on them, unread", zap.Strings("addresses", after.Abandoned))
	}
}
