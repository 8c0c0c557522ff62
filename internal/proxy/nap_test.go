package proxy

import (
	"testing"
	"time"
)

// What an event costs on two machines.
const slowEvent, fastEvent = 8 * time.Microsecond, 2 * time.Microsecond

// napper plays an iteration every 100 µs.
type napper struct {
	recentLoad
	now       time.Duration
	eventCost time.Duration
}

// longestIn returns the longest nap of a span of like iterations.
func (n *napper) longestIn(span time.Duration, waiting, events int) (longest time.Duration) {
	for end := n.now + span; n.now < end; n.now += 100 * time.Microsecond {
		longest = max(longest, n.nap(n.now, waiting, events, time.Duration(events)*n.eventCost))
	}
	return longest
}

func TestNapSuitsASteadyLoad(t *testing.T) {
	for _, load := range []struct {
		name            string
		waiting, events int
		eventCost, want time.Duration
	}{
		{"one fast client", 1, 10, slowEvent, 0},
		{"three fast clients", 3, 6, slowEvent, 0},
		{"a few clients of distant servers", 5, 1, slowEvent, 0},
		{"a few fast clients", 5, 6, slowEvent, shortNap},
		{"the same on a machine that they do not tax", 5, 6, fastEvent, 0},
		{"a crowd", 30, 10, fastEvent, longNap},
		{"a crowd that fills each iteration", 30, napEvents, fastEvent, 0},
		{"a crowd and nothing to do", 30, 0, fastEvent, 0},
	} {
		n := napper{eventCost: load.eventCost}
		if got := n.longestIn(time.Second, load.waiting, load.events); got != load.want {
			t.Errorf("%s: a nap of %v, want %v", load.name, got, load.want)
		}
	}
}

func TestNapsFollowOnlyLastingChanges(t *testing.T) {
	n := napper{eventCost: slowEvent}
	n.longestIn(time.Second, 3, 2)
	if nap := max(n.longestIn(time.Millisecond, 50, 10), n.longestIn(time.Second, 3, 2)); nap > 0 {
		t.Errorf("a nap of %v at light load with one hiccup", nap)
	}
	n.longestIn(time.Second, 30, 10)
	n.longestIn(time.Millisecond, 2, 10)
	if nap := n.nap(n.now, 0, 1, slowEvent); nap != longNap {
		t.Errorf("a nap of %v while the crowd was away for a moment", nap)
	}
	if nap := n.nap(n.now+time.Second, 1, 1, slowEvent); nap > 0 {
		t.Errorf("a nap of %v after the first request to end a silence", nap)
	}
}
