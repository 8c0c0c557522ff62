package chaos

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
)

const (
	staleBound      = 2*copyTTL + time.Second
	placeholderLife = time.Minute
)

// An excuse is a row of the table in docs/guarantees.md. It weakens the history
// as far as the row allows, and only where the evidence shows that the case arose.
type excuse struct {
	row   string // how its first cell begins
	apply func(*ledger, *stretch)
}

var excuses = []excuse{
	{"A write returned an error or timed out", excuseFailedWrites},
	{"A server restarts empty, is taken out of service or is abandoned", excuseLostServers},
	{"A copy's server cannot be reached to clear it", excuseUnclearedCopies},
	{"While memcached keys move, a key's old or new server does not answer", excuseUnfilledKeys},
	{"While memcached keys move, a request to a key's new server times out", excuseLatePlaceholders},
	{"A proxy outlives its etcd lease under `on_detach: serve`", excuseDetachedProxies},
}

// A stretch is one round's part of the history and of the evidence.
type stretch struct {
	round
	seen   *evidence
	plans  []published
	ops    []*op
	owners map[string][]string // of each key that was used
}

func newStretch(r round, seen *evidence, ops []op) *stretch {
	s := &stretch{round: r, seen: seen, plans: seen.plansIn(r.start, r.settled), owners: map[string][]string{}}
	for i := range ops {
		if o := &ops[i]; o.Start <= r.settled && o.End >= r.start {
			s.ops = append(s.ops, o)
			if s.owners[o.Key] == nil {
				s.owners[o.Key] = owners(s.plans, o.Key)
			}
		}
	}
	return s
}

// during keeps the events of this round.
func (s *stretch) during(events []event) []event {
	return slices.DeleteFunc(slices.Clone(events), func(e event) bool { return !e.overlaps(s.start, s.settled) })
}

// A failed write may land at any time. A failed delete may too, but allowing for
// that would excuse every later miss, so it has until its links have healed.
func excuseFailedWrites(l *ledger, s *stretch) {
	l.failedWritesLandLate = true
	for _, o := range s.ops {
		if o.Kind == history.Delete && o.Failed {
			l.declare(history.Loss, o.Key, o.Start, max(s.settled, o.End+time.Second))
		}
	}
}

func excuseLostServers(l *ledger, s *stretch) {
	for _, e := range append(s.during(s.seen.emptied), removals(s.plans)...) {
		for key, owners := range s.owners {
			if slices.Contains(owners, e.subject) {
				l.declare(history.Loss, key, e.from, s.settled)
			}
		}
	}
}

// A write that may have left a copy behind counts as acknowledged only once that
// copy has expired. The next write that clears it is held to the promise again.
func excuseUnclearedCopies(l *ledger, s *stretch) {
	failures := s.during(s.seen.uncleared)
	if len(s.during(s.seen.troubles)) > 0 {
		failures = append(failures, s.during(s.seen.uncounted)...)
	}
	for _, o := range s.ops {
		failed := func(e event) bool { return e.subject == o.Via && e.overlaps(o.Start, o.End) }
		if o.Kind != history.Read && slices.ContainsFunc(failures, failed) && s.copied(o.Key) {
			l.uncleared[o] = true
		}
	}
}

func (s *stretch) copied(key string) bool {
	return slices.ContainsFunc(s.plans, func(p published) bool {
		return slices.ContainsFunc(p.Plan.HotKeys, func(hot plan.HotKey) bool { return string(hot.Key) == key && len(hot.Copies) > 0 })
	})
}

// troubledMoves visits each memcached key that moved while one of its servers had trouble.
func (s *stretch) troubledMoves(visit func(key string, since time.Duration)) {
	if s.seen.protocol != protocol.Memcached {
		return
	}
	for _, e := range s.during(s.seen.troubles) {
		for key, owners := range s.owners {
			if len(owners) > 1 && slices.Contains(owners, e.subject) {
				visit(key, e.from)
			}
		}
	}
}

func excuseUnfilledKeys(l *ledger, s *stretch) {
	s.troubledMoves(func(key string, since time.Duration) { l.declare(history.Loss, key, since, s.settled) })
}

func excuseLatePlaceholders(l *ledger, s *stretch) {
	s.troubledMoves(func(key string, since time.Duration) {
		l.mayBeEmpty[key] = append(l.mayBeEmpty[key], event{key, since, s.settled + placeholderLife})
	})
}

// What such a proxy wrote to the wrong server stays wrong until the key is written again.
func excuseDetachedProxies(l *ledger, s *stretch) {
	if !s.seen.servesDetached {
		return
	}
	for _, e := range s.during(s.seen.detached) {
		if len(s.seen.plansIn(e.from, e.to)) < 2 {
			continue
		}
		for key := range s.owners {
			l.declare(history.Lapse, key, e.from, s.refilled)
			l.declare(history.Loss, key, e.from, s.settled)
		}
	}
}
