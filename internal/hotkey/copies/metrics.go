package copies

import "github.com/cacheproxy/cacheproxy/internal/platform/stats"

var (
	hitsMetric                = stats.Counter("hotkey_copy_hits_total", "Look-ups that a copy of a hot key answered.", "pool")
	fillsMetric               = stats.Counter("hotkey_copy_fills_total", "Replies read from a hot key's owner and offered to a copy.", "pool")
	invalidationsMetric       = stats.Counter("hotkey_invalidations_total", "Attempts to clear a copy after a write.", "pool")
	failedInvalidationsMetric = stats.Counter("hotkey_invalidation_failures_total", "Copies that a write could not clear at once, so that it had to wait.", "pool")
	coalescedMetric           = stats.Counter("hotkey_coalesced_reads_total", "Reads of a hot key that shared another's backend request.", "pool")
)

type counters struct {
	hits, fills, invalidations, failedInvalidations, coalesced uint64
}

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for pool, state := range f.pools {
		c := &state.counters
		sheet.Add(hitsMetric, float64(c.hits), pool)
		sheet.Add(fillsMetric, float64(c.fills), pool)
		sheet.Add(invalidationsMetric, float64(c.invalidations), pool)
		sheet.Add(failedInvalidationsMetric, float64(c.failedInvalidations), pool)
		sheet.Add(coalescedMetric, float64(c.coalesced), pool)
	}
}
