package blocking

import (
	"slices"
	"testing"
)

func TestTheLineGoesOldestFirstAndEnds(t *testing.T) {
	t.Parallel()
	l, a, b := &Line{}, []byte("a"), []byte("b")
	var woken []uint64
	join := func(ticket uint64, follows bool, keys ...[]byte) *turn {
		return l.join(ticket, keys, follows, func() { woken = append(woken, ticket) })
	}
	resume := l.Pause()
	second := join(2, false, a, b, a)
	if l.hasCome(second) {
		t.Fatal("a turn came before every loop had put its commands in line")
	}
	turns := []*turn{join(1, false, a), second, join(3, true, b)}
	resume()
	for i, next := range turns {
		if !l.hasCome(next) || !slices.Contains(woken, next.ticket) || slices.ContainsFunc(turns[i+1:], l.hasCome) {
			t.Fatalf("it is not the turn of %d alone; woken were %v", next.ticket, woken)
		}
		if got := l.hasOlder([][]byte{a, b}); got == next.follows {
			t.Errorf("with %d in front, a newcomer must wait: %v", next.ticket, got)
		}
		woken = nil
		l.leave(next)
	}
	if len(l.byKey) > 0 {
		t.Errorf("the line still holds %v", l.byKey)
	}
}
