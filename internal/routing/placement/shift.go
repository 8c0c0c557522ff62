package routing

import (
	"bytes"
	"slices"
)

// A shift says which servers may lose keys, and which gain them, when one pool's
// placement gives way to another's. It never leaves one out, and is exact for
// two rings and for two slot tables.
type shift struct{ losers, gainers []bool }

func (s shift) empty() bool { return !slices.Contains(s.losers, true) }

func (s shift) add(from, to int) { s.losers[from], s.gainers[to] = true, true }

// shiftBetween takes same to tell whether a server of from is one of to.
func shiftBetween(from, to *Pool, same func(i, j int) bool) shift {
	s := shift{make([]bool, len(from.Servers)), make([]bool, len(to.Servers))}
	alike := from.Placement == to.Placement && from.hashTag == to.hashTag && from.hash == to.hash
	if alike && samePlacer(from.placer, to.placer, same) {
		return s
	}
	if before, after := positions(from.placer), positions(to.placer); alike && before != nil && after != nil {
		for position := range before {
			if i, j := int(before[position]), int(after[position]); !same(i, j) {
				s.add(i, j)
			}
		}
		return s
	}
	// Under rendezvous, no key passes between two servers that both stay as they were.
	steadyFrom, steadyTo := make([]bool, len(from.Servers)), make([]bool, len(to.Servers))
	if alike && from.Placement == Rendezvous {
		for i, was := range from.Servers {
			if j := to.serverNamed(was.Name); j >= 0 && to.Servers[j].Weight == was.Weight && same(i, j) {
				steadyFrom[i], steadyTo[j] = true, true
			}
		}
	}
	for i := range from.Servers {
		for j := range to.Servers {
			if !same(i, j) && (!steadyFrom[i] || !steadyTo[j]) {
				s.add(i, j)
			}
		}
	}
	return s
}

// positions returns the owners of a placer that is a table, or else nil.
func positions(p placer) []uint16 {
	switch table := p.(type) {
	case *ring:
		return table.owners()
	case *slotTable:
		return table[:]
	}
	return nil
}

func samePlacer(from, to placer, same func(i, j int) bool) bool {
	switch before := from.(type) {
	case *ring:
		after, ok := to.(*ring)
		ok = ok && before.servers == after.servers && bytes.Equal(before.packed, after.packed)
		for i := 0; ok && i < before.servers; i++ {
			ok = same(i, i)
		}
		return ok
	case *jump:
		after, ok := to.(*jump)
		return ok && before.equal(&after.buckets, same)
	case *modula:
		after, ok := to.(*modula)
		return ok && before.equal(&after.buckets, same)
	case *ketama:
		after, ok := to.(*ketama)
		return ok && slices.EqualFunc(before.points, after.points, func(a, b ketamaPoint) bool {
			return a.value == b.value && same(int(a.server), int(b.server))
		})
	}
	return false
}

func (b *buckets) equal(other *buckets, same func(i, j int) bool) bool {
	return slices.Equal(b.ends, other.ends) && slices.EqualFunc(b.servers, other.servers, same)
}
