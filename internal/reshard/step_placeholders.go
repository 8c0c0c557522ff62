package reshard

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// watchPlaceholders lets no barrier of a memcached move pass while a placeholder may
// be left. So there is none at the switch, nor once a move has been retracted.
// Package memcachemove has the reasoning. It reports whether that took a step.
func (s *step) watchPlaceholders() bool {
	stability := s.Plan.Stability
	if stability == (plan.Stability{}) {
		return false
	}
	fleet := fleetDigest(s.Members)
	failing := slices.IndexFunc(s.Members, func(m plan.Member) bool { return m.Fault == "" && m.FillFailure.Final })
	switch {
	case failing >= 0 && s.r.Coming() && s.drained:
		m := &s.Members[failing]
		s.callOff(fmt.Sprintf("keys cannot be moved by proxy %s: %s", m.ID, m.FillFailure.Cause))
	case fleet != stability.Fleet:
		s.Next.Stability = plan.Stability{Fleet: fleet, Changed: true}
	case stability.Changed && s.drained:
		s.Next.Stability = plan.Stability{Fleet: fleet, Since: s.Now.UTC()}
	default:
		// An earlier leader's clock may have been ahead.
		expired := stability.Since.IsZero() || s.Now.Sub(stability.Since).Abs() >= plan.PlaceholderLife
		failed := slices.ContainsFunc(s.Members, func(m plan.Member) bool { return m.Fault == "" && (m.FillFailure.Cause != "" || m.Replicas.FillFailed) })
		s.drained = s.drained && expired && !failed
		return false
	}
	return true
}

// resetStability begins and ends the watch with the phases that have placeholders.
func (s *step) resetStability() {
	switch r := s.Next.Reshard; {
	case r == nil || r.Switched():
		s.Next.Stability = plan.Stability{}
	case s.Plan.Reshard.Phase == plan.PhaseAnnounced && r.Phase == plan.PhaseCopying:
		s.Next.Stability = plan.Stability{Fleet: fleetDigest(s.Members)}
	}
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
