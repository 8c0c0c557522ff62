package failover

import "time"

const (
	// openAfter is how long probes must keep failing before a breaker opens, so
	// that one slow command or one broken connection does not open it.
	openAfter   = 1500 * time.Millisecond
	minFailures = 2
	minPasses   = 2

	// minProbeTimeout keeps a very short request timeout from condemning a server.
	minProbeTimeout = 250 * time.Millisecond
	// A probe that overran its timeout by stall was held up in the proxy.
	stall = 500 * time.Millisecond

	minProbePause = 50 * time.Millisecond
	maxProbePause = 500 * time.Millisecond

	// A server that fails within flapWindow of its return must pass probes for a
	// probation, which doubles each time.
	flapWindow   = 30 * time.Second
	minProbation = 500 * time.Millisecond
	maxProbation = 16 * time.Second
)

// A Verdict is one proxy's opinion of a server.
type Verdict uint8

const (
	// Unsure is for a server that is not probed yet, or has begun to fail.
	Unsure Verdict = iota
	// Healthy is for one that passes probes.
	Healthy
	// Down means that the breaker is open.
	Down
)

// Health turns a server's probes into a verdict. It does no I/O and reads no
// clock. The zero value is a server that has not been probed.
type Health struct {
	open             bool
	passes, failures int       // in a row
	since            time.Time // when that run began
	closedAt         time.Time
	probation        time.Duration
}

// Passed notes a probe that was answered.
func (h *Health) Passed(now time.Time) {
	if h.passes == 0 {
		h.since = now
	}
	h.passes, h.failures = h.passes+1, 0
	if h.open && h.passes >= minPasses && now.Sub(h.since) >= h.probation {
		h.open, h.closedAt = false, now
	}
}

// Failed notes a probe that was not.
func (h *Health) Failed(began, now time.Time, timeout time.Duration) {
	if now.Sub(began) > timeout+stall {
		h.passes, h.failures = 0, 0
		return
	}
	if h.failures == 0 {
		h.since = began
	}
	h.passes, h.failures = 0, h.failures+1
	if h.open || h.failures < minFailures || now.Sub(h.since) < openAfter {
		return
	}
	h.open = true
	if h.closedAt.IsZero() || now.Sub(h.closedAt) > flapWindow {
		h.probation = 0
	} else {
		h.probation = min(max(2*h.probation, minProbation), maxProbation)
	}
}

// Verdict returns what the probes so far amount to.
func (h *Health) Verdict() Verdict {
	switch {
	case h.open:
		return Down
	case h.passes > 0:
		return Healthy
	}
	return Unsure
}

// Pause returns the time until the next probe.
func (h *Health) Pause() time.Duration {
	switch {
	case h.Verdict() == Healthy:
		return maxProbePause
	case h.open:
		return min(minProbePause<<min(h.failures, 8), maxProbePause)
	}
	return minProbePause
}
