package chaos

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// delivery is how long what a link or a paused process held back may take to land.
const delivery = time.Second

// An excuse is a row of the table in docs/guarantees.md. It weakens the history
// as far as the row allows, and only where the evidence shows that the case arose.
type excuse struct {
	row   string // how its first cell begins
	apply func(*ledger, *stretch)
}

var excuses = []excuse{
	{"A write returned an error or timed out", excuseFailedWrites},
	{"A server restarts empty, is taken out of service or is abandoned", excuseLostServers},
}

// A stretch is one round's part of the history and of the evidence.
type stretch struct {
	round
	seen   *evidence
	plans  []published
	kills  []event // each until the fleet noticed
	failed []*op
	keys   map[string]bool
}

func newStretch(r round, seen *evidence, kills []event, ops []op) *stretch {
	s := &stretch{round: r, seen: seen, plans: seen.plansIn(r.start, r.settled), kills: kills, keys: map[string]bool{}}
	for i := range ops {
		if o := &ops[i]; r.start <= o.Start && o.Start < r.settled {
			if s.keys[o.Key] = true; o.Failed {
				s.failed = append(s.failed, o)
			}
		}
	}
	return s
}

// A failed write may land at any time. A failed delete or take may too, but allowing
// for that would excuse every later miss, so it has until its links have healed.
func excuseFailedWrites(l *ledger, s *stretch) {
	l.failedWritesLandLate = true
	for _, o := range s.failed {
		switch landed := max(s.healed, o.End) + delivery; {
		case o.Kind == history.Delete:
			l.declare(history.Loss, o.Key, o.Start, landed)
		case o.Kind == history.Read && isQueue(o.Key):
			l.declare(history.Delete, o.Key, o.Start, landed)
		}
	}
}

func excuseLostServers(l *ledger, s *stretch) {
	for key := range s.keys {
		for _, e := range slices.Concat(s.emptyings(key), s.outage(key), s.abandonments(key), s.totalLosses(key)) {
			l.declare(history.Loss, key, e.from, e.to)
		}
	}
}

// emptyings returns when a server was killed while the key depended on it alone. That
// leaves out a destination before the hold, and a source after it.
func (s *stretch) emptyings(key string) (events []event) {
	for _, e := range s.seen.emptied {
		depends := func(p published) bool {
			if p.Change != nil && p.Plan.Reshard.Phase == plan.PhaseHold {
				if _, to, _ := p.Change.Path(homePool, []byte(key)); serverAt(to.Address()) == e.subject && !isReplicated(to) {
					return true
				}
			}
			return serverAt(p.owner(key).Address()) == e.subject && !isReplicated(p.owner(key))
		}
		if e.overlaps(s.start, s.settled) && slices.ContainsFunc(s.seen.plansIn(e.from, e.to), depends) {
			events = append(events, e)
		}
	}
	return events
}

// outage returns the time for which the key's server was out of service, if it was.
// The deletes that clean it may be held back as long as any other request.
func (s *stretch) outage(key string) (events []event) {
	wasOut := false
	for _, p := range s.plans {
		name := plan.NameOf(p.owner(key))
		isOut := p.Plan.Outage(name.Pool, name.Server) != nil
		if isOut && !wasOut {
			events = append(events, event{name.Server, p.at, s.settled})
		} else if wasOut && !isOut {
			events[len(events)-1].to = max(p.at, s.healed+delivery)
		}
		wasOut = isOut
	}
	return events
}

// abandonments returns when the key changed servers with its last source given up.
func (s *stretch) abandonments(key string) (events []event) {
	for i, p := range s.plans {
		if i > 0 && p.hasSwitched() && !s.plans[i-1].hasSwitched() {
			gave := func(at routing.Place) bool {
				return !p.Plan.Reshard.Skips(p.Change.Node(at).Address) && s.lostSince(s.plans[i-1], p.at, at) == history.Never
			}
			if from, _, moves := p.Change.Path(homePool, []byte(key)); moves && !slices.ContainsFunc(holders(from.Pool, key), gave) {
				events = append(events, event{serverAt(from.Address()), s.plans[i-1].at, p.at})
			}
		}
	}
	return events
}
