package copies

import "testing"

func TestOnlyCopiesThatRepayTheirFillsAreRead(t *testing.T) {
	var m mix
	for _, phase := range []struct{ readsPerWrite, copies int }{{1, 0}, {10, 2}, {100, 7}, {2, 0}} {
		for range 4 * mixMemory / phase.readsPerWrite {
			m.add(phase.readsPerWrite, 1)
		}
		if got := m.affords(7); got != phase.copies {
			t.Errorf("%d copies at %d reads to a write, want %d", got, phase.readsPerWrite, phase.copies)
		}
	}
	for range 4 * mixMemory {
		m.add(1, 0)
	}
	if got := m.affords(63); got != 63 {
		t.Errorf("%d copies long after the last write", got)
	}
}
