package history

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

func span(kind Kind, value string, start, end time.Duration) Op {
	return Op{Kind: kind, Key: "k", Value: value, Start: start, End: end}
}

func write(value string, start, end time.Duration) Op { return span(Write, value, start, end) }
func read(value string, start, end time.Duration) Op  { return span(Read, value, start, end) }
func miss(start, end time.Duration) Op                { return span(Read, "", start, end) }
func del(start, end time.Duration) Op                 { return span(Delete, "", start, end) }
func failed(op Op) Op                                 { op.Failed = true; return op }
func mortal(op Op) Op                                 { op.Life = Life{10, 20}; return op }
func elsewhere(op Op) Op                              { op.Key = "other"; return op }

func TestCheck(t *testing.T) {
	a, b := write("a", 1, 2), write("b", 3, 4)
	for name, c := range map[string]struct {
		want Anomaly
		ops  []Op
	}{
		"miss before any write":            {"", []Op{miss(0, 0), miss(1, 5), a}},
		"newest value":                     {"", []Op{a, b, read("b", 5, 6)}},
		"read starts as the write ends":    {"", []Op{a, b, read("a", 4, 6)}},
		"new then old during a write":      {"", []Op{a, write("b", 3, 9), read("b", 4, 5), read("a", 6, 7)}},
		"miss then old during a delete":    {"", []Op{a, del(3, 9), miss(4, 5), read("a", 6, 7)}},
		"overlapping writes, either order": {"", []Op{write("a", 1, 4), write("b", 2, 5), read("a", 6, 7), read("a", 8, 9)}},
		"failed write never lands":         {"", []Op{a, failed(b), read("a", 5, 6)}},
		"failed write lands late":          {"", []Op{failed(a), b, read("b", 5, 6), read("a", 7, 8), read("b", 9, 10)}},
		"failed delete lands late":         {"", []Op{failed(del(1, 2)), b, miss(5, 6)}},
		"failed read":                      {"", []Op{a, failed(miss(3, 4))}},
		"miss after a delete":              {"", []Op{a, del(3, 4), miss(5, 6)}},
		"around an expiry":                 {"", []Op{mortal(a), miss(11, 12), read("a", 21, 22), miss(30, 31)}},
		"miss after a loss":                {"", []Op{a, span(Loss, "", 3, 4), miss(8, 9)}},
		"stale in a lapse":                 {"", []Op{a, b, span(Lapse, "", 3, 6), read("a", 5, 8), read("b", 9, 10)}},

		"overwritten":                    {Stale, []Op{a, b, read("a", 5, 6)}},
		"deleted":                        {Stale, []Op{a, del(3, 4), read("a", 5, 6)}},
		"overwritten, another under way": {Stale, []Op{a, b, write("c", 4, 9), read("a", 5, 6)}},
		"overlapping writes, both ways":  {Stale, []Op{write("a", 1, 4), write("b", 2, 5), read("a", 6, 7), read("b", 8, 9)}},
		"failed write seen, overwritten": {Stale, []Op{failed(a), read("a", 3, 4), write("b", 5, 6), read("a", 7, 8)}},
		"stale after a loss":             {Stale, []Op{a, b, span(Loss, "", 5, 6), read("a", 7, 8)}},
		"stale after a lapse":            {Stale, []Op{a, b, span(Lapse, "", 3, 6), read("a", 7, 8)}},
		"miss of a written key":          {FalseMiss, []Op{a, miss(3, 4)}},
		"miss during an overwrite":       {FalseMiss, []Op{a, write("b", 3, 9), miss(4, 5)}},
		"miss of a rewritten key":        {FalseMiss, []Op{del(1, 2), b, miss(5, 6)}},
		"miss before the delete":         {FalseMiss, []Op{a, miss(3, 4), del(5, 6)}},
		"miss from another key's delete": {FalseMiss, []Op{a, elsewhere(del(3, 4)), miss(5, 6)}},
		"miss before the expiry":         {FalseMiss, []Op{mortal(a), miss(5, 6)}},
		"miss from a replaced TTL":       {FalseMiss, []Op{mortal(a), b, miss(30, 31)}},
		"miss from a repaired loss":      {FalseMiss, []Op{span(Loss, "", 1, 2), b, miss(5, 6)}},
		"outlived its TTL":               {Expired, []Op{mortal(a), read("a", 23, 24)}},
		"invented":                       {Unwritten, []Op{a, read("z", 3, 4)}},
		"invented in a lapse":            {Unwritten, []Op{span(Lapse, "", 0, 9), read("z", 3, 4)}},
		"another key's":                  {Unwritten, []Op{elsewhere(a), read("a", 3, 4)}},
		"from the future":                {Unwritten, []Op{read("b", 1, 2), b}},
	} {
		t.Run(name, func(t *testing.T) {
			got := Check(c.ops)
			if (len(got) == 0) != (c.want == "") || slices.ContainsFunc(got, func(v Violation) bool { return v.Anomaly != c.want }) {
				t.Errorf("got %v, want %q", got, c.want)
			}
		})
	}
}

func TestViolationNamesItsEvidence(t *testing.T) {
	const want = `stale read: [5ns, 6ns] read "k" = "a"
    given [1ns, 2ns] write "k" = "a"
    given [3ns, 4ns] delete "k"`
	if got := Check([]Op{write("a", 1, 2), del(3, 4), read("a", 5, 6)})[0].String(); got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

// atomicHistory runs n ops on a true register, and blurs when each happened.
func atomicHistory(seed uint64, n int) []Op {
	random := rand.New(rand.NewPCG(seed, 0))
	ops, current := make([]Op, n), ""
	for i := range ops {
		at := time.Duration(i)
		op := read(current, at-time.Duration(random.IntN(20)), at+time.Duration(random.IntN(20)))
		switch random.IntN(20) {
		case 0:
			op.Kind, op.Value = Delete, ""
		case 1, 2, 3:
			op.Kind, op.Value, op.Failed = Write, fmt.Sprint(i), random.IntN(10) == 0
		}
		ops[i], current = op, op.Value
	}
	return ops
}

func TestAtomicHistoriesPassUntilAReadIsDelayed(t *testing.T) {
	for seed := range uint64(50) {
		ops := atomicHistory(seed, 1000)
		if got := Check(ops); len(got) > 0 {
			t.Fatalf("seed %d: %v", seed, got[0])
		}
		early := ops[slices.IndexFunc(ops, func(op Op) bool { return op.Kind == Write && !op.Failed })]
		if got := Check(append(ops, read(early.Value, 900, 901))); len(got) == 0 {
			t.Fatalf("seed %d: a late read of %v passed", seed, &early)
		}
	}
}

func BenchmarkCheckMillion(b *testing.B) {
	ops := atomicHistory(1, 1_000_000)
	for b.Loop() {
		if got := Check(ops); len(got) > 0 {
			b.Fatal(got[0])
		}
	}
}
