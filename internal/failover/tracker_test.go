package failover

import (
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// trackerView has the pool's first server recovering, if out.
func trackerView(t *testing.T, name string, maxKeys int, out bool) (*plan.View, pool.Target) {
	failover := fmt.Sprintf("failover: {to: next, max_keys: %d}", maxKeys)
	p := &plan.Plan{Routing: documentOf(testbed.RedisPool(name, "127.0.0.1:1", "127.0.0.1:2").With(failover))}
	if out {
		p.Outages = []plan.Outage{{Pool: name, Server: "s0", ID: "o", State: plan.OutageRecovering, Round: "r", Writers: []string{"me"}}}
	}
	view := compile(t, p)
	return view, pool.TargetOf(view.Table.Pool(name), 0)
}

func uncertainTracker(t *testing.T, keys, maxKeys int) *Tracker {
	tracker := NewTracker("me", func() {})
	view, _ := trackerView(t, "main", maxKeys, false)
	observer := tracker.Feature().Bind(nil, view, view.Table.Pool("main"), nil).(stage.WriteObserver)
	tracker.Follow(view)
	for i := range keys {
		observer.OutcomeUnknown(0, fmt.Append(nil, i))
	}
	return tracker
}

func TestEveryUncertainKeyIsCleanedThroughRenames(t *testing.T) {
	t.Parallel()
	const keys = 70_000
	tracker := uncertainTracker(t, keys, keys)
	view, target := trackerView(t, "second", keys, true)
	tracker.Follow(view)
	tracker.Drained(view)
	late, _ := tracker.NextCleanup(target)

	view, target = trackerView(t, "third", keys, true)
	tracker.Follow(view)
	cleaned := map[string]bool{}
	for cleanup, found := tracker.NextCleanup(target); found; cleanup, found = tracker.NextCleanup(target) {
		for _, key := range cleanup.Keys {
			cleaned[key] = true
		}
		if tracker.Done(cleanup); len(cleaned) == cleanupKeys {
			tracker.Done(late)
		}
	}
	if len(cleaned) != keys {
		t.Errorf("%d of %d keys were cleaned", len(cleaned), keys)
	}
}

func TestTooManyUncertainKeysLoseTrack(t *testing.T) {
	t.Parallel()
	for keys, want := range map[int]bool{2: false, 3: true} {
		tracker := uncertainTracker(t, keys, 2)
		view, _ := trackerView(t, "main", 2, true)
		tracker.Follow(view)
		if got := tracker.Report(func(pool.Target) Verdict { return Healthy }).Outage("o").Overflowed; got != want {
			t.Errorf("with %d keys, overflowed is %v", keys, got)
		}
	}
}
