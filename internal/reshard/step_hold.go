package reshard

import (
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// maxHold is how long requests are kept waiting for a slow proxy.
	maxHold = 500 * time.Millisecond
	// holdPerMember allows more in a fleet of thousands, whose reports etcd takes one by one.
	holdPerMember = 350 * time.Microsecond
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

// holdBarrier is 0 if maxHold will do.
func (s *step) holdBarrier() time.Duration {
	if limit := min(time.Duration(len(s.Members))*holdPerMember, s.r.HoldLimit); limit > maxHold {
		return limit
	}
	return 0
}

// timeLeft returns what remains of a hold, of the pause after one, or of a freeze.
func timeLeft(p *plan.Plan, now time.Time) time.Duration {
	r := p.Reshard
	if r == nil {
		return 0
	}
	// An earlier leader's clock may have been ahead.
	left := func(wait time.Duration, since time.Time) time.Duration { return wait - now.Sub(since).Abs() }
	switch {
	case r.HoldID != "":
		return left(r.HoldLimit, r.Since)
	case r.Phase == plan.PhaseHold:
		return left(max(maxHold, r.HoldBarrier), r.Since)
	case r.Swept && r.LiftedHolds > 0:
		return left(maxHold<<min(r.LiftedHolds-1, maxDoublings), r.Since)
	case !r.Swept && len(r.Frozen) > 0:
		return left(maxFreeze, r.FrozenSince)
	}
	return 0
}

// readyToHold reports whether the sweep has nothing left to do but its last copies.
func (s *step) readyToHold() bool {
	return s.report.Done && !slices.ContainsFunc(s.report.Dead, func(address string) bool { return !s.r.Skips(address) })
}

// advanceHold goes
//
//	every proxy holds ─▶ the sweep makes its last copies ─▶ switch
//
// or else back to copying.
func (s *step) advanceHold() bool {
	r, ready := s.r, s.readyToHold()
	switch {
	case ready && s.drained && r.HoldID == "":
		r.HoldID = s.Nonce
	case ready && s.drained && s.report.FinishedHold == r.HoldID:
		s.Next.Routing, r.Other, r.Swept = r.Other, s.Next.Routing, false
		s.enter(s.neighbour(1))
	case ready && timeLeft(s.Plan, s.Now) > 0:
		return false
	default:
		if r.LiftedHolds++; ready && r.HoldID != "" && s.report.FinishedHold != r.HoldID {
			r.Overruns++
		}
		if r.Overruns < maxOverruns {
			s.enter(s.neighbour(-1))
		} else {
			s.callOff(fmt.Sprintf("the moving keys change so fast that %d holds of %v were too short to copy them; "+
				"raise the pool's timeout in an edit of its own, or apply again under less load", maxOverruns, r.HoldLimit))
		}
	}
	return true
}
