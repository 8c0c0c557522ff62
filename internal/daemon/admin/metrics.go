package admin

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

var (
	droppedLogLines = stats.Counter("log_lines_dropped_total", "Log lines left out by the rate limit.")
	keyShare        = stats.Gauge("server_key_share", "The part of its pool's key space that a server owns, from 0 to 1.", "pool", "server")
)

// collector reports from memory, so a scrape never waits for etcd.
type collector struct {
	Options
	layouts *layouts
}

// Describe lists nothing, because the series follow the plan.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	sheet := stats.NewSheet()
	sheet.Add(droppedLogLines, float64(c.DroppedLogLines()))
	if view := c.View(); view != nil {
		layouts := c.layouts.of(view.Table)
		for _, pool := range view.Table.DeclaredPools() {
			for i, share := range layouts[pool.Name].Shares {
				sheet.Add(keyShare, share, pool.Name, pool.Servers[i].Name)
			}
		}
	}
	sheet.Collect(out)
}

// layouts remembers those of the last table, since each takes a pass over a ring.
type layouts struct {
	mu     sync.Mutex
	table  *routing.Table
	byPool map[string]placement.Layout // replaced, never changed
}

func (l *layouts) of(table *routing.Table) map[string]placement.Layout {
	l.mu.Lock()
	defer l.mu.Unlock()
	if table != l.table {
		l.table, l.byPool = table, map[string]placement.Layout{}
		for _, pool := range table.DeclaredPools() {
			l.byPool[pool.Name] = pool.Layout()
		}
	}
	return l.byPool
}
