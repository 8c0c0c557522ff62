package leader

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// maxWitnesses bounds what a fleet without etcd asks of its servers.
	maxWitnesses = 7
	// maxVanished is how many proxies may vanish before they are fenced for no other reason.
	maxVanished = 64
)

// Findings are what the servers have shown the leader.
type Findings struct {
	Fleet string
	// Epoch is the latest on any stamp.
	Epoch int64
	// Stamped says of each server that was tried whether it takes a stamp.
	Stamped map[routing.Location]bool
	// Inspection covers InForce and Newest, and is nil until it does.
	Inspection *plan.Inspection
	// Peer is another proxy on a routing file that shares the servers. Unsure is
	// set while there may be one.
	Peer   string
	Unsure bool
}

// SharedServers says why a proxy on a routing file that has a peer cannot do something.
func SharedServers(peer string) string {
	return fmt.Sprintf("proxy %s shares these servers, and proxies on routing files cannot agree on where a key is", peer)
}

// identified reports whether the plan knows which store each new address leads to.
func (in *Input) identified() bool {
	return in.Findings == nil || in.Findings.Inspection != nil && in.newIdentities() == nil
}

// newIdentities returns the plan's identities as the inspection amends them, or nil if it does not.
func (in *Input) newIdentities() routing.Identities {
	current, inspection := cmp.Or(in.Plan, &plan.Plan{}), in.Findings.Inspection
	if current.Identities.Equal(inspection.Identities) {
		return nil
	}
	ids, seen, amended := routing.Identities{}, map[routing.Location]bool{}, false
	for _, table := range []*routing.Table{in.InForce.Table, in.Newest.Table} {
		// An outage names its store, so two that prove to be one wait for its end.
		fixed := table == in.InForce.Table && len(current.Outages)+len(current.Replication.Absences) > 0
		for _, place := range table.DeclaredPlaces() {
			at := place.Location()
			if seen[at] {
				continue
			}
			id := current.Identities.Of(at)
			if _, asked := inspection.Writable[at]; asked && !fixed && id != inspection.Identities.Of(at) {
				id, amended = inspection.Identities.Of(at), true
			}
			if seen[at] = true; id != routing.ServerID(at) {
				ids[at] = id
			}
		}
	}
	if !amended {
		return nil
	}
	return ids
}

// adoptIdentities has a plan to itself, so that each step sees one set of them.
func (in *Input) adoptIdentities(d *feature.Draft) bool {
	if in.Findings == nil || in.Findings.Inspection == nil || d.Plan.Reshard != nil || in.InForce.Exists() && !d.BarrierPassed() {
		return false
	}
	ids := in.newIdentities()
	if ids != nil {
		d.Next.Identities = ids
	}
	return ids != nil
}

// chooseWitnesses keeps those that still take a stamp, and fills up with others that do.
func (in *Input) chooseWitnesses(d *feature.Draft) bool {
	next, table := d.Next, d.TableOf(d.Next.Routing)
	if in.Findings == nil || in.Alone || table == nil {
		return false
	}
	var kept, spare []routing.Location
	chosen := map[routing.ServerID]bool{}
	// An earlier release would lead on without raising any stamp.
	if next.Upgraded() {
		for _, place := range table.DeclaredPlaces() {
			if at := place.Location(); slices.Contains(next.Witnesses, at) && !chosen[place.ID()] {
				kept, chosen[place.ID()] = append(kept, at), true
			}
		}
		for _, place := range table.DeclaredPlaces() {
			if at := place.Location(); len(spare) < maxWitnesses && in.Findings.Stamped[at] && !chosen[place.ID()] {
				spare, chosen[place.ID()] = append(spare, at), true
			}
		}
	}
	witnesses := slices.DeleteFunc(slices.Clone(kept), func(at routing.Location) bool {
		stamped, tried := in.Findings.Stamped[at]
		return tried && !stamped
	})
	if witnesses = append(witnesses, spare...); len(witnesses) == 0 {
		witnesses = kept // the fault may be the leader's own
	}
	witnesses = witnesses[:min(len(witnesses), maxWitnesses)]
	if slices.Sort(witnesses); slices.Equal(witnesses, next.Witnesses) {
		return false
	}
	next.Witnesses = witnesses
	return true
}

// advanceEpoch follows the other steps. changed says whether they did anything.
func (in *Input) advanceEpoch(d *feature.Draft, changed bool) bool {
	next := d.Next
	if in.Findings == nil || !next.Routing.Exists() {
		return false
	}
	epoch := max(next.Epoch, in.Findings.Epoch)
	if next.Epoch == 0 || next.Fleet != in.Findings.Fleet || changed && !sameSummary(d.Plan, next) {
		epoch++
	}
	if !changed && in.heldUpByVanished(d.Floor) {
		for _, entry := range in.Vanished {
			epoch = max(epoch, entry.Epoch+1)
		}
	}
	advanced := epoch != next.Epoch
	next.Fleet, next.Token, next.Epoch = in.Findings.Fleet, cmp.Or(next.Token, in.Nonce), epoch
	return advanced
}

// heldUpByVanished reports whether the fleet would move on but for proxies that
// may be serving without it. Until then they may as well serve.
func (in *Input) heldUpByVanished(floor feature.Priority) bool {
	if len(in.Vanished) == 0 || len(in.Vanished) > maxVanished {
		return len(in.Vanished) > 0
	}
	without := *in
	without.Vanished = nil
	return without.decide(without.newDraft(floor))
}

// sameSummary reports whether a fleet that has lost plan b could go on from what the servers keep of a.
func sameSummary(a, b *plan.Plan) bool {
	type progress struct{ moving, checked, switched bool }
	progressOf := func(r *plan.Reshard) progress {
		if r == nil {
			return progress{}
		}
		return progress{true, r.Phase != plan.PhaseChecking, r.Switched()}
	}
	sameOutage := func(o, p plan.Outage) bool {
		return o.ID == p.ID && o.Remedy == p.Remedy && slices.Equal(o.Writers, p.Writers) && len(o.Handoffs) == len(p.Handoffs)
	}
	return a.Replication.SameSummary(&b.Replication) && a.Routing == b.Routing && progressOf(a.Reshard) == progressOf(b.Reshard) && slices.Equal(a.Witnesses, b.Witnesses) &&
		a.Identities.Equal(b.Identities) && slices.Equal(a.Homes, b.Homes) && slices.Equal(a.Leftovers, b.Leftovers) && slices.EqualFunc(a.Outages, b.Outages, sameOutage)
}

// Fence returns the claims that the stamps must stop confirming, and whether it is
// time to raise them: a member that has yet to claim the epoch would be stopped too.
func (in *Input) Fence() (claims []plan.Claim, raise bool) {
	for _, entry := range in.Vanished {
		if entry.Epoch < in.Plan.Epoch && !slices.ContainsFunc(claims, entry.Equal) {
			claims = append(claims, entry.Claim)
		}
	}
	return claims, in.MembersTrusted() && in.Plan.DrainedBy(in.Members)
}
