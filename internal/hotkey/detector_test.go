package hotkey

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

func tableOf(t testing.TB, servers int, hotKeys string) *routing.Table {
	t.Helper()
	text := "pools:\n  main:\n    protocol: redis\n    hot_keys: {" + hotKeys + "}\n    servers:\n"
	for i := range servers {
		text += fmt.Sprintf("      - {name: s%d, address: 'host:%d'}\n", i, 1+i)
	}
	table, err := routing.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return table
}

// A rig is one proxy of one loop on a simulated clock, and a leader that hears
// the same from each of so many proxies.
type rig struct {
	*Detector
	view    *plan.View
	sampler stage.Sampler
	random  *rand.Rand
	proxies int
	clock   time.Duration
	skip    int
	writes  int // of the member record
}

// A workload gives the nth read's key and the size of its reply.
type workload func(n int) (key string, size int)

func newRig(t testing.TB, seed uint64, proxies int) *rig {
	r := &rig{Detector: NewDetector(time.Unix(0, 0)), random: rand.New(rand.NewPCG(seed, 0)), proxies: proxies}
	r.view = &plan.View{Plan: &plan.Plan{}, Table: tableOf(t, 16, "")}
	r.sampler = r.sampling(r.random)(r.view.Table.Pools[0])
	return r
}

func (r *rig) run(length time.Duration, rate float64, next workload) {
	for n, end := 0, r.clock+length; r.clock < end; {
		count := int(rate * HarvestInterval.Seconds())
		for i := 0; i < count; i, n = i+1, n+1 {
			if r.skip--; r.skip < 0 {
				key, size := next(n)
				var ticket uint64
				ticket, r.skip = r.sampler.Sample(r.clock+HarvestInterval*time.Duration(i)/time.Duration(count), []byte(key), false)
				r.sampler.Weigh(ticket, size)
			}
		}
		r.clock += HarvestInterval
		if reports, changed := r.Harvest(time.Unix(0, int64(r.clock)), r.view, r.proxies); changed {
			r.writes++
			members := make([]plan.Member, r.proxies)
			for i := range members {
				members[i].Reports = reports
			}
			r.view.Plan.HotKeys = settle(&policy{Table: r.view.Table, Demand: Sum(members), DefaultMode: routing.HotKeysCopy}, r.view.Plan.HotKeys)
		}
	}
}

// zipf draws from a million keys, each about as often as one over its rank.
func (r *rig) zipf(int) (string, int) {
	return strconv.Itoa(int(math.Pow(1e6, r.random.Float64()))), 100
}

func (r *rig) mixed(key string, size int, share float64) workload {
	return func(n int) (string, int) {
		if r.random.Float64() < share {
			return key, size
		}
		return r.zipf(n)
	}
}

func (r *rig) copies(key string) int { return len(find(r.view.Plan.HotKeys, key).Copies) }

func TestViralKeyComesAndGoesAndSteadyLoadIsSilent(t *testing.T) {
	for seed, test := range []struct {
		proxies int
		rate    float64
	}{{1, 20_000}, {1, 300_000}, {3, 50_000}, {50, 500}} {
		r := newRig(t, uint64(seed), test.proxies)
		r.run(3*time.Second, test.rate, r.zipf)
		viral := r.mixed("viral", 100, 0.2)
		if r.run(time.Second, test.rate, viral); r.copies("viral") < 8 {
			t.Errorf("%+v: %d copies after a second", test, r.copies("viral"))
		}
		r.run(4*time.Second, test.rate, viral)
		before := r.writes
		for range 60 {
			r.run(time.Second/2, test.rate*(0.8+0.4*r.random.Float64()), viral)
		}
		if r.writes != before {
			t.Errorf("%+v: %d reports in 30 s of steady load", test, r.writes-before)
		}
		if r.run(6*time.Second, test.rate, r.zipf); r.copies("viral") > 0 {
			t.Errorf("%+v: still copied 6 s after it cooled", test)
		}
	}
}

func TestLargeValueIsFoundAmongSmallOnes(t *testing.T) {
	r := newRig(t, 1, 1)
	if r.run(3*time.Second, 100_000, r.mixed("large", 800_000, 0.0015)); r.copies("large") == 0 {
		t.Error("800 KB read 150 times a second has no copies")
	}
}

func TestPeriodicTrafficIsMeasuredFairly(t *testing.T) {
	r := newRig(t, 1, 1)
	r.run(4*time.Second, 500_000, func(n int) (string, int) { return strconv.Itoa(n % maxStride), 100 })
	for phase := range maxStride {
		const want = 500_000 / maxStride
		if got := r.pools["main"].reporter.report.Keys[phase]; math.Abs(got.Reads/want-1) > 0.2 {
			t.Errorf("key %s: %v reads a second, want about %v", got.Key, got.Reads, want)
		}
	}
}

func TestOverlongKeysAreNotReported(t *testing.T) {
	r := newRig(t, 1, 1)
	key := strings.Repeat("k", routing.MaxHotKeySize+1)
	if r.run(time.Second, 5000, func(int) (string, int) { return key, 1 }); r.writes > 0 {
		t.Errorf("reported %+v", r.view.Plan.HotKeys)
	}
}

func TestDistinctKeysAllocateNothingAndAreNotReported(t *testing.T) {
	r := newRig(t, 1, 1)
	var key []byte
	n := int64(1e9)
	harvests := 0
	sampleMillion := func() {
		for range 1_000_000 / 8000 {
			for range 8000 {
				n++
				if r.skip--; r.skip < 0 {
					key = strconv.AppendInt(key[:0], n, 10)
					var ticket uint64
					ticket, r.skip = r.sampler.Sample(r.clock, key, false)
					r.sampler.Weigh(ticket, 100)
				}
			}
			r.clock += HarvestInterval
			if _, changed := r.Harvest(time.Unix(0, int64(r.clock)), r.view, 1); changed {
				harvests++
			}
		}
	}
	if allocations := testing.AllocsPerRun(9, sampleMillion); allocations > 0 || harvests > 0 {
		t.Errorf("%v allocations for each million keys, and %d reports", allocations, harvests)
	}
}

func TestMailboxLosesNothingToAConcurrentHarvest(t *testing.T) {
	box, done := newMailbox(&sleeper{}), make(chan struct{})
	go func() {
		defer close(done)
		for i := range batchRecords {
			key := strconv.Itoa(i)
			box.put(record{size: uint32(len(key))}, []byte(key))
		}
	}()
	seen := 0
	for finished := false; !finished; {
		select {
		case <-done:
			finished = true
		default:
		}
		box.collect(func(_ record, key []byte) {
			if string(key) != strconv.Itoa(seen) {
				t.Fatalf("record %d has key %s", seen, key)
			}
			seen++
		})
	}
	if seen != batchRecords {
		t.Errorf("got %d of %d records", seen, batchRecords)
	}
}

// BenchmarkSample is the whole cost of one sampled read, on the loop and off it.
func BenchmarkSample(b *testing.B) {
	r := newRig(b, 1, 1)
	var key []byte
	for n := 1; b.Loop(); n++ {
		key = strconv.AppendInt(key[:0], int64(n), 10)
		ticket, _ := r.sampler.Sample(r.clock, key, false)
		r.sampler.Weigh(ticket, 100)
		if n%1000 == 0 {
			r.clock += HarvestInterval
			r.Harvest(time.Unix(0, int64(r.clock)), r.view, 1)
		}
	}
}

func TestIdleDetectorSleepsUntilASample(t *testing.T) {
	d := NewDetector(time.Now())
	s := d.Sampling()(&routing.Pool{Name: "main"})
	synctest.Test(t, func(t *testing.T) {
		d.sleeper.wake = wakeup.New() // only a channel of the bubble counts as blocking
		for range 2 {
			var woke atomic.Bool
			go func() { d.awaitLoad(t.Context()); woke.Store(true) }()
			if synctest.Wait(); woke.Load() {
				t.Fatal("it woke with no sample")
			}
			s.Sample(0, []byte("a"), false)
			s.Sample(0, []byte("b"), false)
			if synctest.Wait(); !woke.Load() {
				t.Fatal("a sample did not wake it")
			}
		}
	})
}
