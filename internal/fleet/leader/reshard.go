package leader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// tableOf returns nil for a document that does not exist.
func (in *Input) tableOf(document plan.Document) *routing.Table {
	table := Parse(document, in.InForce, in.Newest).Table
	if in.Plan == nil {
		return table
	}
	return table.Identify(in.Plan.Identities)
}

// outNode returns the node of a server that is out, or nil if no home leads to it.
func outNode(outage plan.Outage, change *diff.Change) *diff.Node {
	if pool := change.Old.Pool(outage.Pool); pool != nil {
		if i := slices.IndexFunc(pool.Servers, func(s routing.Server) bool { return s.Name == outage.Server }); i >= 0 {
			return change.Node(routing.Place{Pool: pool, Server: i})
		}
	}
	return nil
}

// awaitsReadmission reports whether the change would disturb the keys of a
// server that is out and stays in the table.
func awaitsReadmission(outages []plan.Outage, change *diff.Change) bool {
	return slices.ContainsFunc(outages, func(outage plan.Outage) bool {
		node := outNode(outage, change)
		if node == nil || node.New.Pool == nil {
			return false
		}
		failover := change.Old.Pool(outage.Pool).Failover
		return node.Source || node.Destination || change.Affects(outage.Pool) || failover != nil && change.Affects(failover.Pool.Name)
	})
}

// movesKeys is false for a reshard that is only retracting, which no request heeds.
func movesKeys(p *plan.Plan) bool { return p.Reshard != nil && p.Reshard.Phase != plan.PhaseRetracting }

func beginReshard(in *Input, next *plan.Plan, r *plan.Reshard, change *diff.Change) {
	r.Level, r.HoldLimit = plan.Level, holdLimit(change)
	abandoned, out := skipOutages(next, change)
	r.Out = out
	speaks := map[protocol.Name]bool{}
	for _, node := range change.Nodes {
		if node.Source {
			speaks[node.Protocol] = true
			r.Abandoned = append(r.Abandoned, node.Address) // the most that it can come to
		}
	}
	if size := len(plan.Encode(&plan.Plan{Routing: next.Routing, Reshard: r})); size > maxDocumentsSize {
		reject(next, r.Other, fmt.Sprintf("a move needs both documents in one plan, where they take %d bytes; the limit is %d. "+
			"Shorten them, or use reshard: swap", size, maxDocumentsSize))
		return
	}
	r.Abandoned = abandoned
	r.Phases = []plan.Phase{plan.PhaseChecking}
	if speaks[protocol.Memcached] {
		r.Phases = append(r.Phases, plan.PhaseAnnounced)
	}
	r.Phases = append(r.Phases, plan.PhaseCopying, plan.PhaseHold, plan.PhasePurging)
	next.Reshard = r
	enter(in, r, plan.PhaseChecking)
}

func enter(in *Input, r *plan.Reshard, phase plan.Phase) {
	r.Phase, r.Since, r.HoldID, r.Poll = phase, in.Now.UTC(), "", plan.Poll{}
	if r.Swept {
		return // the sweep goes on, in and out of the hold
	}
	r.Sweep, r.Frozen = plan.Assignment{}, nil
	// A write still running under the phase before copying clears its key and does
	// not fill it again, and one from before retracting may yet fill it. So those
	// sweeps are left for followSweep, after the barrier.
	if phase.Sweeps() && phase != plan.PhaseCopying && phase != plan.PhaseRetracting {
		assignSweep(in, r)
	}
}

// assignSweep reports false if there is nobody to do it.
func assignSweep(in *Input, r *plan.Reshard) bool {
	able := slices.DeleteFunc(slices.Clone(in.Members), func(m plan.Member) bool { return m.Fault != "" })
	if len(able) == 0 {
		return false
	}
	i := slices.IndexFunc(able, func(m plan.Member) bool { return !slices.Contains(r.FormerSweepers, m.ID) })
	assignSweepTo(in, r, able[max(i, 0)].ID)
	return true
}

func assignSweepTo(in *Input, r *plan.Reshard, member string) {
	r.Sweep, r.Poll, r.Frozen = plan.Assignment{ID: in.Nonce, Member: member}, plan.Poll{}, nil
}

// sweepReport returns the zero report until the sweeper has made one.
func (in *Input) sweepReport(r *plan.Reshard) (report plan.ReshardReport, sweeperLives bool) {
	i := slices.IndexFunc(in.Members, func(m plan.Member) bool { return m.ID == r.Sweep.Member && m.Fault == "" })
	if i >= 0 && in.Members[i].Reshard.Sweep == r.Sweep.ID {
		report = in.Members[i].Reshard
	}
	return report, i >= 0
}

// neighbour returns the phase that is offset steps from the present one, or "".
func neighbour(r *plan.Reshard, offset int) plan.Phase {
	if i := slices.Index(r.Phases, r.Phase) + offset; i < len(r.Phases) {
		return r.Phases[i]
	}
	return ""
}

// advanceReshard takes the reshard one step on. Until the switch no proxy has the
// new table, so going back needs no barrier.
func advanceReshard(in *Input, next *plan.Plan) bool {
	if in.Plan == nil || in.Plan.Reshard == nil || in.Plan.Reshard.Phase == plan.PhaseMoving {
		return false
	}
	r := *in.Plan.Reshard
	next.Reshard = &r
	report, _ := in.sweepReport(&r)
	newHomes := slices.DeleteFunc(in.homes(), func(home string) bool { return slices.Contains(r.Homes, home) })
	switch {
	case r.Level < plan.Level && readdresses(in.InForce.Table, in.tableOf(r.Other)):
		next.Reshard = nil // its two addresses were one server then, so no sweep may take them for two
	case r.Coming() && (r.Level < plan.Level || slices.ContainsFunc(in.Members, servesOutdated)):
		withdraw(in, next)
	case !r.Switched() && in.barrierPassed() && in.sharesServers(newHomes, &r):
		next.Reshard = nil // a retraction could take a new listener's keys for copies
	case r.Coming() && in.barrierPassed() && len(newHomes) > 0:
		withdraw(in, next) // a new listener's keys were not reckoned with, so the edit starts again
	case len(r.Frozen) > 0 && in.Now.Sub(r.FrozenSince).Abs() > maxFreeze:
		callOff(in, next, fmt.Sprintf("a large key that is written all the time was not copied within %d s of holding its writes; "+
			"split it, or stop its writers and apply again", int(maxFreeze.Seconds())))
	case r.Phase == plan.PhaseHold:
		return advanceHold(in, next, &r)
	case !in.barrierPassed():
		return false
	case r.Swept && (!isReady(report, &r) || in.returned(report, &r).happened()):
		r.Swept = false
	case r.Swept && in.Patience() > 0:
		return false
	case r.Swept || !r.Phase.Sweeps():
		enter(in, &r, neighbour(&r, 1))
	default:
		return followSweep(in, next, &r)
	}
	return true
}

func readdresses(a, b *routing.Table) bool {
	return b != nil && slices.ContainsFunc(a.Pools, func(p *routing.Pool) bool {
		return b.Pool(p.Name) != nil && len(diff.Readdressed(p, b.Pool(p.Name))) > 0
	})
}

// sharesServers reports whether some homes lead to a server that the reshard may copy to.
func (in *Input) sharesServers(homes []string, r *plan.Reshard) bool {
	if len(homes) == 0 {
		return false
	}
	destinations := serversBehind(in.tableOf(r.Other), r.Homes)
	return slices.ContainsFunc(serversBehind(in.InForce.Table, homes), func(id routing.ServerID) bool { return slices.Contains(destinations, id) })
}

func serversBehind(table *routing.Table, homes []string) (ids []routing.ServerID) {
	for _, pool := range table.Pools {
		if slices.Contains(homes, pool.Name) {
			for _, reached := range pool.Reach() {
				for i := range reached.Servers {
					ids = append(ids, reached.ServerID(i))
				}
			}
		}
	}
	return ids
}

// servesOutdated reports whether a proxy of an earlier level took a plan before the
// reshard began. It cannot follow later ones, and may go on serving by that.
func servesOutdated(m plan.Member) bool {
	return m.Level < plan.Level && m.Drained != plan.Generation{}
}

// isReady reports whether a sweep has nothing left to do but its last copies.
func isReady(report plan.ReshardReport, r *plan.Reshard) bool {
	return report.Done && !slices.ContainsFunc(report.Dead, func(address string) bool { return !r.Skips(address) })
}

// followSweep acts on the sweeper's report.
func followSweep(in *Input, next *plan.Plan, r *plan.Reshard) bool {
	report, sweeperLives := in.sweepReport(r)
	if !sweeperLives {
		return assignSweep(in, r)
	}
	dead, back := slices.DeleteFunc(slices.Clone(report.Dead), r.Skips), in.returned(report, r)
	switch {
	case report.Refusal != "" && !r.Switched():
		callOff(in, next, report.Refusal)
	case len(dead) > 0:
		return judgeSources(in, next, r, dead)
	case back.happened():
		r.Abandoned = without(r.Abandoned, func(address string) bool { return slices.Contains(back.revived, address) })
		r.Out = slices.DeleteFunc(slices.Clone(r.Out), func(id routing.ServerID) bool { return slices.Contains(back.readmitted, id) })
		r.Revived = slices.Concat(r.Revived, back.revived)
		assignSweepTo(in, r, r.Sweep.Member)
	case !slices.Equal(report.ToFreeze, r.Frozen):
		if len(r.Frozen) == 0 {
			r.FrozenSince = in.Now.UTC()
		}
		r.Frozen = report.ToFreeze
	case !report.Done:
		return false
	case neighbour(r, 1) == plan.PhaseHold:
		// This plan holds nothing, so its barrier shows at no cost that every proxy answers.
		r.Swept = true
		vacateCopies(in, next, in.tableOf(r.Other))
	default:
		proceed(in, next, r)
	}
	return true
}

func proceed(in *Input, next *plan.Plan, r *plan.Reshard) {
	if following := neighbour(r, 1); following != "" {
		enter(in, r, following)
	} else {
		next.Reshard = nil
	}
}

// callOff rejects the edit.
func callOff(in *Input, next *plan.Plan, cause string) {
	if r := next.Reshard; r.Coming() && r.Other == in.Newest.Document {
		reject(next, r.Other, cause)
	}
	withdraw(in, next)
}

// withdraw stays on the old table. Copies that were made go stale from here on, and
// a later swap would serve them, so later edits wait until they are retracted.
func withdraw(in *Input, next *plan.Plan) {
	r := *next.Reshard
	next.Reshard = nil
	if r.Phase == plan.PhaseCopying || r.Phase == plan.PhaseHold && slices.Contains(r.Phases, plan.PhaseCopying) {
		r.Phases, r.Swept, r.LiftedHolds = []plan.Phase{plan.PhaseRetracting}, false, 0
		enter(in, &r, plan.PhaseRetracting)
		next.Reshard = &r
	}
}

// orderAbandon takes up an order to give up the reshard, or says why not.
func orderAbandon(in *Input, next *plan.Plan) error {
	switch {
	case next.Reshard == nil:
		return errors.New("no reshard is under way")
	case next.Reshard.Switched():
		r := *next.Reshard
		// Without its assignment the sweep stops. A purge starts again, only to tidy.
		r.GivenUp, r.Sweep = true, plan.Assignment{}
		next.Reshard = &r
	default:
		callOff(in, next, "the operator abandoned the reshard")
	}
	return nil
}
