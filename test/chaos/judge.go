package chaos

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// The ways to break the promise that package history does not know.
const (
	wrongReply history.Anomaly = "wrong or missing reply"
	outOfOrder history.Anomaly = "one connection's requests out of order"
	lost       history.Anomaly = "lost write"
	doubled    history.Anomaly = "doubled write"
	jobLost    history.Anomaly = "a job never ran"
	jobDoubled history.Anomaly = "a job ran twice"
	jobBare    history.Anomaly = "a job ran without its data"
)

// A verdict is what a history shows.
type verdict struct {
	violations []history.Violation
	excused    map[string]int // reads, by the row that excuses them
	tally      tally
}

// judge first holds the history to the promise in full, then grants one excuse
// after another, and counts the reads that each was needed for.
func judge(ops []op, seen *evidence) verdict {
	l := &ledger{ops: ops}
	var stretches []*stretch
	kills := seen.unnoticedKills()
	for _, r := range seen.rounds {
		stretches = append(stretches, newStretch(r, seen, kills, ops))
	}
	v := verdict{violations: l.check(), excused: map[string]int{}, tally: count(ops)}
	for _, e := range excuses {
		before := len(v.violations)
		if before > 0 {
			each(stretches, func(s *stretch) { e.apply(l, s) })
			v.violations = l.check()
		}
		v.excused[e.row] = before - len(v.violations)
	}
	return v
}

// A ledger is a history and the excuses granted so far.
type ledger struct {
	ops []op
	// declared has the losses, and a Delete for each job that a failed take may have removed.
	declared             []history.Op
	failedWritesLandLate bool
}

func (l *ledger) declare(kind history.Kind, key string, start, end time.Duration) {
	l.declared = append(l.declared, history.Op{Kind: kind, Key: key, Start: start, End: end})
}

// check returns at most one violation for each op, earliest first.
func (l *ledger) check() (violations []history.Violation) {
	byKey := map[string][]op{}
	for i := range l.ops {
		o := &l.ops[i]
		if o.misfit != "" {
			violations = append(violations, history.Violation{Anomaly: wrongReply + history.Anomaly(", "+o.misfit), Read: &o.Op})
		}
		if o.Kind != history.Read || !o.Failed {
			byKey[o.Key] = append(byKey[o.Key], *o)
		}
	}
	for _, declared := range l.declared {
		byKey[declared.Key] = append(byKey[declared.Key], op{Op: declared})
	}
	for key, ops := range byKey {
		switch {
		case isLog(key):
			violations = append(violations, checkLog(ops)...)
		case isQueue(key):
			violations = append(violations, l.checkQueue(ops)...)
		default:
			violations = append(violations, l.checkRegister(ops)...)
		}
	}
	slices.SortFunc(violations, func(a, b history.Violation) int { return cmp.Compare(a.Read.Start, b.Read.Start) })
	return violations
}

func (l *ledger) checkRegister(ops []op) []history.Violation {
	wasRead := map[string]bool{}
	for i := range ops {
		if ops[i].Kind == history.Read {
			wasRead[ops[i].Value] = true
		}
	}
	plain := make([]history.Op, 0, len(ops))
	for i := range ops {
		o := ops[i].Op
		// With no excuse, what failed took effect at once or not at all.
		switch {
		case !o.Failed:
		case o.Kind == history.Delete:
			o.Kind, o.Failed = history.Loss, false
		case !wasRead[o.Value]:
			continue
		default:
			o.Failed = l.failedWritesLandLate
		}
		plain = append(plain, o)
	}
	violations := history.Check(plain)
	known := map[history.Op]bool{}
	for _, v := range violations {
		known[*v.Read] = true
	}
	return append(violations, slices.DeleteFunc(checkOrder(ops), func(v history.Violation) bool { return known[*v.Read] })...)
}

// checkOrder judges a register's reads against the changes just before and after
// them in their pipeline, which by their times merely overlap.
func checkOrder(ops []op) (violations []history.Violation) {
	writes := map[string]*op{}
	for _, w := range ofKind(ops, history.Write) {
		writes[w.Value] = w
	}
	for i := range ops {
		read := &ops[i]
		source := writes[read.Value]
		if read.Kind != history.Read || source == nil || source.Failed {
			continue
		}
		evidence := []*history.Op{&source.Op}
		broken := source.pipeline == read.pipeline && source.turn > read.turn
		if i > 0 {
			if last := &ops[i-1]; last.pipeline == read.pipeline && last.Kind != history.Read && !last.Failed &&
				(source.End < last.Start || source.pipeline == last.pipeline && source.turn < last.turn) {
				broken, evidence = true, append(evidence, &last.Op)
			}
		}
		if broken {
			violations = append(violations, history.Violation{Anomaly: outOfOrder, Read: &read.Op, Evidence: evidence})
		}
	}
	return violations
}

func ofKind(ops []op, kind history.Kind) (found []*op) {
	for i := range ops {
		if ops[i].Kind == kind {
			found = append(found, &ops[i])
		}
	}
	return found
}

func anyOverlaps(ops []*op, from, to time.Duration) bool {
	return slices.ContainsFunc(ops, func(o *op) bool { return o.Start <= to && from <= o.End })
}

// A tally counts how operations ended.
type tally struct{ hits, misses, failedReads, changes, failedChanges, jobs int }

func count(ops []op) (t tally) {
	for i := range ops {
		switch o := &ops[i]; {
		case o.Kind != history.Read && o.Failed:
			t.failedChanges++
		case o.Kind != history.Read:
			t.changes++
		case o.Failed:
			t.failedReads++
		case isQueue(o.Key):
			t.jobs += min(len(o.Value), 1)
		case o.Value == "":
			t.misses++
		default:
			t.hits++
		}
	}
	return t
}

func (t tally) counts() map[string]int {
	return map[string]int{
		"reads that found a value": t.hits, "reads that missed": t.misses, "reads that failed": t.failedReads,
		"writes acknowledged": t.changes, "writes that failed": t.failedChanges, "jobs run": t.jobs,
	}
}

// gaps says why a history with no violation may still prove nothing: a proxy that
// fails or misses every read is never stale.
func (v verdict) gaps(name protocol.Name) (gaps []string) {
	const fewest = 500
	t := v.tally
	if reads := t.hits + t.misses + t.failedReads; t.hits < max(fewest, reads/3) {
		gaps = append(gaps, fmt.Sprintf("only %d of %d reads found a value", t.hits, reads))
	}
	if t.changes < max(fewest, t.failedChanges) {
		gaps = append(gaps, fmt.Sprintf("only %d of %d writes were acknowledged", t.changes, t.changes+t.failedChanges))
	}
	if name == protocol.Redis && t.jobs < fewest/10 {
		gaps = append(gaps, fmt.Sprintf("only %d jobs ran", t.jobs))
	}
	if excused := sum(v.excused); excused > (t.hits+t.misses)/4 {
		gaps = append(gaps, fmt.Sprintf("%d of %d answered reads needed an excuse", excused, t.hits+t.misses))
	}
	return gaps
}
