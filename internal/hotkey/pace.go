package hotkey

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// When all proxies have news, the fleet makes one report in each newKeySpacing
	// of a key that the plan lacks, and one in each reportSpacing of anything else.
	newKeySpacing = 3 * time.Millisecond
	reportSpacing = 12 * time.Millisecond
	// promptFleet is the largest fleet whose reports are no burden.
	promptFleet = 32
)

// reportWait spreads a large fleet's reports over time. A key that goes viral does so
// on every proxy at once, and the first few reports show the leader that it is hot. The
// rest would hold up the barrier that spreads it, so they go with that barrier's writes.
// turn is the proxy's own place in that time, from 0 to 1.
func reportWait(reports []plan.Report, view *plan.View, proxies int, turn float64) time.Duration {
	if proxies <= promptFleet {
		return 0
	}
	spacing := reportSpacing
	for _, report := range reports {
		whole := thresholdFor(view.Table.Pool(report.Pool), report.Total, 1, false)
		for _, key := range report.Keys {
			switch listed := func(hot plan.HotKey) bool { return hot.Pool == report.Pool && bytes.Equal(hot.Key, key.Key) }; {
			case slices.ContainsFunc(view.Plan.HotKeys, listed):
			case whole.score(key.Load) >= 1:
				return 0 // this proxy alone makes it hot, and may be the only one to see it
			default:
				spacing = newKeySpacing
			}
		}
	}
	return time.Duration(turn * float64(proxies) * float64(spacing))
}
