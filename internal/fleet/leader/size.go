package leader

import (
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// etcd takes requests of up to 1,536 KiB, and the parts of a plan, each within
// its own bound, can add up to more. What these leave is for the steps that
// cannot be given up, such as a rejection.
const (
	// softSizeLimit bounds a plan that grows for anything of less than high priority.
	softSizeLimit = 1504 << 10
	// hardSizeLimit bounds one that grows at all.
	hardSizeLimit = 1516 << 10
)

// fits reports whether the next plan is small enough, or no larger than the published one.
func fits(d *feature.Draft) bool {
	limit := hardSizeLimit
	if d.HasRoom(feature.Medium) {
		limit = softSizeLimit
	}
	size := len(plan.Encode(d.Next))
	return size <= limit || size <= len(plan.Encode(d.Plan))
}
