package replica

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// WhyWait says what an edit must wait for, or is empty. It keeps the edit from a server
// that it cannot do without, and from the keys of one that is being refilled.
func WhyWait(r *plan.Replication, change *diff.Change) string {
	for _, node := range change.Nodes {
		if absence := r.Absence(node.ID); absence != nil && absence.State.Written() && node.New.Pool != nil && change.Affects(node.New.Pool.Name) {
			return fmt.Sprintf("%s is being refilled", node.New)
		}
	}
	for _, pool := range change.New.Pools {
		if r.Strands(change.Old, &routing.Table{Pools: []*routing.Pool{pool}}) {
			absent := slices.IndexFunc(r.Service(pool).States, func(state plan.ReplicaState) bool { return state != plan.InService })
			return fmt.Sprintf("%s is out of service, and the new document cannot do without it; bring it back, or remove it",
				routing.Place{Pool: pool, Server: absent})
		}
	}
	return ""
}

// Shortfall is that of a pool's plan.Service, but also counts the servers that are down.
// The fleet keeps those in service if it has no other, or cannot change the plan.
func Shortfall(r *plan.Replication, pool *routing.Pool, down []routing.ServerID) (short, lost float64) {
	seen := plan.Replication{Absences: slices.Clone(r.Absences)}
	for _, id := range down {
		seen.Absences = append(seen.Absences, plan.Absence{Store: id, State: plan.Out})
	}
	return seen.Service(pool).Shortfall()
}
