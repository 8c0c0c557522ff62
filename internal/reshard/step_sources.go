package reshard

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
func (s *step) judgeSources(dead []string) bool {
	r := s.r
	others := slices.DeleteFunc(slices.Clone(s.Members), func(m plan.Member) bool {
		return m.ID == r.Sweep.Member || m.Fault != "" || m.Outdated()
	})
	if len(others) > 0 && !slices.Equal(r.Poll.Addresses, dead) {
		r.Poll = plan.Poll{ID: s.Nonce, Addresses: dead}
		return true
	}
	var reacher *plan.Member
	for i := range others {
		switch m := &others[i]; {
		case m.Reshard.Poll != r.Poll.ID:
			return false
		case len(m.Reshard.Reached) > 0 && (reacher == nil || slices.Contains(r.FormerSweepers, reacher.ID)):
			reacher = m
		}
	}
	switch {
	case reacher != nil && !slices.Contains(r.FormerSweepers, reacher.ID):
		r.FormerSweepers = append(slices.Clip(r.FormerSweepers), r.Sweep.Member)
		s.assignSweepTo(reacher.ID)
	case reacher != nil && !r.Switched():
		s.callOff(fmt.Sprintf("no proxy reaches every server: %s cannot reach %s, and %s, which can, has failed too",
			r.Sweep.Member, reacher.Reshard.Reached[0], reacher.ID))
	default:
		r.Abandoned, r.Poll = slices.Concat(r.Abandoned, dead), plan.Poll{}
		// Nobody can tell which of a dead Redis's copies are out of date, so they all go.
		if r.Phase == plan.PhaseCopying && slices.ContainsFunc(dead, s.isRedis) {
			s.assignSweepTo(r.Sweep.Member)
		}
	}
	return true
}

// isRedis is for the address of a source.
func (s *step) isRedis(address string) bool {
	places := slices.Concat(s.Table.Places(), s.TableOf(s.r.Other).Places())
	return slices.ContainsFunc(places, func(p routing.Place) bool { return p.Address() == address && p.Pool.Protocol == protocol.Redis })
}

// outSources returns the sources that are out of service.
func outSources(p *plan.Plan, change *diff.Change) (nodes []*diff.Node) {
	for _, outage := range p.OutagesByName() {
		if node := outage.Name().NodeIn(change); node != nil && node.Source && !slices.Contains(nodes, node) {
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

// returned has the skipped sources that are to be copied after all.
type returned struct {
	revived    []string           // of Abandoned
	readmitted []routing.ServerID // of Out
}

func (r returned) any() bool { return len(r.revived)+len(r.readmitted) > 0 }

// returnedSources leaves out a source that is still out of service, since it has missed writes.
func (s *step) returnedSources() returned {
	r := s.r
	back := returned{
		revived:    slices.DeleteFunc(slices.Clone(s.report.Revived), func(address string) bool { return !slices.Contains(r.Abandoned, address) }),
		readmitted: slices.DeleteFunc(slices.Clone(r.Out), func(id routing.ServerID) bool { return s.Plan.Replication.Absence(id) != nil }),
	}
	if r.Phase != plan.PhaseCopying || !back.any() {
		return returned{}
	}
	change, err := diff.Tables(s.Table, s.TableOf(r.Other), r.Homes)
	if err != nil {
		return returned{}
	}
	for _, node := range outSources(s.Plan, change) {
		if i := slices.Index(back.readmitted, node.ID); i >= 0 {
			back.readmitted = slices.Delete(back.readmitted, i, i+1)
		} else {
			back.revived = plan.Without(back.revived, node.Address)
		}
	}
	return back
}
