package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy/rediscmd"
)

// errDetachedInFlight replaces a reply that comes after the lease has ended. The
// fleet no longer waits for this proxy, so the key may have another server by then.
var errDetachedInFlight = &pool.Error{Failure: pool.Disconnected, Message: detached.message + "; the request may have taken effect"}

// lease is the proxy's right to serve by its plan.
type lease struct {
	until  time.Duration
	expiry netloop.Timer
	lapses uint64 // times that it was renewed too late
	// graceEnds is set by the first request to find that the lease of expired is over.
	expired, graceEnds time.Duration
}

// detached reports whether the lease has run out, so that requests are refused.
func (w *worker) detached() bool { return w.loop.Now() >= w.lease.until }

func (w *worker) renewLease(until time.Duration) {
	if w.detached() {
		if w.lease.lapses++; w.lease.expiry.IsSet() { // after a pause, this may come before the timer
			w.detachClients()
		}
	}
	w.lease.until = until
	w.loop.Schedule(&w.lease.expiry, until)
}

func (w *worker) detachClients() { w.tellCommands((*rediscmd.Client).Detach) }

// awaitRenewal parks the session for the first moments after the lease has run out.
// A process that was paused needs that long to ask whether its plan still stands.
func (s *session) awaitRenewal() bool {
	const grace, retry = 250 * time.Millisecond, 5 * time.Millisecond
	l, now := &s.worker.lease, s.worker.loop.Now()
	if l.expired != l.until {
		l.expired, l.graceEnds = l.until, now+grace
	}
	if now >= l.graceEnds {
		return false
	}
	s.awaitPlan(now + retry)
	return true
}
