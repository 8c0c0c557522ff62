package top

import (
	"slices"
	"strconv"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var (
	requestsMetric = stats.Counter("prefix_requests_total", "Keys that clients named under a prefix of the routing document; estimated from a sample.", "pool", "prefix")
	hitsMetric     = stats.Counter("prefix_hits_total", "Values found under such a prefix; estimated.", "pool", "prefix")
	missesMetric   = stats.Counter("prefix_misses_total", "Values missing under such a prefix; estimated.", "pool", "prefix")
	errorsMetric   = stats.Counter("prefix_errors_total", "Keys under such a prefix whose request failed; estimated.", "pool", "prefix")
	bytesMetric    = stats.Counter("prefix_bytes_total", "Bytes of each request and reply under such a prefix; estimated.", "pool", "prefix", "direction")
	secondsMetric  = stats.Counter("prefix_seconds_total", "Time that those keys waited for their replies; estimated. Divide by the requests for the mean.", "pool", "prefix")
)

// named counts, since the start, under the prefixes that the routing document names.
type named struct {
	wanted atomic.Pointer[routing.Table]
	table  *routing.Table
	totals map[string]map[string]*total // by prefix, then by pool
}

type total struct {
	Load
	seconds float64
}

// follow starts the series of a new table at zero, and ends those that it lacks.
func (n *named) follow() {
	table := n.wanted.Load()
	if table == n.table {
		return
	}
	totals := map[string]map[string]*total{}
	for _, name := range table.NamedPrefixes() {
		if totals[name.Prefix] == nil {
			totals[name.Prefix] = map[string]*total{}
		}
		totals[name.Prefix][name.Pool] = &total{}
	}
	for prefix, byPool := range totals {
		for pool, before := range n.totals[prefix] {
			if table.Pool(pool) != nil {
				byPool[pool] = before
			}
		}
	}
	n.table, n.totals = table, totals
}

func (n *named) add(seen *stage.Sighting, load Load) {
	pool, counted := seen.Pool.Declared(), make([]*total, 0, 4)
	seen.Home.PrefixesOf(seen.Key(), func(prefix []byte) {
		byPool := n.totals[string(prefix)]
		if byPool == nil {
			return // it was routed by another table
		}
		if byPool[pool] == nil {
			byPool[pool] = &total{}
		}
		if sum := byPool[pool]; !slices.Contains(counted, sum) {
			sum.add(load)
			sum.seconds += load.Latency * load.Requests
			counted = append(counted, sum)
		}
	})
}

// Metrics adds the named prefixes to a scrape.
func (t *Tracker) Metrics(sheet *stats.Sheet) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.harvest(time.Now())
	for prefix, byPool := range t.named.totals {
		if !utf8.ValidString(prefix) {
			prefix = strconv.Quote(prefix)
		}
		for pool, sum := range byPool {
			sheet.Add(requestsMetric, sum.Requests, pool, prefix)
			sheet.Add(hitsMetric, sum.Hits, pool, prefix)
			sheet.Add(missesMetric, sum.Misses, pool, prefix)
			sheet.Add(errorsMetric, sum.Errors, pool, prefix)
			sheet.Add(bytesMetric, sum.Sent, pool, prefix, "request")
			sheet.Add(bytesMetric, sum.Received, pool, prefix, "reply")
			sheet.Add(secondsMetric, sum.seconds, pool, prefix)
		}
	}
}
