package leader

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// maxHold is how long requests are kept waiting for a slow proxy.
	maxHold = 500 * time.Millisecond
	// The pause after a lifted hold starts at maxHold, and doubles this often.
	maxDoublings = 4
)

// homes returns the pools of the table in force that listeners lead to, sorted.
func (in *Input) homes() (homes []string) {
	for i := range in.Members {
		for _, need := range in.Members[i].Needs {
			if pool := in.InForce.Table.Pool(need.Pool); pool != nil && pool.Protocol == need.Protocol {
				homes = append(homes, need.Pool)
			}
		}
	}
	slices.Sort(homes)
	return slices.Compact(homes)
}

// tableOf returns nil for a document that does not exist.
func (in *Input) tableOf(document plan.Document) *routing.Table {
	return Parse(document, in.InForce, in.Newest).Table
}

// outNode returns the node of a server that is out, or nil if no home leads to it.
func outNode(outage plan.Outage, change *routing.Change) *routing.Node {
	if pool := change.Old.Pool(outage.Pool); pool != nil {
		if i := slices.IndexFunc(pool.Servers, func(s routing.Server) bool { return s.Name == outage.Server }); i >= 0 {
			return change.Node(routing.Place{Pool: pool, Server: i})
		}
	}
	return nil
}

// awaitsReadmission reports whether the change would disturb the keys of a
// server that is out and stays in the table.
func awaitsReadmission(outages []plan.Outage, change *routing.Change) bool {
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

func beginReshard(in *Input, next *plan.Plan, r *plan.Reshard, change *routing.Change) {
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
	r.Abandoned = nil
	for _, outage := range next.OutagesByName() {
		if node := outNode(outage, change); node != nil && node.Source && !r.Skips(node.Address) {
			r.Abandoned = append(r.Abandoned, node.Address)
		}
	}
	r.Phases = []plan.Phase{plan.PhaseChecking}
	if speaks[protocol.Memcached] {
		r.Phases = append(r.Phases, plan.PhaseAnnounced, plan.PhaseCopying)
	}
	r.Phases = append(r.Phases, plan.PhaseHold)
	if speaks[protocol.Redis] {
		r.Phases = append(r.Phases, plan.PhaseMoving)
	}
	if speaks[protocol.Memcached] {
		r.Phases = append(r.Phases, plan.PhasePurging)
	}
	next.Reshard = r
	enter(in, r, plan.PhaseChecking)
}

func enter(in *Input, r *plan.Reshard, phase plan.Phase) {
	r.Phase, r.Since, r.Sweep = phase, in.Now.UTC(), plan.Assignment{}
	// A write still running under the phase before copying clears its key and does
	// not fill it again, and one from before retracting may yet fill it. So those
	// sweeps are left for followSweep, after the barrier.
	if phase.Sweeps() && !r.Swept && phase != plan.PhaseCopying && phase != plan.PhaseRetracting {
		assignSweep(in, r)
	}
}

// assignSweep reports false if there is nobody to do it.
func assignSweep(in *Input, r *plan.Reshard) bool {
	i := slices.IndexFunc(in.Members, func(m plan.Member) bool { return m.Fault == "" })
	if i >= 0 {
		r.Sweep = plan.Assignment{ID: in.Nonce, Member: in.Members[i].ID}
	}
	return i >= 0
}

// neighbour returns the phase that is offset steps from the present one, or "".
func neighbour(r *plan.Reshard, offset int) plan.Phase {
	if i := slices.Index(r.Phases, r.Phase) + offset; i < len(r.Phases) {
		return r.Phases[i]
	}
	return ""
}

// Patience returns how long after Now a reshard may need a step that no event
// calls for. It is not positive if there is no such step, or it is due.
func (in *Input) Patience() time.Duration {
	if in.Plan == nil || in.Plan.Reshard == nil || !in.Plan.Reshard.Swept {
		return 0
	}
	r, wait := in.Plan.Reshard, time.Duration(0)
	if r.Phase == plan.PhaseHold {
		wait = maxHold
	} else if r.Setbacks > 0 {
		wait = maxHold << min(r.Setbacks-1, maxDoublings)
	}
	// An earlier leader's clock may have been ahead.
	return wait - in.Now.Sub(r.Since).Abs()
}

// advanceReshard takes the reshard one step on.
func advanceReshard(in *Input, next *plan.Plan) bool {
	if in.Plan == nil || in.Plan.Reshard == nil {
		return false
	}
	r := *in.Plan.Reshard
	next.Reshard = &r
	if !in.barrierPassed() {
		if r.Phase != plan.PhaseHold || in.Patience() > 0 {
			return false
		}
		// No proxy has the new table yet, so going back needs no barrier.
		r.Setbacks++
		enter(in, &r, neighbour(&r, -1))
		return true
	}
	switch {
	case r.GivenUp && r.Phase == plan.PhaseMoving:
		proceed(in, next, &r)
	case !r.Switched() && slices.ContainsFunc(in.homes(), func(home string) bool { return !slices.Contains(r.Homes, home) }):
		next.Reshard = nil // a new listener's keys were not reckoned with, so the edit starts again
	case len(r.Abandoning) > 0:
		r.Abandoned, r.Abandoning = slices.Concat(r.Abandoned, r.Abandoning), nil
	case r.Phase == plan.PhaseHold:
		next.Routing, r.Other, r.Swept = r.Other, next.Routing, false
		enter(in, &r, neighbour(&r, 1))
	case r.Swept && in.Patience() > 0:
		return false
	case r.Swept || !r.Phase.Sweeps():
		enter(in, &r, neighbour(&r, 1))
	default:
		return followSweep(in, next, &r)
	}
	return true
}

// followSweep acts on the sweeper's report.
func followSweep(in *Input, next *plan.Plan, r *plan.Reshard) bool {
	i := slices.IndexFunc(in.Members, func(m plan.Member) bool { return m.ID == r.Sweep.Member && m.Fault == "" })
	if i < 0 {
		return assignSweep(in, r)
	}
	report := in.Members[i].Reshard
	if report.Sweep != r.Sweep.ID {
		return false
	}
	dead := slices.DeleteFunc(slices.Clone(report.Dead), r.Skips)
	switch {
	case report.Refusal != "" && !r.Switched():
		callOff(in, next, report.Refusal)
	case len(dead) > 0 && r.Phase == plan.PhaseMoving:
		r.Abandoning = dead
	case len(dead) > 0:
		r.Abandoned = slices.Concat(r.Abandoned, dead)
	case !report.Done:
		return false
	case neighbour(r, 1) == plan.PhaseHold:
		// This plan holds nothing, so its barrier shows at no cost that every proxy answers.
		r.Swept, r.Sweep = true, plan.Assignment{}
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

// callOff stays on the old table. Copies that were made go stale from here on, and
// a later swap would serve them, so later edits wait until they are retracted.
func callOff(in *Input, next *plan.Plan, cause string) {
	r := *next.Reshard
	if r.Coming() && r.Other == in.Newest.Document {
		reject(next, r.Other, cause)
	}
	next.Reshard = nil
	if r.Phase == plan.PhaseCopying || r.Phase == plan.PhaseHold && slices.Contains(r.Phases, plan.PhaseCopying) {
		r.Phases, r.Swept, r.Setbacks = []plan.Phase{plan.PhaseRetracting}, false, 0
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
