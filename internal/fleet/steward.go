package fleet

import (
	"context"
	"maps"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// reinspectPause spaces out inspections that no edit calls for.
const reinspectPause = 30 * time.Second

// A steward does a leader's work on the servers, and tells it what they show.
// One goroutine drives it, and calls findings again whenever changed is signalled.
type steward struct {
	*follower
	ctx     context.Context
	keeper  *stamp.Keeper
	changed chan struct{}

	stamped    map[routing.Location]bool
	inspection errand[inspected, *plan.Inspection]
	// absorbed is the inspection that stamped has taken in.
	absorbed  *plan.Inspection
	retriedAt time.Time
	// edit is the pair of documents that novel was worked out for.
	edit  [2]plan.Document
	novel bool
}

// inspected says what an inspection is of.
type inspected struct {
	documents [2]plan.Document
	attempt   int
}

func (f *follower) newSteward(ctx context.Context, interval time.Duration) *steward {
	s := &steward{follower: f, ctx: ctx, changed: make(chan struct{}, 1), stamped: map[routing.Location]bool{}}
	s.keeper = &stamp.Keeper{Fleet: f.stamps, Interval: interval, Entitled: f.entitled, Changed: s.signal, Log: f.log}
	return s
}

func (s *steward) signal() {
	select {
	case s.changed <- struct{}{}:
	default:
	}
}

func (s *steward) keep(view *plan.View, raise bool, fence []plan.Claim) {
	s.keeper.Keep(s.ctx, stamp.Duty{View: view, Servers: s.servers(), Raise: raise, Fence: fence})
}

func (s *steward) findings(in *leader.Input) *leader.Findings {
	found := &leader.Findings{Fleet: string(s.stamps), Epoch: s.keeper.Report(s.stamped), Stamped: s.stamped}
	if in.Plan != nil && in.Plan.Reshard != nil {
		return found
	}
	inForce, next, token := in.InForce.Table, in.Newest.Table, ""
	if in.Plan != nil {
		inForce, token = inForce.Identify(in.Plan.Identities), in.Plan.Token
	}
	if next == nil || in.Plan != nil && in.Plan.Handled(in.Newest.Document) && inForce != nil {
		next = inForce
	}
	if edit := [2]plan.Document{in.InForce.Document, in.Newest.Document}; edit != s.edit {
		s.edit, s.novel = edit, bringsLocations(inForce, next)
	}
	key := s.inspection.key
	if s.novel || key.attempt == 0 {
		key.documents, key.attempt = s.edit, max(key.attempt, 1)
	}
	if s.inspection.done && time.Since(s.retriedAt) > reinspectPause && s.revived() {
		key.attempt, s.retriedAt = key.attempt+1, time.Now()
	}
	if next == nil {
		return found
	}
	found.Inspection, _ = s.inspection.do(s.ctx, key, s.signal, func(context.Context) *plan.Inspection {
		return s.stamps.Inspect(token, inForce, next, s.links.To(inForce, next))
	})
	switch {
	case found.Inspection != nil && found.Inspection != s.absorbed:
		s.absorbed = found.Inspection
		clear(s.stamped)
		maps.Copy(s.stamped, s.absorbed.Writable)
		s.keeper.Report(s.stamped)
	case found.Inspection == nil && !s.novel:
		found.Inspection = &plan.Inspection{} // an edit with no new address need not wait
	}
	return found
}

// revived reports whether a server that the inspection missed has answered since.
func (s *steward) revived() bool {
	for at, writable := range s.absorbed.Writable {
		if !writable && s.stamped[at] {
			return true
		}
	}
	return false
}

func bringsLocations(inForce, next *routing.Table) bool {
	known := map[routing.Location]bool{}
	for _, place := range inForce.Places() {
		known[place.Location()] = true
	}
	for _, place := range next.Places() {
		if !known[place.Location()] {
			return true
		}
	}
	return false
}

// An errand is slow work whose result holds for one key.
type errand[Key comparable, Result any] struct {
	key      Key
	stop     context.CancelFunc
	finished chan Result
	result   Result
	done     bool
}

// do returns the result for key if it is there. Otherwise it sees to it that the
// work is under way, and will call wake.
func (e *errand[Key, Result]) do(ctx context.Context, key Key, wake func(), work func(context.Context) Result) (result Result, done bool) {
	if e.stop == nil || key != e.key {
		if e.stop != nil {
			e.stop()
		}
		finished := make(chan Result, 1)
		*e = errand[Key, Result]{key: key, finished: finished}
		ctx, e.stop = context.WithCancel(ctx)
		go func() {
			finished <- work(ctx)
			wake()
		}()
	}
	select {
	case e.result = <-e.finished:
		e.done = true
	default:
	}
	return e.result, e.done
}
