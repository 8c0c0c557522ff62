package leader

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// AwaitsDiscovery says why a table, which may be nil, must not be offered to Next yet.
func AwaitsDiscovery(table *routing.Table) string {
	for _, pool := range table.DiscoveryPools() {
		if pool.Undiscovered() {
			return fmt.Sprintf("pool %q has no servers from DNS yet", pool.Name)
		}
	}
	return ""
}
