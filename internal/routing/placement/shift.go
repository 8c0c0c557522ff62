package placement

import (
	"math/rand/v2"
	"slices"
	"strconv"
)

// A Shift says which servers may lose keys, and which gain them, when one Map
// gives way to another. It never leaves one out, and is exact for
// two rings and for two slot tables.
type Shift struct{ Losers, Gainers []bool }

// Empty reports whether every key stays where it is.
func (s Shift) Empty() bool { return !slices.Contains(s.Losers, true) }

func (s Shift) add(from, to int) { s.Losers[from], s.Gainers[to] = true, true }

// Compare takes same to tell whether a server of from is one of to.
//
//go:norace
func Compare(from, to *Map, same func(i, j int) bool) Shift {
	s := Shift{make([]bool, len(from.servers)), make([]bool, len(to.servers))}
	alike := from.Scheme == to.Scheme
	if alike && samePlacer(from.placer, to.placer, same) {
		return s
	}
	fromRing, _ := from.placer.(*ring)
	if toRing, _ := to.placer.(*ring); alike && fromRing != nil && toRing != nil {
		for _, pair := range toRing.handoversFrom(fromRing) {
			if i, j := int(pair[0]), int(pair[1]); !same(i, j) {
				s.add(i, j)
			}
		}
		return s
	}
	if before, after := positions(from.placer), positions(to.placer); alike && before != nil && after != nil {
		// Most positions stay, so same is asked about each server's own only once.
		staysAs := slices.Repeat([]int{-1}, len(from.servers))
		for position := range before {
			switch i, j := int(before[position]), int(after[position]); {
			case staysAs[i] == j:
			case same(i, j):
				staysAs[i] = j
			default:
				s.add(i, j)
			}
		}
		return s
	}
	// Where only positions count, a list of the same length hands on each position's keys whole.
	if alike && positionalOf(from.placer).alike(positionalOf(to.placer)) {
		for i := range from.servers {
			if !same(i, i) {
				s.add(i, i)
			}
		}
		return s
	}
	// Under rendezvous, no key passes between two servers that both stay as they were.
	steadyFrom, steadyTo := make([]bool, len(from.servers)), make([]bool, len(to.servers))
	if alike && from.Algorithm == Rendezvous {
		for i, was := range from.servers {
			if j := slices.Index(to.servers, was); j >= 0 && same(i, j) {
				steadyFrom[i], steadyTo[j] = true, true
			}
		}
	}
	for i := range from.servers {
		for j := range to.servers {
			if !same(i, j) && (!steadyFrom[i] || !steadyTo[j]) {
				s.add(i, j)
			}
		}
	}
	return s
}

// samples puts an estimated share within 0.2 points, 19 times in 20.
const samples = 1 << 18

// Measure divides the keys into equal parts, and gives count the size of each and its
// server in both maps. It is exact for two rings or two slot tables, and otherwise
// places made-up keys, which have no hash tag.
func Measure(from, to *Map, count func(from, to int, share float64)) {
	if before, after := positions(from.placer), positions(to.placer); before != nil && after != nil && from.Algorithm == to.Algorithm {
		for position := range before {
			count(int(before[position]), int(after[position]), 1/float64(len(before)))
		}
		return
	}
	random, key := rand.NewPCG(1, 1), make([]byte, 0, 16)
	for range samples {
		key = strconv.AppendUint(key[:0], random.Uint64(), 32)
		count(from.placer.place(key), to.placer.place(key), 1.0/samples)
	}
}

// positions returns the owners of a placer that is a table, or else nil.
func positions(p placer) []uint16 {
	switch table := p.(type) {
	case *ring:
		return table.owners()
	case *SlotTable:
		return table[:]
	}
	return nil
}

// samePlacer is a quick test that no key moves. Rings of the same servers are one ring.
func samePlacer(from, to placer, same func(i, j int) bool) bool {
	switch before := from.(type) {
	case *ring:
		for i := range before.servers {
			if from != to || !same(i, i) {
				return false
			}
		}
		return true
	case *jump:
		after, ok := to.(*jump)
		return ok && before.Equal(&after.Buckets, same)
	case *modula:
		after, ok := to.(*modula)
		return ok && before.Equal(&after.Buckets, same)
	case poolPerZone:
		after, ok := to.(poolPerZone)
		return ok && before[:1].equal(after[:1], same)
	case *ketama:
		after, ok := to.(*ketama)
		return ok && slices.EqualFunc(before.points, after.points, func(a, b ketamaPoint) bool {
			return a.value == b.value && same(int(a.server), int(b.server))
		})
	}
	return false
}
