package simulation

import (
	"flag"
	"maps"
	"runtime/debug"
	"slices"
	"testing"
)

var (
	seeds     = flag.Uint64("seeds", 25, "how many seeds each scenario runs for each protocol")
	firstSeed = flag.Uint64("from", 1, "the first of those seeds")
	onlySeed  = flag.Uint64("seed", 0, "run this seed alone, and print all its steps")
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(800) // runs keep little, and make much garbage
	m.Run()
}

func eachProtocol(t *testing.T, test func(t *testing.T, c *cluster)) {
	t.Parallel()
	for _, d := range []*dialect{redisDialect, memcachedDialect} {
		t.Run(string(d.protocol), func(t *testing.T) {
			t.Parallel()
			test(t, startCluster(t, d))
		})
	}
}

// explore requires every seed to keep the promise, and some to reach each event.
func explore(t *testing.T, c *cluster, s *scenario, seeds uint64, events ...string) {
	if *onlySeed != 0 {
		w, err := s.run(c, *onlySeed)
		t.Log("\n" + w.stepsBefore(w.now, len(w.steps)))
		if err != nil {
			t.Fatal(err)
		}
		return
	}
	seen := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+seeds; seed++ {
		w, err := s.run(c, seed)
		if err != nil {
			t.Fatalf("-seed %d: %v", seed, err)
		}
		for event, count := range w.seen {
			seen[event] += count
		}
	}
	for _, event := range slices.Sorted(maps.Keys(seen)) {
		t.Logf("%9d %s", seen[event], event)
	}
	for _, event := range events {
		if seen[event] == 0 {
			t.Errorf("no run reached: %s", event)
		}
	}
}

func TestHotKeys(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		explore(t, c, hotKeyScenario(), *seeds,
			"hotkey_copy_hits_total", "hotkey_invalidations_total", "hotkey_coalesced_reads_total",
			"run that retires a copy", "expiry", "hotkey_invalidation_failures_total", "late request", "killed proxy")
	})
}

func TestASeedRepeats(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		// Steps also show tokens, which differ from run to run. The history has none.
		play := func(s *scenario, seed uint64) (ops []string) {
			w, err := s.run(c, seed)
			if err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			for _, op := range w.ops {
				ops = append(ops, op.String())
			}
			return ops
		}
		for seed := range uint64(2) {
			for name, s := range map[string]func() *scenario{
				"hot keys":   hotKeyScenario,
				"everything": func() *scenario { return overlapScenario(true) },
			} {
				if !slices.Equal(play(s(), seed), play(s(), seed)) {
					t.Errorf("%s: seed %d gave two histories", name, seed)
				}
			}
		}
	})
}
