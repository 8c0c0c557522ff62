package combine

import (
	"bytes"
	"math/bits"
	"slices"
)

// A sequencer keeps one connection's order, by three rules.
//
//  1. Within a batch, its requests join groups in the order that those are sent.
//  2. Any other request of the same lane first has them sent, each by itself.
//  3. While a request may have to be sent again, or is with the stages, none follows it on
//     its key.
type sequencer struct {
	parts []*clientPart // in open batches, and in others while rule 3 applies
}

// A clientPart is one connection's part of a batch.
type clientPart struct {
	order     *sequencer // nil once it has left
	batch     *batch
	members   chain
	count     int
	latest    int      // its last group
	unsettled groupSet // those that rule 3 applies to
	claimed   bool     // some member is
}

// A groupSet has a bit for each of a batch's groups.
type groupSet uint32

// any reports whether some group in the set passes a test.
func (set groupSet) any(b *batch, test func(*group) bool) bool {
	for ; set != 0; set &= set - 1 {
		if test(b.groups[bits.TrailingZeros32(uint32(set))]) {
			return true
		}
	}
	return false
}

func (l *sequencer) partIn(b *batch) *clientPart {
	for _, s := range l.parts {
		if s.batch == b {
			return s
		}
	}
	return nil
}

func (s *clientPart) leave() {
	if l := s.order; l != nil {
		at := slices.Index(l.parts, s)
		l.parts, s.order = slices.Delete(l.parts, at, at+1), nil
	}
}

// awaits reports whether rule 3 holds up a request, for what has been sent.
func (l *sequencer) awaits(keys [][]byte) bool {
	for _, s := range l.parts {
		if s.batch.sent && s.unsettled.any(s.batch, func(g *group) bool { return !g.ended && g.concerns(keys) }) {
			return true
		}
	}
	return false
}

func (g *group) concerns(keys [][]byte) bool {
	return len(keys) == 0 || slices.ContainsFunc(keys, func(key []byte) bool { return bytes.Equal(g.pool.Unprefixed(key), g.key.name) })
}

// precedes reports whether rule 2 applies.
func (s *clientPart) precedes(keys [][]byte) bool {
	b := s.batch
	return !b.sent && (len(keys) == 0 || slices.ContainsFunc(keys, func(key []byte) bool { return b.laneOf(key) == b.lane }))
}

// SendEarlier implements stage.Sequencer. The stages take one of a connection's writes at a
// time, so several claimed ones can only go as a group.
func (l *sequencer) SendEarlier(keys [][]byte) bool {
	if l.awaits(keys) || slices.ContainsFunc(l.parts, func(s *clientPart) bool { return s.claimed && s.count > 1 && s.precedes(keys) }) {
		return false
	}
	for at := 0; at < len(l.parts); {
		if s := l.parts[at]; s.precedes(keys) {
			s.batch.withdraw(s)
			at = 0
		} else {
			at++
		}
	}
	return true
}
