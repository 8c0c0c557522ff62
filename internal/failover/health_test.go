package failover

import (
	"testing"
	"time"
)

const testTimeout = 300 * time.Millisecond

// A probed server follows Health's own pace on a clock of its own.
type probed struct {
	Health
	now time.Time
}

func newProbed() *probed { return &probed{now: time.Unix(1e9, 0)} }

func (p *probed) fail(took time.Duration) {
	p.Failed(p.now, p.now.Add(took), testTimeout)
	p.now = p.now.Add(took + p.Pause())
}

func (p *probed) pass() {
	p.Passed(p.now)
	p.now = p.now.Add(p.Pause())
}

// until probes until the verdict is reached, and returns when that probe began.
func (p *probed) until(verdict Verdict) (after time.Duration) {
	for began := p.now; p.Verdict() != verdict; {
		if after = p.now.Sub(began); verdict == Down {
			p.fail(testTimeout)
		} else {
			p.pass()
		}
	}
	return after
}

func TestOnlyLastingFailureOpensTheBreaker(t *testing.T) {
	p := newProbed()
	for range 10 {
		for range 3 { // a command that takes a second
			p.fail(testTimeout)
		}
		p.pass()
		for range 3 { // the proxy is paused
			p.fail(2 * time.Second)
		}
		if p.Verdict() == Down {
			t.Fatal("the breaker opened")
		}
	}
	if took := p.until(Down) + testTimeout; took < openAfter || took > 2*time.Second {
		t.Errorf("a hung server opened the breaker after %v", took)
	}
}

func TestFlappingLengthensProbation(t *testing.T) {
	p := newProbed()
	for _, want := range []int64{50, 500, 1000, 2000, 4000, 8000, 16000, 16000} {
		p.until(Down)
		if got := p.until(Healthy); got.Milliseconds() != want {
			t.Errorf("readmitted after %v, want %d ms", got, want)
		}
	}
	p.now = p.now.Add(flapWindow)
	p.until(Down)
	if got := p.until(Healthy); got != minProbePause {
		t.Errorf("after a quiet spell, readmitted after %v", got)
	}
}
