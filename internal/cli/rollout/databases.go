package rollout

import (
	"context"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// CheckDatabases fails if a server says that it lacks a database which the edit would
// start to use. One that is out of reach passes, and tells the proxies later.
func (p *Preview) CheckDatabases(ctx context.Context) error {
	used := map[routing.Location]bool{}
	for _, place := range p.from.Places() {
		used[place.Location()] = true
	}
	lasts := slices.DeleteFunc(p.to.Places(), func(place routing.Place) bool {
		return place.Pool.Number == 0 || place.Pool.Number < place.Pool.Databases-1 || used[place.Location()] || place.Pool.Unresolved(place.Server)
	})
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	return bulk.Each(lasts, maxAsking, func(place routing.Place) error {
		conn, err := bulk.Connect(ctx, place)
		if err == nil {
			conn.Close()
		} else if pool.NoSuchDatabase(err) {
			return fmt.Errorf("pool %q has databases: %d, but its server %q has no database %d; raise databases in that server's configuration, or lower the pool's",
				place.Pool.Declared(), place.Pool.Databases, bulk.Name(place), place.Pool.Access.Database)
		}
		return nil
	})
}
