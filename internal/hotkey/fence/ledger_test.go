package fence

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"
)

const testFence = 2 * time.Second

// A workload is one key's readers and its writer, on a modelled clock.
type workload struct {
	readers    int
	think      int     // milliseconds between a reader's reads, at most
	load       int     // and from its miss to its set
	period     int     // between writes
	forgetful  float64 // the share of misses that no set follows
	overwrites bool    // the writer sets, and does not delete
	noisy      bool    // no two loads give the same bytes
	absentFor  int     // no miss leads to a set until then
}

type reader struct {
	wakes, since    instant
	loading, waited bool
	row             int
}

// run counts from when the key has existed for five fences.
func (w workload) run(seed uint64, milliseconds int) (hitRatio float64, stale int) {
	const start = instant(1e12)
	random, readers := rand.New(rand.NewPCG(seed, 0)), make([]reader, w.readers)
	var l ledger
	var reads, hits int
	row, cached := 1, 0
	set := func(now instant, row int) {
		value := uint64(row)
		if w.noisy {
			value = random.Uint64()
		}
		if cached = row; now < l.end && !l.set(now, testFence, fill{value: value}) {
			cached = 0
		}
	}
	for passed := range milliseconds {
		now := start + instant(passed)
		if l.expire(now); passed == w.absentFor+5*int(testFence.Milliseconds()) {
			reads, hits = 0, 0
		}
		if passed%w.period == 0 && passed >= w.absentFor {
			if row++; w.overwrites {
				set(now, row)
			} else {
				l.write(now)
				cached = 0
			}
		}
		for i := range readers {
			r := &readers[i]
			if r.wakes > now {
				continue
			}
			if !r.waited {
				r.since = now
			}
			r.wakes, r.waited = now+1+instant(random.IntN(w.think)), false
			switch {
			case r.loading:
				set(now, r.row)
				r.loading = false
			case cached != 0:
				reads, hits = reads+1, hits+1
			case l.crowded(now, time.Duration(now-r.since)*time.Millisecond, patience(testFence)):
				r.wakes, r.waited = now+5, true
			default:
				reads++
				l.absent(r.since, now)
				if l.miss(now, testFence); random.Float64() >= w.forgetful && passed >= w.absentFor {
					r.wakes, r.loading, r.row = now+1+instant(random.IntN(w.load)), true, row
				}
			}
		}
		if cached != 0 && cached != row {
			stale++
		}
	}
	return float64(hits) / float64(reads), stale
}

func TestNoLoadWithinTheFenceIsEverStale(t *testing.T) {
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 1))
		w := workload{
			readers: 1 + random.IntN(6), think: 1 + random.IntN(1500), load: 1 + random.IntN(1999), period: 100 + random.IntN(3000),
			forgetful: float64(random.IntN(3)) / 4, noisy: seed%3 == 0,
		}
		if _, stale := w.run(seed, 15_000); stale > 0 {
			t.Errorf("seed %d, %+v: stale for %d ms", seed, w, stale)
		}
	}
	if _, stale := (workload{readers: 3, think: 500, load: 8000, period: 1000}).run(1, 60_000); stale == 0 {
		t.Error("loads that outlast the fence were never stale, so the check proves nothing")
	}
}

func TestHotKeyThatIsRewrittenEverySecondStaysCached(t *testing.T) {
	for name, w := range map[string]workload{
		"quick loads":          {load: 5},
		"slow loads":           {load: 400},
		"very slow loads":      {load: 900, think: 10},
		"overwrites":           {load: 200, overwrites: true},
		"values that differ":   {load: 200, noisy: true},
		"some never set":       {load: 50, forgetful: 0.1},
		"long absent at first": {load: 50, absentFor: 3000},
	} {
		if w.readers, w.period = 30, 1000; w.think == 0 {
			w.think = 100
		}
		ratio, _ := w.run(1, 30_000)
		if t.Logf("%s: %.3f", name, ratio); ratio <= 0.9 {
			t.Errorf("%s: a hit ratio of %.3f", name, ratio)
		}
	}
}

func TestKeyThatNobodySetsDelaysNobodyAndStopsChangingItsLedger(t *testing.T) {
	var l ledger
	changes := 0
	for i := range 5000 {
		now, before := instant(1e12+i/5), l.encode()
		if l.crowded(now, 0, time.Second) {
			t.Fatalf("miss %d waits", i)
		}
		if l.miss(now, testFence); !bytes.Equal(before, l.encode()) {
			changes++
		}
	}
	if size := len(l.encode()); changes > maxLoads+8 || size > 256 {
		t.Errorf("%d changes, to a ledger of %d bytes", changes, size)
	}
}

func TestValueThatExpiredIsNoRivalToTheNext(t *testing.T) {
	for gap, want := range map[instant]bool{1: false, 500: true} {
		var l ledger
		now := instant(1e12)
		l.miss(now, testFence)
		l.set(now, testFence, fill{value: 1})
		now += gap
		l.absent(now, now)
		l.miss(now, testFence)
		if kept := l.set(now, testFence, fill{value: 2}); kept != want {
			t.Errorf("after a miss %d ms later, kept is %v", gap, kept)
		}
	}
}

func FuzzLedger(f *testing.F) {
	l := ledger{passes: []pass{{1 << 63, 9}}, version: 7}
	l.miss(1e12, testFence)
	l.miss(1e12+500, testFence)
	l.write(1e12 + 600)
	l.set(1e12+700, testFence, fill{value: 1 << 63})
	f.Add(l.encode())
	f.Fuzz(func(t *testing.T, stored []byte) {
		l, ok := decode(stored)
		if again, _ := decode(l.encode()); ok && !bytes.Equal(again.encode(), l.encode()) {
			t.Errorf("%+v came back as %+v", l, again)
		}
		l.expire(1e12)
		l.set(1e12, testFence, fill{value: 1})
		l.miss(1e12, testFence)
	})
}
