package leader

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// judgeSources abandons the sources that the sweep takes for dead, unless another
// proxy reaches one. Then that proxy gets the sweep.
func judgeSources(in *Input, next *plan.Plan, r *plan.Reshard, dead []string) bool {
	others := slices.DeleteFunc(slices.Clone(in.Members), func(m plan.Member) bool {
		return m.ID == r.Sweep.Member || m.Fault != "" || m.Level < plan.Level
	})
	if len(others) > 0 && !slices.Equal(r.Poll.Addresses, dead) {
		r.Poll = plan.Poll{ID: in.Nonce, Addresses: dead}
		return true
	}
	var witness *plan.Member
	for i := range others {
		switch m := &others[i]; {
		case m.Reshard.Poll != r.Poll.ID:
			return false
		case len(m.Reshard.Reached) > 0 && (witness == nil || slices.Contains(r.Relieved, witness.ID)):
			witness = m
		}
	}
	switch {
	case witness != nil && !slices.Contains(r.Relieved, witness.ID):
		r.Relieved = append(slices.Clip(r.Relieved), r.Sweep.Member)
		assignSweepTo(in, r, witness.ID)
	case witness != nil && !r.Switched():
		callOff(in, next, fmt.Sprintf("no proxy reaches every server: %s cannot reach %s, and %s, which can, has failed too",
			r.Sweep.Member, witness.Reshard.Reached[0], witness.ID))
	default:
		r.Abandoned, r.Poll = slices.Concat(r.Abandoned, dead), plan.Poll{}
		// Nobody can tell which of a dead Redis's copies are out of date, so they all go.
		if r.Phase == plan.PhaseCopying && slices.ContainsFunc(dead, in.isRedis) {
			assignSweepTo(in, r, r.Sweep.Member)
		}
	}
	return true
}

// isRedis is for the address of a source.
func (in *Input) isRedis(address string) bool {
	places := slices.Concat(in.InForce.Table.Places(), in.tableOf(in.Plan.Reshard.Other).Places())
	return slices.ContainsFunc(places, func(p routing.Place) bool { return p.Address() == address && p.Pool.Protocol == protocol.Redis })
}

// revived returns the abandoned sources that answer again. One that is out of
// service has missed writes, and stays abandoned.
func (in *Input) revived(report plan.ReshardReport, r *plan.Reshard) []string {
	if len(in.Plan.Outages) > 0 {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(report.Revived), func(address string) bool { return !slices.Contains(r.Abandoned, address) })
}
