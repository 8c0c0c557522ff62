package leader

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// noteLeftovers follows the other steps, and lists the servers on which they leave keys behind.
func noteLeftovers(in *Input, next *plan.Plan) {
	if in.InForce.Table == nil {
		return
	}
	before, after := in.Plan.Reshard, next.Reshard
	begins, switches := before == nil && after != nil, next.Routing != in.Plan.Routing
	if before == nil && (begins || switches) && in.Findings != nil {
		inspection := in.Findings.Inspection
		next.Leftovers = slices.DeleteFunc(slices.Clone(next.Leftovers), func(id routing.ServerID) bool {
			return slices.Contains(inspection.Unstamped, id) && len(in.InForce.Table.PlacesOf(id)) == 0 && len(in.Newest.Table.PlacesOf(id)) > 0
		})
		next.Leftovers = plan.WithLeftovers(next.Leftovers, inspection.Clones...)
	}
	note := func(from, to plan.Document, homes []string, left func(*diff.Node) bool) {
		if change, err := diff.Tables(in.tableOf(from), in.tableOf(to), homes); err == nil {
			next.Leftovers = plan.WithLeftovers(next.Leftovers, change.Stores(left)...)
		}
	}
	switch {
	case switches && !slices.ContainsFunc(in.tableOf(next.Routing).Pools, func(p *routing.Pool) bool { return p.Reshard.Mode == routing.ReshardSwap }):
	case switches:
		note(in.Plan.Routing, next.Routing, in.homes(), func(n *diff.Node) bool { return n.Sheds })
	case before == nil || after != nil || before.Phase == plan.PhaseChecking:
	case before.Switched():
		note(before.Other, next.Routing, before.Homes, func(n *diff.Node) bool { return n.Source && (before.SkipsSource(n) || !in.tidied(n.ID)) })
	default:
		note(next.Routing, before.Other, before.Homes, func(n *diff.Node) bool { return n.Destination && !in.tidied(n.ID) })
	}
}

// tidied reports whether the sweep that ends the reshard has removed its leftovers from a server.
func (in *Input) tidied(id routing.ServerID) bool {
	r := in.Plan.Reshard
	return !r.Coming() && slices.ContainsFunc(in.Members, func(m plan.Member) bool {
		return m.Reshard.Done && m.Reshard.Sweep == r.Sweep.ID && !slices.Contains(m.Reshard.Unclean, id)
	})
}
