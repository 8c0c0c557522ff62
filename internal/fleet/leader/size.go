package leader

import "github.com/cacheproxy/cacheproxy/internal/plan"

// etcd takes requests of up to 1,536 KiB, and the parts of a plan, each within
// its own bound, can add up to more. What these leave is for the steps that
// cannot be given up, such as a rejection.
const (
	// maxDocumentsSize bounds a plan with only its documents.
	maxDocumentsSize = 1280 << 10
	// maxRoomySize bounds one that takes more hot keys or bequests.
	maxRoomySize = 1504 << 10
	// maxPlanSize bounds one that takes anything more.
	maxPlanSize = 1516 << 10
)

// A thrift says what the next plan does without. Each includes those before it.
type thrift int

const (
	noThrift thrift = iota
	noNewHotKeys
	noNewBequests
	noOutageGrowth // no ejection, writer or diversion
	noNewDocument
)

// fits reports whether next is small enough, or no larger than the published plan.
func (in *Input) fits(next *plan.Plan) bool {
	limit := maxRoomySize
	if in.thrift >= noNewBequests {
		limit = maxPlanSize
	}
	size := len(plan.Encode(next))
	return size <= limit || in.Plan != nil && size <= len(plan.Encode(in.Plan))
}
