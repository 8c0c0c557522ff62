package fleet

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Follower hands plans to the data path and notes when each has drained. The
// node's main goroutine drives it; any may read or update its State.
type Follower struct {
	Path   DataPath
	Log    *zap.Logger
	Stamps stamp.Fleet
	Links  stamp.Links

	// Member is this proxy's record, for the node to publish.
	Member plan.Member
	// Draining closes when the newest plan has drained. The node then calls Drained.
	Draining <-chan struct{}
	// News says that something was reported. The node then calls TakeNews.
	News wakeup.Signal

	steps []feature.Step
	// built has the table that this proxy last built as leader, so that it builds none twice.
	built atomic.Pointer[plan.View]

	mu        sync.Mutex
	state     State
	reported  plan.Member
	newsDue   *time.Timer // nil unless a report is waiting
	newsDueAt time.Time
	known     knownServers
	expiry    *time.Timer // of state.ServesUntil
	refusing  bool        // as last logged
}

// NewFollower returns a follower with no plan.
func NewFollower(o Options, stamps stamp.Fleet) *Follower {
	return &Follower{
		Path: o.Path, Log: o.Log, Stamps: stamps, Links: stamp.Links{Scope: pool.OrUnscoped(o.Scope), Topology: o.Path.Topology},
		Member: o.Self, steps: o.Steps, News: wakeup.New(), state: State{ID: o.Self.ID, Proxies: 1},
	}
}

// Report implements Node.
func (f *Follower) Report(edit func(*plan.Member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit(&f.reported)
	f.News.Send()
}

// ReportWithin implements Node. The earliest time that is asked for holds.
func (f *Follower) ReportWithin(wait time.Duration, edit func(*plan.Member)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	edit(&f.reported)
	if due := time.Now().Add(wait); f.newsDue == nil || due.Before(f.newsDueAt) {
		if f.newsDue != nil {
			f.newsDue.Stop()
		}
		f.newsDue, f.newsDueAt = time.AfterFunc(wait, f.News.Send), due
	}
}

// Reconsider implements Node. Over etcd the leader waits for its next check instead.
func (f *Follower) Reconsider() { f.News.Send() }

// TakeNews brings Member up to date with what has been reported.
func (f *Follower) TakeNews() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.Member.FeatureReports = f.reported.FeatureReports
	if f.newsDue != nil {
		f.newsDue.Stop()
		f.newsDue = nil
	}
}

// State implements Node.
func (f *Follower) State() State {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.state
}

// Update edits the State.
func (f *Follower) Update(change func(*State)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.state)
}

// ServeUntil sets when requests begin to fail. Calls must not overlap.
func (f *Follower) ServeUntil(deadline time.Time) {
	if deadline.Equal(f.State().ServesUntil) {
		return
	}
	f.Path.ServeUntil(deadline)
	f.Update(func(s *State) {
		if s.ServesUntil = deadline; f.expiry != nil {
			f.expiry.Stop()
		}
		f.expiry = time.AfterFunc(time.Until(deadline), f.logRefusing)
	})
	f.logRefusing()
}

func (f *Follower) logRefusing() {
	f.mu.Lock()
	defer f.mu.Unlock()
	was := f.refusing
	switch f.refusing = f.state.Refusing(); {
	case f.refusing && !was:
		f.Log.Error("refusing requests: neither etcd nor the servers confirm the plan in force")
	case was && !f.refusing:
		f.Log.Info("serving again")
	}
}

// MayServe reports whether the proxy may serve now.
func (f *Follower) MayServe() bool { return !f.State().Refusing() }

// Compile returns the view of p, or nil for a plan that has no table.
func (f *Follower) Compile(p *plan.Plan) (*plan.View, error) {
	if !p.Routing.Exists() {
		return nil, nil
	}
	return plan.Compile(p, f.State().View, f.built.Load())
}

// Adopt starts routing by p, whose view Compile gave.
func (f *Follower) Adopt(p *plan.Plan, view *plan.View) {
	before := f.State()
	if before.Plan != nil && before.Plan.Generation == p.Generation {
		return
	}
	if view != nil {
		f.Learn(view)
		f.Draining = f.Path.Apply(view)
	} else {
		view, f.Member.Drained = before.View, p.Generation
	}
	f.Update(func(s *State) { s.Plan, s.View = p, view })
	f.logChange(before.Plan, p)
}

// Drained records that the newest plan has drained.
func (f *Follower) Drained() {
	f.Draining = nil
	f.TakeNews() // whatever was reported while draining must not arrive after the barrier
	f.Member.Drained = f.State().Plan.Generation
}

func (f *Follower) logChange(before, after *plan.Plan) {
	if before == nil {
		before = &plan.Plan{}
	}
	if after.Routing != before.Routing {
		f.Log.Info("routing document in force", zap.Int64("revision", after.Routing.Revision), zap.Int64("plan", after.Generation.Number))
	}
	switch r := after.Rejection; {
	case r == nil || before.Rejection != nil && *r == *before.Rejection:
	case r.Source.Revision == 0:
		f.Log.Warn("waiting for a routing document", zap.String("cause", r.Cause), zap.Int64("revision_in_force", after.Routing.Revision))
	default:
		f.Log.Error("routing document rejected", zap.Int64("revision", r.Source.Revision), zap.String("cause", r.Cause),
			zap.Int64("revision_in_force", after.Routing.Revision))
	}
}

// maxFormerWitnesses bounds the servers that a proxy can still stamp after they have left the table.
const maxFormerWitnesses = 64

// knownServers are those that a proxy can stamp: the servers of its plan, and the
// witnesses of earlier ones, which a vanished proxy may still be asking.
type knownServers struct {
	tables    [3]*routing.Table
	servers   stamp.Servers // replaced, never changed
	witnesses []routing.Location
}

// Learn makes a view's servers known. Adopt does so too.
func (f *Follower) Learn(view *plan.View) {
	f.mu.Lock()
	defer f.mu.Unlock()
	k, tables := &f.known, [3]*routing.Table{view.Table}
	if view.Change != nil {
		tables[1], tables[2] = view.Change.Old, view.Change.New
	}
	k.witnesses = slices.DeleteFunc(k.witnesses, func(at routing.Location) bool { return slices.Contains(view.Plan.Witnesses, at) })
	k.witnesses = append(k.witnesses[max(0, len(k.witnesses)-maxFormerWitnesses):], view.Plan.Witnesses...)
	if tables == k.tables {
		return
	}
	servers := f.Links.To(tables[:]...)
	for _, at := range k.witnesses {
		if servers[at] == nil && k.servers[at] != nil {
			servers[at] = k.servers[at]
		}
	}
	k.tables, k.servers = tables, servers
}

// Servers returns those that this proxy can stamp.
func (f *Follower) Servers() stamp.Servers {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.known.servers
}
