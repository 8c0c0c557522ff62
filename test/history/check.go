package history

import (
	"cmp"
	"slices"
	"time"
)

// Check returns the reads that break the promise, earliest first.
func Check(ops []Op) []Violation {
	byKey := map[string][]*Op{}
	for i := range ops {
		if op := &ops[i]; op.Kind != Read || !op.Failed {
			byKey[op.Key] = append(byKey[op.Key], op)
		}
	}
	var violations []Violation
	for _, ops := range byKey {
		r := newRegister(ops)
		for _, op := range ops {
			if op.Kind != Read {
				continue
			}
			if anomaly, evidence := r.judge(op); anomaly != "" {
				violations = append(violations, Violation{anomaly, op, evidence})
			}
		}
	}
	slices.SortFunc(violations, func(a, b Violation) int {
		return cmp.Or(cmp.Compare(a.Read.Start, b.Read.Start), cmp.Compare(a.Read.Key, b.Read.Key))
	})
	return violations
}

// A register is one key's history, indexed for judging its reads.
type register struct {
	versions map[string]*version
	// Each timeline's comment reads "from when: what is ranked".
	changes  timeline // a write or delete is acknowledged: its start
	writes   timeline // the same, without deletes
	sighted  timeline // a write is acknowledged: the start of each read of it
	absences timeline // the key may be absent: when the cause was surely over
	lapses   timeline // a lapse starts: its end
}

// A version is a write and what reads revealed of it.
type version struct {
	write *Op
	// applied is the earliest proof that it took effect: its acknowledgement, or
	// the end of a read that returned it.
	applied time.Duration
}

func newRegister(ops []*Op) *register {
	r := &register{versions: map[string]*version{}}
	r.absences.add(-Never, -Never, nil)
	for _, op := range ops {
		switch op.Kind {
		case Write:
			if op.Value == "" || r.versions[op.Value] != nil {
				panic("history: every write needs a value of its own: " + op.String())
			}
			r.versions[op.Value] = &version{op, op.acknowledged()}
			r.changes.add(op.acknowledged(), op.Start, op)
			r.writes.add(op.acknowledged(), op.Start, op)
			if op.Life != (Life{}) {
				r.absences.add(op.Start+op.Life.Min, op.acknowledged(), op)
			}
		case Delete:
			r.changes.add(op.acknowledged(), op.Start, op)
			r.absences.add(op.Start, op.acknowledged(), op)
		case Loss:
			r.absences.add(op.Start, op.End, op)
		case Lapse:
			r.lapses.add(op.Start, op.End, op)
		}
	}
	r.lapses.index()
	lastRead := map[*version]*Op{}
	for _, op := range ops {
		if v := r.versions[op.Value]; op.Kind == Read && v != nil {
			v.applied = min(v.applied, op.End)
			if last := lastRead[v]; !r.excused(op) && (last == nil || op.Start > last.Start) {
				lastRead[v] = op
			}
		}
	}
	for _, op := range ops {
		if v := r.versions[op.Value]; lastRead[v] == op {
			r.sighted.add(v.write.acknowledged(), op.Start, op)
		}
	}
	for _, t := range []*timeline{&r.changes, &r.writes, &r.sighted, &r.absences} {
		t.index()
	}
	return r
}

func (r *register) excused(read *Op) bool {
	lapse, _ := r.lapses.bestBefore(read.End + 1)
	return lapse.rank >= read.Start
}

func (r *register) judge(read *Op) (Anomaly, []*Op) {
	v := r.versions[read.Value]
	switch {
	case read.Value != "" && v == nil:
		return Unwritten, nil
	case read.Value != "" && v.write.Start > read.End:
		return Unwritten, []*Op{v.write}
	case r.excused(read):
		return "", nil
	case read.Value == "":
		return r.judgeMiss(read)
	}
	write := v.write
	if newer, _ := r.changes.bestBefore(read.Start); newer.rank > v.applied {
		return Stale, []*Op{write, newer.op}
	}
	if write.Life != (Life{}) && read.Start-write.Life.Max > v.applied {
		return Expired, []*Op{write}
	}
	// Overlapping writes may land in either order, but in only one. Once both are
	// acknowledged, two reads that disagree cannot both be fresh.
	rival, runnerUp := r.sighted.bestBefore(read.Start)
	if rival.op != nil && rival.op.Value == read.Value {
		rival = runnerUp
	}
	if rival.rank > write.acknowledged() {
		return Stale, []*Op{write, r.versions[rival.op.Value].write, rival.op}
	}
	return "", nil
}

// judgeMiss looks for a cause of absence that no acknowledged write replaced.
func (r *register) judgeMiss(read *Op) (Anomaly, []*Op) {
	write, _ := r.writes.bestBefore(read.Start)
	if cause, _ := r.absences.bestBefore(read.End + 1); cause.rank < write.rank {
		return FalseMiss, []*Op{write.op}
	}
	return "", nil
}
