package leader

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// homes returns the pools of the table in force that listeners lead or have led to, sorted.
func (in *Input) homes() []string {
	if in.Plan == nil {
		return in.homesIn(in.InForce.Table, nil)
	}
	return in.homesIn(in.InForce.Table, in.Plan.Homes)
}

func (in *Input) homesIn(table *routing.Table, earlier []string) []string {
	homes := slices.DeleteFunc(slices.Clone(earlier), func(name string) bool { return table.Pool(name) == nil })
	for i := range in.Members {
		for _, need := range in.Members[i].Needs {
			if pool := table.Pool(need.Pool); pool != nil && pool.Protocol == need.Protocol {
				homes = append(homes, need.Pool)
			}
		}
	}
	slices.Sort(homes)
	return slices.Compact(homes)
}

// rememberHomes has an edit move a pool's keys even while all of its proxies are down.
func rememberHomes(in *Input, next *plan.Plan) bool {
	table := in.tableOf(next.Routing)
	if table == nil {
		return false
	}
	homes := in.homesIn(table, next.Homes)
	if slices.Equal(homes, next.Homes) {
		return false
	}
	next.Homes = homes
	return true
}
