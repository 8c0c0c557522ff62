package admin

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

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
