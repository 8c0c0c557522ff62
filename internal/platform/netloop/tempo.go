package netloop

import "time"

const (
	// A loop turns busy after more than busyWaits waits or busyWork of work within
	// one tempoWindow, which a round of heartbeats or a lone multi-get does not
	// reach. It stays busy until a tempoWindow passes with no event.
	tempoWindow = 20 * time.Millisecond
	busyWaits   = 32
	busyWork    = time.Millisecond
)

// tempo tells flowing traffic from a trickle, since each has its own cheapest
// way to wait.
type tempo struct {
	busy      bool
	waits     int
	work      time.Duration
	since     time.Duration
	lastEvent time.Duration
}

// observe notes that a wait has ended.
func (t *tempo) observe(now time.Duration, eventful bool) {
	if now-t.since > tempoWindow {
		t.since, t.waits, t.work = now, 0, 0
	}
	if eventful {
		t.lastEvent = now
	}
	t.waits++
	t.busy = t.waits > busyWaits || t.busy && now-t.lastEvent < tempoWindow
}

// worked notes the length of an iteration of a loop that is not busy. Long
// iterations make few waits, and meanwhile nobody may be serving Go's poller.
func (t *tempo) worked(length time.Duration) {
	t.work += length
	t.busy = t.work > busyWork
}
