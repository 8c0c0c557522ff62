package fleet

import (
	"sync"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A follower hands plans to the data path and notes when each has drained. One
// goroutine drives it; any may read or update its State.
type follower struct {
	path DataPath
	log  *zap.Logger

	member plan.Member
	// draining closes when the newest plan has drained, and is nil afterwards.
	draining <-chan struct{}
	// news is signalled when latest may have something that member lacks.
	news chan struct{}

	mu     sync.Mutex
	state  State
	latest plan.Member
}

func newFollower(self plan.Member, path DataPath, log *zap.Logger) *follower {
	return &follower{path: path, log: log, member: self, news: make(chan struct{}, 1), state: State{ID: self.ID, Proxies: 1}}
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
	f.member.Copies, f.member.Doubt = f.latest.Copies, f.latest.Doubt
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

// take starts routing by p. After an error the previous plan stays in force.
func (f *follower) take(p *plan.Plan) error {
	before := f.State()
	if before.Plan != nil && before.Plan.Generation == p.Generation {
		return nil
	}
	view := before.View
	if p.Routing.Exists() {
		var err error
		if view, err = plan.Compile(p, before.View); err != nil {
			return err
		}
		f.draining = f.path.Apply(view)
	} else {
		f.member.Drained = p.Generation
	}
	turnover := before.turnoverAfter(view)
	f.update(func(s *State) { s.Plan, s.View, s.Turnover = p, view, turnover })
	f.logChange(before.Plan, p)
	return nil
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
		f.log.Warn("reshard abandoned; keys that have not moved stay on their old servers, unread")
	case len(after.Abandoned) > len(before.Abandoned):
		f.log.Warn("servers abandoned; keys that have not moved stay on them, unread", zap.Strings("addresses", after.Abandoned))
	}
}
