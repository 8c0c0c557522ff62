package simulation

import (
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func TestOutagesOfServersWithSeveralNames(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		explore(t, c, twinScenario(nil), *seeds/5, "edit during an outage", "failover_diverted_requests_total", "cleaned key")

		s := twinScenario(nil)
		s.moves = append(s.moves, move{weight: 4, play: swapStandIns})
		explore(t, c, s, *seeds/8, "failover_diverted_requests_total")
	})
}

func TestOutagesThatGoByNameAreCaught(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		mustBreak(t, c, "no aliases", twinScenario(func(o *plan.Outage, _ *plan.View, _ *routing.Pool) { o.Aliases = nil }))
		mustBreak(t, c, "diverted names by pool", twinScenario(divertApart))

		s := twinScenario(keepGeneration)
		s.moves = append(s.moves, move{weight: 4, play: swapStandIns})
		mustBreak(t, c, "one generation through every edit", s)

		s = twinScenario(nil)
		s.onLead = append(s.onLead, dropRenamed)
		mustBreak(t, c, "a rename ends the outage", s)
	})
}

func divertApart(o *plan.Outage, _ *plan.View, pool *routing.Pool) {
	if o.Diversion != nil {
		choice := *o.Diversion
		choice.Pool, o.Diversion = pool.Name, &choice
	}
}

func keepGeneration(o *plan.Outage, _ *plan.View, _ *routing.Pool) {
	if o.Diversion != nil {
		choice := *o.Diversion
		choice.Pool, choice.Generation, o.Diversion = poolName, o.ID, &choice
	}
}

// swapStandIns keeps a diverted server out, and sends its keys to and fro.
func swapStandIns(w *world) bool {
	view := w.store.newest()
	if view == nil || len(view.Plan.Outages) == 0 {
		return false
	}
	o := view.Plan.Outages[0]
	place, _ := o.Name().In(view.Table)
	if w.serverAt(place.Address()).hung = true; o.Diversion == nil || view.Plan.Routing != w.store.document.Document || !w.oneIn(4) {
		return false
	}
	failover := "failover: {to: next, ttl: 20h}"
	if place.Pool.Failover.Pool == place.Pool {
		failover = "failover: {to: gutter, ttl: 20h}"
	}
	w.store.pool = w.twin(poolName, "s", failover)
	w.renameTwin(failover)
	return true
}

func dropRenamed(_ *world, in *leader.Input) {
	if in.Plan != nil {
		p := *in.Plan
		p.Outages = slices.DeleteFunc(slices.Clone(p.Outages), func(o plan.Outage) bool {
			_, stays := o.Name().In(in.Newest.Table)
			return !stays
		})
		in.Plan = &p
	}
}
