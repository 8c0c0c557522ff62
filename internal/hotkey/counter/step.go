package counter

import (
	"reflect"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A proxy that does not know a prefix would take a head for a value. So a prefix goes
// through these steps, with a barrier before each:
//
//	the document has it ─▶ splitting ─▶ folding ─▶ sweep ─▶ folded ─▶ the document lacks it
//
// No request is held at any of them, and the leader may turn back at any time.

// blocks keeps an edit waiting until the counters that it ends are whole.
func blocks(d *feature.Draft, change *diff.Change) bool {
	if !diff.ChangesCounters(change.Old, change.New) {
		return false
	}
	unfolded := plan.Without(diff.EndedCounters(change.Old, change.New), d.Plan.Counters.Folded...)
	return d.Shared || d.HasPeer || len(unfolded) > 0
}

func advance(d *feature.Draft) (changed bool) {
	if d.Table == nil || d.Next.Reshard != nil || d.Plan.Reshard != nil {
		return false // a sweep could miss a key that is moving
	}
	was := d.Plan.Counters
	if d.Next.Routing != d.Plan.Routing {
		kept := diff.CounterPrefixes(d.TableOf(d.Next.Routing))
		return replace(d, plan.Counters{Splitting: among(was.Splitting, kept)})
	}
	var ended []diff.CounterPrefix
	if !d.Next.Handled(d.Newest) {
		newest := d.TableOf(d.Newest)
		if newest != nil && d.HasPeer && diff.ChangesCounters(d.Table, newest) {
			d.Reject("the edit changes split_counters, but another proxy shares these servers, and proxies on routing files " +
				"cannot do that together; use etcd, or stop the others first")
			return true
		}
		if newest != nil {
			ended = diff.EndedCounters(d.Table, newest)
		}
	}
	next := was
	next.Splitting, next.Folded = plan.Without(diff.CounterPrefixes(d.Table), ended...), among(was.Folded, ended)
	if !d.BarrierPassed() {
		next.Splitting = among(next.Splitting, was.Splitting)
	}
	next.Folding = plan.Without(ended, next.Folded...)
	serving := func(m plan.Member) bool { return m.Fault == "" }
	sweeper := slices.IndexFunc(d.Members, func(m plan.Member) bool { return m.ID == was.Sweeper && serving(m) })
	switch {
	case len(next.Folding) == 0 || !slices.Equal(next.Folding, was.Folding):
		next.Sweep, next.Sweeper = "", ""
	case sweeper >= 0 && d.Members[sweeper].Folding == plan.FoldReport{Sweep: was.Sweep, Done: true}:
		next = plan.Counters{Splitting: next.Splitting, Folded: ended}
	case sweeper < 0 && slices.ContainsFunc(d.Members, serving) && d.BarrierPassed() && !d.Shared: // so no split is in flight
		next.Sweep, next.Sweeper = d.Nonce, plan.Sweepers(d.Members)[0]
	}
	return replace(d, next)
}

// among returns those of list that are also in other.
func among(list, other []diff.CounterPrefix) []diff.CounterPrefix {
	return plan.Without(list, plan.Without(list, other...)...)
}

func replace(d *feature.Draft, next plan.Counters) (changed bool) {
	for _, list := range []*[]diff.CounterPrefix{&next.Splitting, &next.Folding, &next.Folded} {
		if len(*list) == 0 {
			*list = nil
		}
	}
	d.Next.Counters = next
	return !reflect.DeepEqual(next, d.Plan.Counters)
}
