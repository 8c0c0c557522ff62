package hotkey

import (
	"cmp"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

var (
	keysMetric       = stats.Gauge("hotkeys", "Hot and pinned keys in the plan in force.", "pool")
	copiesMetric     = stats.Gauge("hotkey_copies", "Copies of hot keys that are being read.", "pool")
	promotionsMetric = stats.Counter("hotkey_promotions_total", "Times a key began to be read from copies.", "pool")
	demotionsMetric  = stats.Counter("hotkey_demotions_total", "Times a key ceased to be read from copies.", "pool")
)

// counters follow the hot keys from plan to plan.
type counters struct {
	mu     sync.Mutex
	copied map[Name]bool // the keys that are read from copies
	pools  map[string]*poolCounters
}

type poolCounters struct{ keys, copies, promotions, demotions int }

func (c *counters) follow(view *plan.View) {
	c.mu.Lock()
	defer c.mu.Unlock()
	pools, copied := map[string]*poolCounters{}, map[Name]bool{}
	for _, pool := range view.Table.Pools {
		was := cmp.Or(c.pools[pool.Name], &poolCounters{})
		pools[pool.Name] = &poolCounters{promotions: was.promotions, demotions: was.demotions}
	}
	// A key may outlast its pool by a plan or two.
	of := func(pool string) *poolCounters { return cmp.Or(pools[pool], &poolCounters{}) }
	for _, key := range view.Plan.HotKeys {
		pool, name, active := of(key.Pool), NameOf(&key), len(key.ActiveServers())
		pool.keys++
		pool.copies += active
		if copied[name] = active > 0; copied[name] && !c.copied[name] {
			pool.promotions++
		}
	}
	for name, was := range c.copied {
		if was && !copied[name] {
			of(name.Pool).demotions++
		}
	}
	c.pools, c.copied = pools, copied
}

func (c *counters) report(sheet *stats.Sheet) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, pool := range c.pools {
		sheet.Add(keysMetric, float64(pool.keys), name)
		sheet.Add(copiesMetric, float64(pool.copies), name)
		sheet.Add(promotionsMetric, float64(pool.promotions), name)
		sheet.Add(demotionsMetric, float64(pool.demotions), name)
	}
}
