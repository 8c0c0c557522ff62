// Package chaos puts a real fleet through seeded faults under load, and checks
// what its clients saw against docs/guarantees.md.
//
// A run is a series of rounds. Each moves the hot key, injects a few overlapping
// faults, heals them, waits for the fleet to settle, reads every key and writes
// it again. The seed fixes the faults and their times, but not how they interleave
// with requests. Every process and link that a fault touches is the run's own.
package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// options describe a run.
type options struct {
	protocol protocol.Name
	seed     uint64
	duration time.Duration // after which no round begins
	onDetach string
}

// A clock gives the times of one run's history.
type clock struct{ began time.Time }

func (c clock) now() time.Duration { return time.Since(c.began) }

func run(t *testing.T, o options) {
	c := clock{time.Now()}
	r := startRig(t, o, c)
	l := startLoad(t, o.protocol, o.seed, c, r.listeners())
	l.refill()
	began, injected := c.now(), map[string]int{}
	faults := newSchedule(rand.New(rand.NewPCG(o.seed, 1)))
	for number := 0; c.now()-began < o.duration; number++ {
		l.beginRound(number)
		t.Logf("%8.3fs move the hot key", c.now().Seconds())
		round, edited := faults.next(), false
		play(t, r, round)
		for _, f := range round {
			if f.name == editName {
				edited = true
			} else {
				injected[f.name]++
			}
		}
		r.settle()
		rejection := r.rejection()
		if rejection != "" {
			t.Logf("%8.3fs the routing is rejected: %s", c.now().Seconds(), rejection)
		}
		r.observer.note(func(e *evidence) { e.countRouting(edited, rejection != "") })
		settled := c.now()
		l.audit()
		l.refill()
		r.observer.endRound(settled, c.now())
	}
	ops, elapsed := l.finish(), c.now()-began
	seen := r.observer.finish()

	v := judge(ops, seen)
	t.Logf("%s, seed %d, on_detach %s: %.1f minutes, %d operations, %d faults, %d edits, %d violations\n%s",
		o.protocol, o.seed, o.onDetach, elapsed.Minutes(), len(ops), sum(injected), seen.edits, len(v.violations),
		table("faults", injected)+table("operations, one for each key of a request", v.tally.counts())+
			table("the fleet", seen.counts())+table("excused reads", v.excused))
	const shown = 10
	for _, violation := range v.violations[:min(len(v.violations), shown)] {
		t.Errorf("%v\n%s", violation, seen.plansAround(violation.Read.Start))
	}
	for _, gap := range slices.Concat(v.gaps(), seen.gaps()) {
		t.Errorf("the run proves too little: %s", gap)
	}
}

// play injects and heals a round's faults, each at its time.
func play(t *testing.T, r *rig, round []fault) {
	type step struct {
		at   time.Duration
		what string
		do   func(*rig)
	}
	var steps []step
	for _, f := range round {
		name := strings.TrimSpace(f.name + " " + f.target)
		steps = append(steps, step{f.at, name, f.inject})
		if f.heal != nil {
			steps = append(steps, step{f.at + f.lasts, "end of: " + name, f.heal})
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	start := time.Now()
	for _, s := range steps {
		time.Sleep(s.at - time.Since(start))
		t.Logf("%8.3fs %s", r.now().Seconds(), s.what)
		s.do(r)
	}
	time.Sleep(shortestRound - time.Since(start))
}

func table(title string, counts map[string]int) string {
	text := title + ":\n"
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		text += fmt.Sprintf("%10d %s\n", counts[name], name)
	}
	return text
}

func sum(counts map[string]int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}
