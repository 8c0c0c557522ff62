// Package nearcache answers repeatable reads of hot keys from the proxy's memory.
//
// # Freshness
//
//   - A write through this process, on any event loop and through any pool, clears
//     the keys within its reach before it is answered, whatever its outcome. A reply
//     to a read that was sent before then is not kept.
//   - Any other write goes unseen for at most ttl, counted from before the read
//     was sent. So does eviction, or the expiry of a single hash field.
//   - A reply does not outlive its key's expiry: each fill first asks for it, with
//     PTTL or mg. If the server refuses, nothing is kept. memcached counts whole
//     seconds, so it serves a key's last second or two itself.
//   - A stand-in's reply does not outlive the diversion.
//   - Misses are kept too, unless the pool has a stampede lease, whose waiters
//     must see a value as soon as any proxy sets it. Errors and replies for
//     write-hot or mild keys are never kept.
//   - A key that turns hot is cached once every loop has the plan and its earlier
//     writes have run.
//
// # Bounds
//
// A pool's max_size is for the whole process. Each event loop has an equal share
// and a W-TinyLFU cache of its own, so loops share no lock. The databases that have
// hot keys divide that share equally. An entry counts as
// its request, its reply and 256 bytes. A reply over 1 MiB, or one that does not
// fit in a loop's share, is not kept.
//
// Identical reads wait for one fill. A loop runs up to 1,024 fills a pool, each
// with up to 1,024 waiters and 4 MiB to hand out; other reads go to a server.
package nearcache

import (
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/reach"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var (
	hitsMetric          = stats.Counter("near_cache_hits_total", "Reads answered from the proxy's memory.", "pool")
	missesMetric        = stats.Counter("near_cache_misses_total", "Reads of hot keys that the near cache sent on to a server.", "pool")
	invalidationsMetric = stats.Counter("near_cache_invalidations_total", "Times a write cleared a hot key from the near cache.", "pool")
	bytesMetric         = stats.Gauge("near_cache_bytes", "Bytes in the near cache, as counted against max_size.", "pool")
)

// feature is one event loop's near cache.
type feature struct {
	shared  *Shared
	view    *plan.View
	pools   map[string]*poolCache // those that have a near cache in view
	indexes map[*routing.Pool]*reach.Index[*watch]
}

// poolCache is what one loop keeps of one pool from plan to plan.
type poolCache struct {
	table   *routing.Pool
	watches map[string]*watch // replaced for each plan, never changed
	replies *replyCache

	hits, misses, invalidations uint64
}

// Bind implements stage.Feature.
func (f *feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if view != f.view {
		f.follow(env, view)
	}
	index := f.indexes[pool]
	if index == nil {
		return nil
	}
	s := &cacheStage{Index: index, env: env, next: next, fills: map[stage.Request]*fill{}}
	if s.cache = f.pools[pool.Name]; s.cache != nil {
		s.watches = s.cache.watches
	}
	return s
}

// follow moves all pools to a new plan at once, since one that has left the
// table gets no Bind of its own.
func (f *feature) follow(env stage.Env, view *plan.View) {
	previous := f.pools
	f.pools = map[string]*poolCache{}
	sharers := hotDatabases(view)
	for _, table := range view.Table.Pools {
		if table.NearCache == nil {
			continue
		}
		cache := cmp.Or(previous[table.Name], &poolCache{})
		delete(previous, table.Name)
		capacity := table.NearCache.MaxSize / int(f.shared.loops.Load()) / max(sharers[table.Declared()], 1)
		if cache.table != table || cache.replies.capacity != capacity || endsDiversion(f.view.Plan, view.Plan, table.Name) { // keys may have other owners now
			cache.table = table
			cache.replies = newReplyCache(capacity)
		}
		f.watchHotKeys(env, view.Plan, cache)
		f.pools[table.Name] = cache
	}
	for _, cache := range previous {
		for _, w := range cache.watches {
			w.stop()
		}
	}
	var keys []reach.Key[*watch]
	for _, cache := range f.pools {
		for _, w := range cache.watches {
			keys = append(keys, reach.Key[*watch]{Pool: cache.table, Name: w.hot.Key, State: w})
		}
	}
	f.view, f.indexes = view, reach.Indexes(view.Table, keys)
}

// hotDatabases counts, for each declared pool, the databases that have hot keys.
func hotDatabases(view *plan.View) map[string]int {
	counts, seen := map[string]int{}, map[string]bool{}
	for _, hot := range view.Plan.HotKeys {
		if !seen[hot.Pool] {
			seen[hot.Pool] = true
			counts[view.Table.DeclaredName(hot.Pool)]++
		}
	}
	return counts
}

// endsDiversion reports whether some of a pool's keys leave their stand-ins.
func endsDiversion(before, after *plan.Plan, pool string) bool {
	return slices.ContainsFunc(before.OutagesByName(), func(was plan.Outage) bool {
		if was.Pool != pool || was.Diversion == nil {
			return false
		}
		is := after.Outage(pool, was.Server)
		return is == nil || is.Diversion == nil || is.Diversion.Generation != was.Diversion.Generation
	})
}

func (f *feature) watchHotKeys(env stage.Env, p *plan.Plan, cache *poolCache) {
	watches := map[string]*watch{}
	var begun []*watch
	for _, hot := range p.HotKeys {
		key := string(hot.Key)
		if hot.Pool != cache.table.Name || watches[key] != nil {
			continue
		}
		w := cache.watches[key]
		if w == nil {
			w = f.shared.watch(hot.Pool, key)
			w.cache = cache
			begun = append(begun, w)
		}
		w.hot, watches[key] = hot, w
	}
	for key, w := range cache.watches {
		if watches[key] == nil {
			w.stop()
		}
	}
	cache.watches = watches
	cache.replies.dropStale(env.Now())

	// Writes admitted before these keys were hot raise no version.
	env.AfterOlderPlans(func() {
		for _, w := range begun {
			w.arm()
		}
	})
}

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for name, cache := range f.pools {
		sheet.Add(hitsMetric, float64(cache.hits), name)
		sheet.Add(missesMetric, float64(cache.misses), name)
		sheet.Add(invalidationsMetric, float64(cache.invalidations), name)
		sheet.Add(bytesMetric, float64(cache.replies.entries.WeightedSize()), name)
	}
}
