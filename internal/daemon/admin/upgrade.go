package admin

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// maxNamed is how many proxies a sentence names.
const maxNamed = 5

// offDuringUpgrade is what a fleet does without until it is upgraded, whatever its document.
var offDuringUpgrade = []string{
	"moving keys",
	"new routing keys",
	"serving without etcd",
	"failover of a server that several pools list",
	"writes past a copy that can be neither cleared nor retired",
}

// Upgrade is how a fleet stands that has members of an earlier release.
type Upgrade struct {
	// Outdated has their IDs.
	Outdated []string `json:"outdated"`
	// Off is what stays off until they have left.
	Off []string `json:"off,omitempty"`
	// KeptOutBy is what the fleet already uses, so that they cannot join it.
	KeptOutBy []string `json:"kept_out_by,omitempty"`
	// Summary says the same in a sentence.
	Summary string `json:"summary"`
}

// DescribeUpgrade returns nil if no member is outdated.
func DescribeUpgrade(survey fleet.Survey) *Upgrade {
	p, u := survey.Plan, &Upgrade{Outdated: outdatedIn(survey)}
	if p == nil || len(u.Outdated) == 0 {
		return nil
	}
	if p.Upgraded() {
		u.KeptOutBy = leader.InUse(p, leader.Parse(p.Routing).Table)
	}
	if len(u.KeptOutBy) == 0 {
		u.Off = offDuringUpgrade
		u.Summary = fmt.Sprintf("while %s, these stay off: %s.", runEarlierRelease(u.Outdated), strings.Join(u.Off, ", "))
		return u
	}
	u.Summary = fmt.Sprintf("%s, which cannot join a fleet that has: %s.", runEarlierRelease(u.Outdated), strings.Join(u.KeptOutBy, ", "))
	// That release goes on by its last plan, and the fleet has no means to stop it.
	if i := slices.IndexFunc(survey.Members, plan.Member.ServesOutdated); i >= 0 {
		u.Summary += fmt.Sprintf(" Stop proxy %s, which may be serving by an old plan.", survey.Members[i].ID)
	}
	return u
}

// DescribeUpgradeWait says which of a document's features would wait for which members, or is empty.
func DescribeUpgradeWait(survey fleet.Survey, document plan.Document) string {
	outdated := outdatedIn(survey)
	if survey.Plan == nil || len(outdated) == 0 || !leader.HeldBack(survey.Plan, survey.Members) {
		return ""
	}
	change := previewChange(survey, document)
	if change == nil || len(leader.NeedsUpgrade(change)) == 0 {
		return ""
	}
	return fmt.Sprintf("%s, which would not honour: %s", runEarlierRelease(outdated), strings.Join(leader.NeedsUpgrade(change), ", "))
}

func outdatedIn(survey fleet.Survey) (ids []string) {
	for i := range survey.Members {
		if m := &survey.Members[i]; m.Outdated() {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

func runEarlierRelease(ids []string) string {
	switch {
	case len(ids) == 1:
		return "proxy " + ids[0] + " runs an earlier release"
	case len(ids) > maxNamed:
		return fmt.Sprintf("proxies %s and %d more run an earlier release", strings.Join(ids[:maxNamed], ", "), len(ids)-maxNamed)
	}
	return "proxies " + strings.Join(ids, ", ") + " run an earlier release"
}
