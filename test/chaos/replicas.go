package chaos

import (
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// A replicated key may be missing only if all its servers were lost at one time.

func isReplicated(at routing.Place) bool { return at.Pool.Replication != nil }

// holders returns the places that a pool has for a key.
func holders(pool *routing.Pool, key string) (places []routing.Place) {
	for _, i := range pool.Holders(nil, []byte(key)) {
		places = append(places, routing.Place{Pool: pool, Server: i})
	}
	return places
}

func (p published) stateOf(at routing.Place) plan.ReplicaState {
	if absence := p.Plan.Replication.Absence(at.ID()); absence != nil {
		return absence.State
	}
	return plan.InService
}

// lacksKeys reports whether the plan has a server emptied, or about to be, and not yet refilled.
func (p published) lacksKeys(at routing.Place) bool {
	state := p.stateOf(at)
	return !state.Fresh() || state == plan.Refilling
}

// reliesOn reports whether the plan would take a server's restart for a loss.
func (p published) reliesOn(server string) bool {
	tables := []*routing.Table{p.Table}
	if p.Change != nil {
		tables = append(tables, p.Change.New)
	}
	return slices.ContainsFunc(tables, func(t *routing.Table) bool {
		return slices.ContainsFunc(t.Places(), func(at routing.Place) bool {
			return serverAt(at.Address()) == server && isReplicated(at) && p.stateOf(at).Written()
		})
	})
}

// unnoticedKills has each last until the fleet stopped relying on its server.
func (e *evidence) unnoticedKills() (kills []event) {
	for _, kill := range e.emptied {
		plans := e.plansIn(kill.to, history.Never)
		if i := slices.IndexFunc(plans, func(p published) bool { return !p.reliesOn(kill.subject) }); i >= 0 {
			kill.to = max(kill.to, plans[i].at)
		} else {
			kill.to = history.Never
		}
		kills = append(kills, kill)
	}
	return kills
}

// lostSince returns the time from which a server lacked its keys under a plan that lasted until end.
func (s *stretch) lostSince(p published, end time.Duration, at routing.Place) time.Duration {
	if !isReplicated(at) {
		return history.Never
	} else if p.lacksKeys(at) {
		return p.at
	}
	for _, kill := range s.kills {
		if kill.subject == serverAt(at.Address()) && kill.overlaps(p.at, end) {
			return max(p.at, kill.from)
		}
	}
	return history.Never
}

// totalLosses returns when none of a replicated key's servers had it.
func (s *stretch) totalLosses(key string) (events []event) {
	for i, p := range s.plans {
		owner, from, end := p.owner(key), p.at, s.settled
		if !isReplicated(owner) {
			continue
		}
		if i+1 < len(s.plans) {
			end = s.plans[i+1].at
		}
		for _, at := range holders(owner.Pool, key) {
			from = max(from, s.lostSince(p, end, at))
		}
		if from <= end {
			events = append(events, event{key, from, end + delivery})
		}
	}
	return events
}

// readsInZoneLoss counts those of the rounds in which a replicated pool lost one zone's servers,
// and nothing else. None should fail, but any may time out on a busy machine.
func (e *evidence) readsInZoneLoss(ops []op) map[string]int {
	var total, failed int
	for _, r := range e.rounds {
		faults := slices.DeleteFunc(slices.Clone(e.faults), func(f event) bool { return f.from == f.to || !f.overlaps(r.start, r.settled) })
		if len(faults) != 1 || !strings.Contains(faults[0].subject, zoneServers) ||
			slices.ContainsFunc(e.plansIn(r.start, r.settled), func(p published) bool { return len(p.Table.ReplicatedPools()) == 0 }) {
			continue
		}
		// Before the fault comes the last round's audit, whose connection may lead to a proxy since killed.
		for i := range ops {
			if o := &ops[i]; o.Kind == history.Read && faults[0].from <= o.Start && o.End <= r.settled {
				if total++; o.Failed {
					failed++
				}
			}
		}
	}
	return map[string]int{"in all": total, "that failed": failed}
}

const returns = "replicas refilled and back in service"

// countAbsences counts how often a replica left service, and how often one came back.
func (e *evidence) countAbsences() (left, returned int) {
	before := &plan.Replication{}
	for _, p := range e.plans {
		now := &p.Plan.Replication
		for _, a := range now.Absences {
			if before.Absence(a.Store) == nil {
				left++
			}
		}
		for _, a := range before.Absences {
			if a.State == plan.Joining && now.Absence(a.Store) == nil {
				returned++
			}
		}
		before = now
	}
	return left, returned
}
