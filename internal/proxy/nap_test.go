package proxy

import (
	"testing"
	"time"
)

func TestOnlyALastingCrowdMakesTheLoopNap(t *testing.T) {
	var c crowd
	var now time.Duration
	// napsIn counts over iterations of 100 µs.
	napsIn := func(span time.Duration, waiting, events int) (naps int) {
		for end := now + span; now < end; now += 100 * time.Microsecond {
			if c.nap(now, waiting, events) > 0 {
				naps++
			}
		}
		return naps
	}
	if naps := napsIn(time.Second, 3, 2) + napsIn(time.Millisecond, 50, 10) + napsIn(time.Second, 3, 2); naps > 0 {
		t.Errorf("%d naps at light load with one hiccup", naps)
	}
	napsIn(time.Second, 30, 10)
	if naps := napsIn(time.Millisecond, 2, 10); naps != 10 {
		t.Errorf("%d naps in 10 iterations while the crowd was away for a moment", naps)
	}
	if naps := napsIn(time.Second, 30, napEvents) + napsIn(time.Second, 30, 0); naps > 0 {
		t.Errorf("%d naps after iterations that were full or empty", naps)
	}
	c.nap(now, 0, 1)
	if c.nap(now+time.Second, 1, 1) > 0 {
		t.Error("the first request after a silence was followed by a nap")
	}
}
