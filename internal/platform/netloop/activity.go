package netloop

import "time"

const (
	// A loop turns busy after more than busyWaits waits or busyWork of work within
	// one activityWindow, which a round of heartbeats or a lone multi-get does not
	// reach. It stays busy until an activityWindow passes with no event.
	activityWindow = 20 * time.Millisecond
	busyWaits      = 32
	busyWork       = time.Millisecond
)

// activity tells flowing traffic from a trickle, since each has its own cheapest
// way to wait.
type activity struct {
	busy      bool
	waits     int
	work      time.Duration
	since     time.Duration
	lastEvent time.Duration
}

// observe notes that a wait has ended.
func (a *activity) observe(now time.Duration, eventful bool) {
	if now-a.since > activityWindow {
		a.since, a.waits, a.work = now, 0, 0
	}
	if eventful {
		a.lastEvent = now
	}
	a.waits++
	a.busy = a.waits > busyWaits || a.busy && now-a.lastEvent < activityWindow
}

// worked notes the length of an iteration of a loop that is not busy. Long
// iterations make few waits, and meanwhile nobody may be serving Go's poller.
func (a *activity) worked(length time.Duration) {
	a.work += length
	a.busy = a.work > busyWork
}
