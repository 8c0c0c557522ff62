//go:build linux && !portable

package netloop

import (
	"math/rand/v2"
	"runtime"
	"testing"
	"time"
)

func newTestPoller(t *testing.T) *poller {
	t.Helper()
	p, err := newPoller()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(p.close)
	return p
}

func TestNoEventIsLostBetweenParkingAndHolding(t *testing.T) {
	p, random := newTestPoller(t), rand.New(rand.NewPCG(7, 8))
	turns := make(chan int)
	defer close(turns)
	go func() {
		for yields := range turns {
			for range yields {
				runtime.Gosched()
			}
			p.wake()
		}
	}()
	until := Clock() + time.Minute
	for round := range 2000 {
		turns <- random.IntN(50)
		// A holding wait may end with nothing, and the next may be of either kind.
		for woken := false; !woken && Clock() < until; {
			woken = p.wait(Clock(), until, random.IntN(4) == 0)
		}
		if Clock() >= until {
			t.Fatalf("slept through the event of round %d", round)
		}
	}
}

// As after a pause of the whole process: a reply must be seen before its timeout.
func TestParkingPastTheDeadlineStillCollects(t *testing.T) {
	p := newTestPoller(t)
	p.wake()
	if !p.wait(0, 1, false) {
		t.Error("the event was left behind")
	}
}

func TestParkingAllocatesNothing(t *testing.T) {
	p := newTestPoller(t)
	if allocations := testing.AllocsPerRun(20, func() {
		p.wait(Clock(), Clock()+time.Millisecond, false)
		p.wait(0, 0, true)
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestParkingEndsOnceAtItsLatestDeadline(t *testing.T) {
	p := newTestPoller(t)
	for _, replaced := range []time.Duration{time.Hour, 0} {
		p.timer.set(Clock() + replaced)
		until := Clock() + 5*time.Millisecond
		if p.wait(Clock(), until, false) || Clock() < until {
			t.Errorf("after a deadline in %v, the wait ended %v early or as if woken", replaced, until-Clock())
		}
		if p.poll(0); p.count != 0 {
			t.Error("the timer went off again")
		}
	}
}
