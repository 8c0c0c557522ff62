package leader

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// homesIn returns the pools of a table, which may be nil, that listeners lead or have led to, sorted.
func homesIn(table *routing.Table, earlier []string, members []plan.Member) []string {
	if table == nil {
		return nil
	}
	homes := slices.DeleteFunc(slices.Clone(earlier), func(name string) bool {
		_, _, dropped := table.DroppedDatabase(name) // its keys are still on the servers
		return table.Pool(name) == nil && !dropped
	})
	for i := range members {
		for _, need := range members[i].Needs {
			if pool := table.Pool(need.Pool); pool != nil && pool.Protocol == need.Protocol && !slices.Contains(homes, need.Pool) {
				homes = append(homes, need.Pool)
			}
		}
	}
	for _, pool := range table.Pools {
		if pool.Number > 0 && slices.Contains(homes, pool.Declared()) {
			homes = append(homes, pool.Name)
		}
	}
	slices.Sort(homes)
	return slices.Compact(homes)
}

// rememberHomes has an edit move a pool's keys even while all of its proxies are down.
func rememberHomes(d *feature.Draft) bool {
	table := d.TableOf(d.Next.Routing)
	homes := homesIn(table, d.Next.Homes, d.Members)
	if table == nil || slices.Equal(homes, d.Next.Homes) {
		return false
	}
	d.Next.Homes = homes
	return true
}

// noteLeftovers follows the steps, and lists the servers on which an edit finds or leaves old keys.
func (in *Input) noteLeftovers(d *feature.Draft) {
	if d.Table == nil {
		return
	}
	next, switches := d.Next, d.Next.Routing != d.Plan.Routing
	if d.Plan.Reshard == nil && (next.Reshard != nil || switches) && in.Findings != nil {
		inspection := in.Findings.Inspection
		next.Leftovers = slices.DeleteFunc(slices.Clone(next.Leftovers), func(id routing.ServerID) bool {
			return slices.Contains(inspection.Unstamped, id) && len(d.Table.PlacesOf(id)) == 0 && len(in.Newest.Table.PlacesOf(id)) > 0
		})
		next.Leftovers = plan.WithLeftovers(next.Leftovers, inspection.Clones...)
	}
	swaps := func(p *routing.Pool) bool { return p.Reshard.Mode == routing.ReshardSwap }
	if table := d.TableOf(next.Routing); switches && slices.ContainsFunc(table.Pools, swaps) {
		if change, err := diff.Tables(d.Table, table, d.Homes); err == nil {
			next.Leftovers = plan.WithLeftovers(next.Leftovers, change.Stores(sheds)...)
		}
	}
}

func sheds(n *diff.Node) bool { return n.Sheds }
