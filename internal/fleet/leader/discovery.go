package leader

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// AwaitsDiscovery says why a table, which may be nil, must not be offered to Next yet.
func AwaitsDiscovery(table *routing.Table, members []plan.Member) string {
	for _, pool := range table.DiscoveryPools() {
		if outdated := plan.Outdated(members); outdated != nil {
			return "no pool uses discovery while proxy " + outdated.ID + " runs an earlier release; upgrade it"
		}
		if pool.Undiscovered() {
			return fmt.Sprintf("pool %q has no servers from DNS yet", pool.Name)
		}
	}
	return ""
}
