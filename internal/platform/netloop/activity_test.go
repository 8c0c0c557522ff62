package netloop

import (
	"testing"
	"time"
)

func TestALoopIsBusyOnlyWhileTrafficFlows(t *testing.T) {
	var pace activity
	var now time.Duration
	for _, phase := range []struct {
		name     string
		waits    int
		gap      time.Duration
		eventful bool
		busy     bool
	}{
		{"a trickle", 1000, 2 * time.Millisecond, true, false},
		{"a pause", 1, time.Second, false, false},
		{"a round of heartbeats", 20, time.Microsecond, true, false},
		{"a flow", 100, 100 * time.Microsecond, true, true},
		{"a slower flow", 1000, 2 * time.Millisecond, true, true},
		{"a hiccup", 1, 10 * time.Millisecond, false, true},
		{"silence", 2, 10 * time.Millisecond, false, false},
		{"work that needs no event", 100, time.Microsecond, false, true},
	} {
		for range phase.waits {
			now += phase.gap
			pace.observe(now, phase.eventful)
		}
		if pace.busy != phase.busy {
			t.Fatalf("after %s, busy is %v", phase.name, pace.busy)
		}
	}
}

func TestLongIterationsMakeALoopBusy(t *testing.T) {
	for length, wantBusy := range map[time.Duration]bool{50 * time.Microsecond: false, 400 * time.Microsecond: true, 2 * time.Millisecond: true} {
		var pace activity
		for now := time.Second; now < 2*time.Second; now += 2 * time.Millisecond {
			if pace.observe(now, true); !pace.busy {
				pace.worked(length)
			}
		}
		if pace.busy != wantBusy {
			t.Errorf("with iterations of %v, busy is %v", length, pace.busy)
		}
	}
}
