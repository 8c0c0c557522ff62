package file

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
)

// maxSilence is how long no server may answer before they are taken for down. A
// visit that hangs must still end within stamp.HeartbeatTTL.
const maxSilence = stamp.HeartbeatTTL - 2*time.Second

// A watchdog stops a proxy on a routing file before another can have taken it for
// gone: when it was paused, has reached no server, or has seen an epoch that it has
// not looked into.
type watchdog struct {
	mu sync.Mutex
	// known is the latest epoch that agrees with this proxy's plan, and seen the latest of all.
	known, seen int64
	// until is HeartbeatTTL after the last visit that counts, and reached is when a server last answered one.
	until, reached time.Time
	// cutOff has the servers count as down, so that none serves again before its stamp is read.
	cutOff bool
	// overtaken is set until the plan that replaces this proxy's has drained.
	overtaken bool
}

// visited implements stamp.Peers.Visited.
func (n *node) visited(asked time.Time, reached bool, epoch int64) {
	n.updateWatchdog(func(w *watchdog) {
		w.seen = max(w.seen, epoch)
		w.noteVisit(asked, reached)
		if n.State().ServesUntil.After(w.until) {
			n.ServeUntil(w.until)
		}
	})
}

func (w *watchdog) noteVisit(asked time.Time, reached bool) {
	if reached && w.reached.IsZero() {
		w.until = time.Time{} // visits that failed counted only while no server had answered
	}
	if reached && asked.After(w.reached) {
		w.reached = asked
	}
	counts := reached || w.reached.IsZero() || time.Since(w.reached) > maxSilence
	if until := asked.Add(stamp.HeartbeatTTL); counts && until.After(w.until) {
		w.until = until
	}
}

// silent reports whether the proxy serves on by visits that no server answered.
func (w *watchdog) silent() bool {
	return !w.reached.IsZero() && w.until.Sub(w.reached) > stamp.HeartbeatTTL
}

// agree says that an epoch agrees with this proxy's plan.
func (n *node) agree(epoch int64) {
	n.updateWatchdog(func(w *watchdog) { w.known = max(w.known, epoch) })
}

func (n *node) setOvertaken(overtaken bool) {
	n.updateWatchdog(func(w *watchdog) {
		if w.overtaken = overtaken; overtaken {
			n.ServeUntil(time.Now())
		}
	})
}

// updateWatchdog edits the watchdog, and then has the proxy serve on if it may.
func (n *node) updateWatchdog(change func(*watchdog)) {
	w := &n.watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	if change(w); w.seen > w.known {
		n.driver.Changed.Send()
		return
	}
	if w.overtaken {
		return
	}
	if cutOff := w.silent(); cutOff != w.cutOff {
		if w.cutOff = cutOff; cutOff {
			n.Log.Warn("no server answers; each counts as down until one has shown its stamp")
		}
		n.Path.TakeServersForDown(cutOff)
	}
	if w.until.Sub(n.State().ServesUntil) > stamp.HeartbeatInterval/4 {
		n.ServeUntil(w.until)
	}
}

func (n *node) epochs() (known, seen int64) {
	n.watchdog.mu.Lock()
	defer n.watchdog.mu.Unlock()
	return n.watchdog.known, n.watchdog.seen
}
