package proxy

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
)

var skewMetric = stats.Gauge("load_skew", "Recent requests to a pool's busiest server over the mean for its servers; 1 is even, or idle.", "pool")

// skewWindow is the least time that the skew covers.
const skewWindow = 5 * time.Second

type serverCounts map[pool.Target]uint64

// A skewMeter compares each scrape with an earlier one, so the loops do nothing
// for it in between. The first scrapes cover the time since the start.
type skewMeter struct {
	mu           sync.Mutex
	older, newer serverCounts
	newerAt      time.Time
}

func (m *skewMeter) report(sheet *stats.Sheet, counts serverCounts) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.newerAt) >= skewWindow {
		m.older, m.newer, m.newerAt = m.newer, counts, time.Now()
	}
	type spread struct{ busiest, sum, servers float64 }
	pools := map[string]spread{}
	for target, count := range counts {
		if before := m.older[target]; before <= count { // else it left the table and came back
			count -= before
		}
		s := pools[target.Pool]
		pools[target.Pool] = spread{max(s.busiest, float64(count)), s.sum + float64(count), s.servers + 1}
	}
	for name, s := range pools {
		sheet.Add(skewMetric, max(1, s.busiest*s.servers/max(s.sum, 1)), name)
	}
}
