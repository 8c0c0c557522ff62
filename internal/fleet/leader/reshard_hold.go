package leader

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// maxHold is how long requests are kept waiting for a slow proxy.
	maxHold = 500 * time.Millisecond
	// The pause after a lifted hold starts at maxHold, and doubles this often.
	maxDoublings = 4
	// maxHoldLimit is the longest hold, whatever the pools' timeouts.
	maxHoldLimit = 5 * time.Second
	// maxOverruns is how many holds may prove too short for the last copies.
	maxOverruns = 6
	// maxFreeze is how long the writes of a large key may be held.
	maxFreeze = time.Minute
)

// holdLimit leaves a held request a quarter of its timeout to hear of the next plan.
func holdLimit(change *diff.Change) time.Duration {
	limit := maxHoldLimit
	for _, pool := range change.Old.Pools {
		if change.MovesIn(pool) {
			limit = min(limit, pool.Timeout*3/4)
		}
	}
	return max(limit, maxHold)
}

// Patience returns how long after Now a reshard may need a step that no event
// calls for. It is not positive if there is no such step, or it is due.
func (in *Input) Patience() time.Duration {
	if in.Plan == nil || in.Plan.Reshard == nil {
		return 0
	}
	r := in.Plan.Reshard
	// An earlier leader's clock may have been ahead.
	left := func(wait time.Duration, since time.Time) time.Duration { return wait - in.Now.Sub(since).Abs() }
	switch {
	case r.HoldID != "":
		return left(r.HoldLimit, r.Since)
	case r.Phase == plan.PhaseHold:
		return left(maxHold, r.Since)
	case r.Swept && r.LiftedHolds > 0:
		return left(maxHold<<min(r.LiftedHolds-1, maxDoublings), r.Since)
	case !r.Swept && len(r.Frozen) > 0:
		return left(maxFreeze, r.FrozenSince)
	}
	return 0
}

// advanceHold goes
//
//	every proxy holds ─▶ the sweep makes its last copies ─▶ switch
//
// or else back to copying.
func advanceHold(in *Input, next *plan.Plan, r *plan.Reshard) bool {
	report, _ := in.sweepReport(r)
	ready, drained := isReady(report, r), in.barrierPassed()
	switch {
	case ready && drained && r.HoldID == "":
		r.HoldID = in.Nonce
	case ready && drained && report.FinishedHold == r.HoldID:
		next.Routing, r.Other, r.Swept = r.Other, next.Routing, false
		enter(in, r, neighbour(r, 1))
	case ready && in.Patience() > 0:
		return false
	default:
		if r.LiftedHolds++; ready && r.HoldID != "" && report.FinishedHold != r.HoldID {
			r.Overruns++
		}
		if r.Overruns < maxOverruns {
			enter(in, r, neighbour(r, -1))
		} else {
			callOff(in, next, fmt.Sprintf("the moving keys change so fast that %d holds of %v were too short to copy them; "+
				"raise the pool's timeout in an edit of its own, or apply again under less load", maxOverruns, r.HoldLimit))
		}
	}
	return true
}
