package replica

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// sweepWork is what one sweep does: it empties servers, or else copies keys.
type sweepWork struct {
	clean, refill []routing.Place
	sync          []*routing.Pool
}

// workOf returns what a plan leaves to a sweep. table is the plan's, and may be nil.
func workOf(p *plan.Plan, table *routing.Table) (w sweepWork) {
	for _, pool := range table.ReplicatedPools() {
		probed := true
		for i, state := range p.Replication.Service(pool).States {
			switch place := (routing.Place{Pool: pool, Server: i}); {
			case p.Replication.Unprobed(place.ID()):
				probed = false
			case state == plan.Cleaning && !skipped(p, place.ID()):
				w.clean = append(w.clean, place)
			case state == plan.Refilling && !skipped(p, place.ID()):
				w.refill = append(w.refill, place)
			}
		}
		// A reshard may change the primaries before a sweep has stopped.
		if slices.Contains(p.Replication.Unsynced, pool.Name) && probed && p.Reshard == nil {
			w.sync = append(w.sync, pool)
		}
	}
	if len(w.clean) > 0 {
		return sweepWork{clean: w.clean}
	}
	return w
}

func (w sweepWork) equal(other sweepWork) bool {
	sameStore := func(a, b routing.Place) bool { return a.ID() == b.ID() }
	samePool := func(a, b *routing.Pool) bool { return a.Name == b.Name }
	return slices.EqualFunc(w.clean, other.clean, sameStore) && slices.EqualFunc(w.refill, other.refill, sameStore) && slices.EqualFunc(w.sync, other.sync, samePool)
}

// A Sweep is the decisions of one sweep. It does no I/O.
type Sweep struct {
	// Clean has the servers to empty.
	Clean []routing.Place
	// Sources has those whose keys are to be listed, and copied.
	Sources []*Source
}

// A Source is a server that may be the primary of keys that another needs.
type Source struct {
	routing.Place
	// Over is the most that a fill from it may replace.
	Over store.Outcome

	service plan.Service
	targets []bool // as in the pool
}

// NewSweep returns the work that a view's plan asks of its monitor.
func NewSweep(view *plan.View) Sweep {
	work := workOf(view.Plan, view.Table)
	sweep := Sweep{Clean: work.clean}
	for _, pool := range view.Table.ReplicatedPools() {
		service, over := view.Plan.Replication.Service(pool), store.Pending
		unsynced, targets := slices.Contains(work.sync, pool), make([]bool, len(pool.Servers))
		if unsynced {
			over = store.Found
		}
		for i, state := range service.States {
			targets[i] = unsynced && state.Fresh() || slices.Contains(work.refill, routing.Place{Pool: pool, Server: i})
		}
		for i, state := range service.States {
			needed := false
			for target, wanted := range targets {
				needed = needed || wanted && pool.Replication.MayShare(i, target)
			}
			if needed && state.Fresh() {
				sweep.Sources = append(sweep.Sources, &Source{routing.Place{Pool: pool, Server: i}, over, service, targets})
			}
		}
	}
	return sweep
}

// Sort takes keys that were found on the source, and returns those to copy to each
// server of the pool. Only a key's primary may give it: a follower can be behind a
// write that has already been to the target.
func (s *Source) Sort(keys [][]byte) [][][]byte {
	batches := make([][][]byte, len(s.Pool.Servers))
	var holders []int
	for _, key := range keys {
		if holders = s.Pool.Holders(holders, key); s.service.Primary(holders) != s.Server {
			continue
		}
		for _, i := range holders {
			if i != s.Server && s.targets[i] {
				batches[i] = append(batches[i], key)
			}
		}
	}
	return batches
}
