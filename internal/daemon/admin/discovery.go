package admin

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

var (
	discoveryHeld    = stats.Gauge("discovery_held", "1 on the leader while an answer from DNS would drop over half of a pool, and waits for an operator.", "pool")
	discoveryFailing = stats.Gauge("discovery_failing", "1 on the leader while a pool does not follow DNS for another cause, such as a failed look-up.", "pool")
)

func collectDiscovery(sheet *stats.Sheet, reports []plan.DiscoveryReport) {
	for _, r := range reports {
		var held, failing float64
		if r.Held != "" {
			held = 1
		} else if r.Problem != "" {
			failing = 1
		}
		sheet.Add(discoveryHeld, held, r.Pool)
		sheet.Add(discoveryFailing, failing, r.Pool)
	}
}

// DescribeDiscovery returns the leader's reports.
func DescribeDiscovery(survey fleet.Survey) []plan.DiscoveryReport {
	if i := slices.IndexFunc(survey.Members, func(m plan.Member) bool { return m.ID == survey.Leader }); i >= 0 {
		return survey.Members[i].Discovery
	}
	return nil
}

func describeDiscoveryWait(survey fleet.Survey) string {
	if len(DescribeDiscovery(survey)) == 0 || survey.Plan != nil && survey.Plan.Handled(survey.Document) {
		return ""
	}
	return leader.AwaitsDiscovery(leader.Parse(survey.Document).Table)
}
