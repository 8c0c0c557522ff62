package credentials

import (
	"hash/maphash"
	"net/netip"
	"sync/atomic"
	"time"
)

const (
	// Each failed login adds failureCost to its source's debt, which time pays off.
	failureCost = 100 * time.Millisecond
	// freeDebt lets a few typing mistakes be answered at once.
	freeDebt = 5 * failureCost
	// maxFailureDelay bounds how long an answer is kept back.
	maxFailureDelay = 5 * time.Second
	// maxSuccessDelay is well within the time that clients allow for connecting.
	maxSuccessDelay = 250 * time.Millisecond

	throttleSlots = 1 << 14
)

var throttleSeed = maphash.MakeSeed()

// A Throttle slows the guessing of passwords. It keeps a fixed table, so sources
// may share a debt; that costs a right password maxSuccessDelay at most. The zero
// value is ready, and it takes no lock.
type Throttle struct {
	paidAt [throttleSlots]atomic.Int64
}

// Delay notes a login, and returns how long to keep its answer back. A right
// password from a source in debt waits too. Otherwise a guesser would take a
// moment's silence for a refusal, and hang up.
func (t *Throttle) Delay(peer string, right bool, now time.Duration) time.Duration {
	paidAt := &t.paidAt[maphash.Comparable(throttleSeed, sourceOf(peer))%throttleSlots]
	for {
		before := paidAt.Load()
		debt := max(time.Duration(before)-now, 0)
		delay := max(debt-freeDebt, 0)
		if right {
			return min(delay, maxSuccessDelay)
		}
		if paidAt.CompareAndSwap(before, int64(now+min(debt+failureCost, freeDebt+maxFailureDelay))) {
			return delay
		}
	}
}

// sourceOf takes an IPv6 network for one host, and all of a unix socket's peers.
func sourceOf(peer string) netip.Prefix {
	address, _ := netip.ParseAddrPort(peer)
	ip := address.Addr().Unmap()
	source, _ := ip.Prefix(min(ip.BitLen(), 64))
	return source
}
