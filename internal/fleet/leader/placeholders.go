package leader

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// advanceCalmly is advanceReshard, except that no barrier of a memcached move
// passes while a placeholder may be left. So there is none at the switch, nor once
// a move has been retracted. Package memcachemove has the reasoning.
func advanceCalmly(in *Input, next *plan.Plan) (changed bool) {
	if in.Plan == nil || in.Plan.Reshard == nil {
		return false
	}
	watching, fleet := in.Plan.Stability != (plan.Stability{}), fleetDigest(in.Members)
	failing := slices.IndexFunc(in.Members, func(m plan.Member) bool { return m.Fault == "" && m.FillFailure.Final })
	switch {
	case watching && failing >= 0 && in.Plan.Reshard.Coming() && in.barrierPassed():
		m := &in.Members[failing]
		callOff(in, next, fmt.Sprintf("keys cannot be moved by proxy %s: %s", m.ID, m.FillFailure.Cause))
		changed = true
	case watching && fleet != in.Plan.Stability.Fleet:
		next.Stability, changed = plan.Stability{Fleet: fleet, Changed: true}, true
	case in.Plan.Stability.Changed && in.barrierPassed():
		next.Stability, changed = plan.Stability{Fleet: fleet, Since: in.Now.UTC()}, true
	default:
		wary := *in
		wary.placeholders = watching && !in.calm()
		changed = advanceReshard(&wary, next)
	}
	switch r := next.Reshard; {
	case r == nil || r.Switched():
		next.Stability = plan.Stability{}
	case in.Plan.Reshard.Phase == plan.PhaseAnnounced && r.Phase == plan.PhaseCopying:
		next.Stability = plan.Stability{Fleet: fleet}
	}
	return changed
}

func (in *Input) calm() bool {
	doubts := func(m plan.Member) bool { return m.Fault == "" && m.FillFailure.Cause != "" }
	calm := in.Plan.Stability
	// An earlier leader's clock may have been ahead.
	outwaited := calm.Since.IsZero() || in.Now.Sub(calm.Since).Abs() >= plan.PlaceholderLife
	return !calm.Changed && outwaited && !slices.ContainsFunc(in.Members, doubts)
}

// fleetDigest covers the members that barriers wait for, in any order.
func fleetDigest(members []plan.Member) string {
	var sum uint64
	for i := range members {
		if members[i].Fault == "" {
			sum += xxhash.Sum64String(members[i].ID)
		}
	}
	return strconv.FormatUint(sum, 16)
}
