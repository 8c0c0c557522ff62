package proxy

import (
	"testing"
	"time"
)

// napper plays iterations of 100 µs.
type napper struct {
	recentLoad
	now time.Duration
}

// longestIn returns the longest nap of a span of like iterations.
func (n *napper) longestIn(span time.Duration, waiting, events int) (longest time.Duration) {
	for end := n.now + span; n.now < end; n.now += 100 * time.Microsecond {
		longest = max(longest, n.nap(n.now, waiting, events))
	}
	return longest
}

func TestNapSuitsASteadyLoad(t *testing.T) {
	for _, load := range []struct {
		name            string
		waiting, events int
		want            time.Duration
	}{
		{"one fast client", 1, 10, 0},
		{"a few clients of distant servers", 5, 1, 0},
		{"a few fast clients", 5, 6, shortNap},
		{"a crowd", 30, 10, longNap},
		{"a crowd that fills each iteration", 30, napEvents, 0},
		{"a crowd and nothing to do", 30, 0, 0},
	} {
		if got := new(napper).longestIn(time.Second, load.waiting, load.events); got != load.want {
			t.Errorf("%s: a nap of %v, want %v", load.name, got, load.want)
		}
	}
}

func TestNapsFollowOnlyLastingChanges(t *testing.T) {
	var n napper
	n.longestIn(time.Second, 3, 2)
	if nap := max(n.longestIn(time.Millisecond, 50, 10), n.longestIn(time.Second, 3, 2)); nap > 0 {
		t.Errorf("a nap of %v at light load with one hiccup", nap)
	}
	n.longestIn(time.Second, 30, 10)
	n.longestIn(time.Millisecond, 2, 10)
	if nap := n.nap(n.now, 0, 1); nap != longNap {
		t.Errorf("a nap of %v while the crowd was away for a moment", nap)
	}
	if nap := n.nap(n.now+time.Second, 1, 1); nap > 0 {
		t.Errorf("a nap of %v after the first request to end a silence", nap)
	}
}
