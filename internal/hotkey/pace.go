package hotkey

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// reportSpacing is the mean time between two reports of a whole fleet, when all have news.
	reportSpacing = 4 * time.Millisecond
	// promptFleet is the largest fleet whose reports are no burden.
	promptFleet = 32
)

// reportWait spreads a large fleet's reports over time. A key that goes viral does so
// on every proxy at once, and the first few reports show the leader that it is hot. The
// rest would hold up the barrier that spreads it, so they go with that barrier's writes.
func reportWait(reports []plan.Report, view *plan.View, proxies int) time.Duration {
	if proxies <= promptFleet || slices.ContainsFunc(reports, func(r plan.Report) bool { return provesNewHotKey(r, view) }) {
		return 0
	}
	return rand.N(time.Duration(proxies) * reportSpacing)
}

// provesNewHotKey reports whether this proxy alone gives a key that the plan lacks the
// rate of a hot one. It may be the only proxy to see that key.
func provesNewHotKey(report plan.Report, view *plan.View) bool {
	whole := thresholdFor(view.Table.Pool(report.Pool), report.Total, 1, false)
	return slices.ContainsFunc(report.Keys, func(key plan.KeyLoad) bool {
		return whole.score(key.Load) >= 1 && !slices.ContainsFunc(view.Plan.HotKeys, func(hot plan.HotKey) bool {
			return hot.Pool == report.Pool && bytes.Equal(hot.Key, key.Key)
		})
	})
}
