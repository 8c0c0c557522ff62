package diff

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A CounterPrefix is one of a pool's split_counters.
type CounterPrefix struct {
	Pool   string `json:"pool"`
	Prefix string `json:"prefix"`
}

// CounterPrefixes returns all of a table's, always in one order.
func CounterPrefixes(table *routing.Table) (all []CounterPrefix) {
	for _, pool := range table.Pools {
		for _, prefix := range pool.Counters.All() {
			all = append(all, CounterPrefix{pool.Name, prefix})
		}
	}
	return all
}

// EndedCounters returns the prefixes whose counters must be whole before an edit: those
// that it removes, or sends to another pool.
func EndedCounters(from, to *routing.Table) []CounterPrefix {
	return slices.DeleteFunc(CounterPrefixes(from), func(c CounterPrefix) bool {
		key := []byte(c.Prefix)
		rerouted := func(was *routing.Pool) bool {
			is := to.Pool(was.Name)
			return is != nil && was.Route(key).Name == c.Pool && is.Route(key).Name != c.Pool
		}
		is := to.Pool(c.Pool)
		return is != nil && slices.Contains(is.Counters.All(), c.Prefix) && !slices.ContainsFunc(from.Pools, rerouted)
	})
}

// ChangesCounters reports whether proxies on the two tables would disagree on which keys may be split.
func ChangesCounters(from, to *routing.Table) bool {
	return len(EndedCounters(from, to)) > 0 || len(EndedCounters(to, from)) > 0
}
