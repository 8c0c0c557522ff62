package rollout

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Zones returns those of a pool's servers, in order.
func Zones(pool *routing.Pool) (zones []string) {
	for _, server := range pool.Servers {
		if server.Zone != "" {
			zones = append(zones, server.Zone)
		}
	}
	slices.Sort(zones)
	return slices.Compact(zones)
}

// ZoneNote says what a pool's zones will not do, though one might expect it, or is empty.
func ZoneNote(pool *routing.Pool) string {
	switch zones := Zones(pool); {
	case pool.Replication == nil:
	case len(zones) == 1:
		return fmt.Sprintf("pool %q has all its servers in zone %s, so it would not outlive that zone", pool.Name, zones[0])
	case len(zones) > pool.Replication.Factor:
		return fmt.Sprintf("pool %q keeps each key in only %d of the zones %s, so some reads must leave their zone",
			pool.Name, pool.Replication.Factor, strings.Join(zones, ", "))
	}
	return ""
}

func factorOf(pool *routing.Pool) int {
	if pool.Replication == nil {
		return 1
	}
	return pool.Replication.Factor
}
