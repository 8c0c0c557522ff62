package admin

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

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
		for _, pool := range table.Pools {
			l.byPool[pool.Name] = pool.Layout()
		}
	}
	return l.byPool
}
