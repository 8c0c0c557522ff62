package leader

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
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
		case len(m.Reshard.Reached) > 0 && (witness == nil || slices.Contains(r.FormerSweepers, witness.ID)):
			witness = m
		}
	}
	switch {
	case witness != nil && !slices.Contains(r.FormerSweepers, witness.ID):
		r.FormerSweepers = append(slices.Clip(r.FormerSweepers), r.Sweep.Member)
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

// outSources returns the sources that are out of service.
func outSources(p *plan.Plan, change *diff.Change) (nodes []*diff.Node) {
	for _, outage := range p.OutagesByName() {
		if node := outNode(outage, change); node != nil && node.Source && !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

// skipOutages returns a new reshard's Abandoned and Out. An outage is of one
// database, so an address is abandoned only if no source there is in service.
func skipOutages(p *plan.Plan, change *diff.Change) (abandoned []string, out []routing.ServerID) {
	nodes := outSources(p, change)
	for _, node := range nodes {
		shared, serves := false, false
		for _, other := range change.Nodes {
			if other != node && other.Source && other.Address == node.Address {
				shared, serves = true, serves || !slices.Contains(nodes, other)
			}
		}
		if shared {
			out = append(out, node.ID)
		}
		if !serves && !slices.Contains(abandoned, node.Address) {
			abandoned = append(abandoned, node.Address)
		}
	}
	return abandoned, out
}

// A comeback is the skipped sources that are to be copied after all.
type comeback struct {
	revived    []string           // of Abandoned
	readmitted []routing.ServerID // of Out
}

func (c comeback) happened() bool { return len(c.revived)+len(c.readmitted) > 0 }

// returned leaves out a source that is still out of service, since it has missed writes.
func (in *Input) returned(report plan.ReshardReport, r *plan.Reshard) comeback {
	back := comeback{
		revived:    without(report.Revived, func(address string) bool { return !slices.Contains(r.Abandoned, address) }),
		readmitted: slices.Clone(r.Out),
	}
	if r.Phase != plan.PhaseCopying || !back.happened() {
		return comeback{}
	}
	change, err := diff.Tables(in.tableOf(in.Plan.Routing), in.tableOf(r.Other), r.Homes)
	if err != nil {
		return comeback{}
	}
	for _, node := range outSources(in.Plan, change) {
		if i := slices.Index(back.readmitted, node.ID); i >= 0 {
			back.readmitted = slices.Delete(back.readmitted, i, i+1)
		} else {
			back.revived = without(back.revived, func(address string) bool { return address == node.Address })
		}
	}
	return back
}
