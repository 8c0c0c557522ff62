package fleet

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
)

// maxSilence is how long no server may answer before they are taken for down. A
// visit that hangs must still end within stamp.BeatLife.
const maxSilence = stamp.BeatLife - 2*time.Second

// A vigil stops a proxy on a routing file before another can have taken it for
// gone: when it was paused, has reached no server, or has seen an epoch that it has
// not looked into.
type vigil struct {
	mu sync.Mutex
	// known is the latest epoch that agrees with this proxy's plan, and seen the latest of all.
	known, seen int64
	// until is BeatLife after the last visit that counts.
	until, reached time.Time
	// cutOff has the servers count as down, so that none serves again before its stamp is read.
	cutOff bool
	// overtaken is set until the plan that replaces this proxy's has drained.
	overtaken bool
}

func (f *File) visited(asked time.Time, reached bool, epoch int64) {
	f.watch(func(v *vigil) {
		if v.seen = max(v.seen, epoch); reached {
			v.reached = latest(v.reached, asked)
		}
		if reached || v.reached.IsZero() || time.Since(v.reached) > maxSilence {
			v.until = latest(v.until, asked.Add(stamp.BeatLife))
		}
	})
}

func (f *File) know(epoch int64) { f.watch(func(v *vigil) { v.known = max(v.known, epoch) }) }

func (f *File) setOvertaken(overtaken bool) {
	f.watch(func(v *vigil) {
		if v.overtaken = overtaken; overtaken {
			f.serveUntil(time.Now())
		}
	})
}

// watch acts on a change to the vigil.
func (f *File) watch(change func(*vigil)) {
	v := &f.vigil
	v.mu.Lock()
	defer v.mu.Unlock()
	if change(v); v.seen > v.known {
		f.steward.signal()
		return
	}
	if v.overtaken {
		return
	}
	if cutOff := !v.reached.IsZero() && v.until.Sub(v.reached) > stamp.BeatLife; cutOff != v.cutOff {
		if v.cutOff = cutOff; cutOff {
			f.log.Warn("no server answers; each counts as down until one has shown its stamp")
		}
		f.path.TakeServersForDown(cutOff)
	}
	if v.until.Sub(f.State().ServesUntil) > stamp.BeatInterval/4 {
		f.serveUntil(v.until)
	}
}

func (f *File) epochs() (known, seen int64) {
	f.vigil.mu.Lock()
	defer f.vigil.mu.Unlock()
	return f.vigil.known, f.vigil.seen
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
