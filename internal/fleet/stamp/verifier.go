package stamp

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Verifier asks the witnesses whether a proxy's plan still stands.
type Verifier struct {
	Fleet   Fleet
	Servers Servers
	// Claims has each that the roster may hold for the proxy, oldest first. There
	// is more than one after a write to etcd whose outcome is unknown.
	Claims []plan.Claim
	// MayServe reports whether the proxy may serve now, by its lease or by an earlier
	// confirmation. Only then does it put back a stamp that a server has lost.
	MayServe func() bool
	// Restamped, if set, hears of each such server.
	Restamped func(routing.Location, Store)
	// Confirmed hears until when the proxy may serve. Calls do not overlap.
	Confirmed func(until time.Time)

	mu      sync.Mutex
	answers map[routing.Location]answer
}

type answer struct {
	epoch int64
	// asked is when the question was sent: the answer may be as old as that.
	asked time.Time
}

// Run asks until ctx ends. A witness that hangs holds up no other.
func (v *Verifier) Run(ctx context.Context) {
	v.answers = map[routing.Location]answer{}
	var witnesses []routing.Location
	for _, claim := range v.Claims {
		witnesses = append(witnesses, claim.Witnesses...)
	}
	slices.Sort(witnesses)
	var asking sync.WaitGroup
	for _, at := range slices.Compact(witnesses) {
		if store := v.Servers[at]; store != nil {
			asking.Go(func() {
				for ctx.Err() == nil {
					v.ask(at, store)
					wakeup.Sleep(ctx, pollInterval)
				}
			})
		}
	}
	asking.Wait()
}

func (v *Verifier) ask(at routing.Location, store Store) {
	asked := time.Now()
	before, stamp, err := v.Fleet.update(store, v.Claims[len(v.Claims)-1].Epoch, v.MayServe, func(*Stamp) {})
	if err != nil {
		return
	}
	if !before.exists() && v.Restamped != nil {
		defer v.Restamped(at, store)
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	// A later epoch stands even if the server goes back to an old snapshot.
	v.answers[at] = answer{max(stamp.Epoch, v.answers[at].epoch), asked}
	until := make([]time.Time, len(v.Claims))
	for i, claim := range v.Claims {
		until[i] = v.until(claim)
	}
	v.Confirmed(slices.MinFunc(until, time.Time.Compare))
}

// until is when fewer than a majority of the witnesses will have confirmed a claim.
func (v *Verifier) until(claim plan.Claim) time.Time {
	var confirmed []time.Time
	for _, at := range claim.Witnesses {
		if a, answered := v.answers[at]; answered && a.epoch <= claim.Epoch {
			confirmed = append(confirmed, a.asked.Add(Period))
		}
	}
	slices.SortFunc(confirmed, time.Time.Compare)
	if spare := len(confirmed) - (len(claim.Witnesses)/2 + 1); spare >= 0 {
		return confirmed[spare]
	}
	return time.Time{}
}

// Latest returns the latest epoch among a claim's witnesses. It does not wait for
// the rest once more than half have answered, as a raise reaches at least half.
func (f Fleet) Latest(claim plan.Claim, servers Servers) (epoch int64) {
	type reading struct {
		Stamp
		err error
	}
	readings, asked := make(chan reading, len(claim.Witnesses)), 0
	for _, at := range claim.Witnesses {
		if store := servers[at]; store != nil {
			asked++
			go func() {
				stamp, _, err := f.read(store)
				readings <- reading{stamp, err}
			}()
		}
	}
	for answered := 0; asked > 0 && 2*answered <= len(claim.Witnesses); asked-- {
		if r := <-readings; r.err == nil && r.exists() {
			answered, epoch = answered+1, max(epoch, r.Epoch)
		}
	}
	return epoch
}
