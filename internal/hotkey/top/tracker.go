// Package top says what is in the cache: the traffic by key prefix, the biggest values,
// the hottest keys and the busiest clients. It is all estimated from sightings.
//
//	event loop ─ feed ─▶ Tracker ─▶ Report ─▶ admin port ─▶ Merge, for a fleet
//
// Nothing of it is written to etcd.
package top

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	harvestInterval = 500 * time.Millisecond
	// feedSize holds what a loop sights between two harvests, even as a burst begins.
	// More are dropped.
	feedSize = 2048
	// A report covers the period under way and those just before it.
	periodLength = 5 * time.Second
	periods      = 3
)

// A feed passes sightings from one loop to whoever holds the tracker's lock.
type feed struct {
	put, taken atomic.Uint64
	ring       [feedSize]stage.Sighting
}

// A Tracker has the figures of one process.
type Tracker struct {
	asleep atomic.Bool // spares the loops the channel's lock
	wake   wakeup.Signal

	mu      sync.Mutex // never taken by a loop
	feeds   []*feed
	periods []*period // the oldest first; none while there is no traffic
	values  values
	named   named
	pattern []byte
}

// New returns a tracker that has seen nothing.
func New() *Tracker { return &Tracker{wake: wakeup.New(), values: values{byKey: map[keyName]*Value{}}} }

// Feed returns where one more loop puts its sightings.
func (t *Tracker) Feed() stage.Sightings {
	t.mu.Lock()
	defer t.mu.Unlock()
	f := &feed{}
	t.feeds = append(t.feeds, f)
	return func(seen *stage.Sighting) {
		put, room := f.put.Load(), uint64(feedSize)
		if seen.Weight == 0 {
			room /= 2 // these must not crowd out the ones that rates rest on
		}
		if put-f.taken.Load() < room {
			f.ring[put%feedSize] = *seen
			f.put.Store(put + 1)
		}
		if t.asleep.Load() && t.asleep.Swap(false) {
			t.wake.Send()
		}
	}
}

// Follow takes the named prefixes from a plan. It is a feature.Agent's.
func (t *Tracker) Follow(view *plan.View, _ <-chan struct{}) <-chan struct{} {
	t.named.wanted.Store(view.Table)
	return nil
}

// Run harvests until ctx ends, and sleeps while there is no traffic.
func (t *Tracker) Run(ctx context.Context) {
	for ctx.Err() == nil {
		if t.busy() {
			wakeup.Sleep(ctx, harvestInterval)
			continue
		}
		if t.asleep.Store(true); !t.busy() {
			select {
			case <-t.wake:
			case <-ctx.Done():
			}
		}
	}
}

func (t *Tracker) busy() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.harvest(time.Now())
	return len(t.periods) > 0
}

func (t *Tracker) harvest(now time.Time) {
	t.named.follow()
	for _, f := range t.feeds {
		put := f.put.Load()
		for i := f.taken.Load(); i < put; i++ {
			seen := &f.ring[i%feedSize]
			t.add(seen, now)
			seen.Home, seen.Pool, seen.Peer, seen.ClientName = nil, nil, nil, ""
		}
		f.taken.Store(put)
	}
	if n := len(t.periods); n > 0 && now.Sub(t.periods[n-1].start) >= periodLength {
		t.periods = append(slices.Delete(t.periods, 0, max(0, n+1-periods)), newPeriod(now))
		if !slices.ContainsFunc(t.periods, func(p *period) bool { return len(p.prefixes) > 0 }) {
			t.periods = nil
		}
	}
}

func (t *Tracker) add(seen *stage.Sighting, now time.Time) {
	if t.values.add(seen, now); seen.Weight == 0 {
		return
	}
	if len(t.periods) == 0 {
		t.periods = append(t.periods, newPeriod(now))
	}
	load := loadOf(seen)
	t.pattern = appendPattern(t.pattern[:0], seen.Key(), seen.Cut)
	t.periods[len(t.periods)-1].add(seen, t.pattern, load)
	t.named.add(seen, load)
}

// Report returns the figures of one declared pool, or of all if that is empty.
func (t *Tracker) Report(now time.Time, pool string) Report {
	t.mu.Lock()
	t.harvest(now)
	r := Report{Proxies: 1, Values: t.values.list(now)}
	if len(t.periods) > 0 {
		r.Window = max(now.Sub(t.periods[0].start), time.Second).Seconds()
	}
	for _, p := range t.periods {
		p.appendTo(&r)
	}
	t.mu.Unlock()

	r.keepPool(pool)
	r.summarize()
	return r
}
