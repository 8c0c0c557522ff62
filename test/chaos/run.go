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
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// options describe a run.
type options struct {
	name     string // the protocol's, or "replicated"
	protocol protocol.Name
	seed     uint64
	duration time.Duration // after which no round begins
}

// A replicated run has one memcached pool, in three zones.
func (o options) isReplicated() bool { return o.name == "replicated" }

// daemons is how many of the proxies are cacheproxy itself. The rest are applications
// that embed package client. With two of those, they must also choose a leader between them.
func (o options) daemons() int {
	if o.protocol == protocol.Memcached && !o.isReplicated() {
		return proxyCount - 2
	}
	return proxyCount - 1
}

func (o options) firstLayout() layout {
	l := firstLayout
	if o.isReplicated() {
		l.factor = 2
	}
	return l
}

// A brief run has no time to outlast the default lease, so it takes a shorter one.
func (o options) isBrief() bool { return o.duration < time.Minute }

// A long run has time for each kind of fault several times over.
func (o options) isLong() bool { return o.duration >= 20*time.Minute }

// A clock gives the times of one run's history.
type clock struct{ began time.Time }

func (c clock) now() time.Duration { return time.Since(c.began) }

func run(t *testing.T, o options) {
	testbed.Binary(t) // before the clock starts
	c := clock{time.Now()}
	r := startRig(t, o, c)
	l := startLoad(t, o.protocol, o.seed, c, r.listeners())
	l.refill()
	began := c.now()
	faults := newSchedule(rand.New(rand.NewPCG(o.seed, 1)), o.firstLayout(), o.isBrief())
	for number := 0; c.now()-began < o.duration; number++ {
		l.beginRound(number)
		t.Logf("%8.3fs move the hot key", c.now().Seconds())
		round := faults.next()
		play(t, r, round)
		healed := c.now()
		r.settle()
		if cause := r.rejection(); isAboutStrays(cause) {
			t.Logf("%8.3fs remove what failed writes left behind, and apply again: %s", c.now().Seconds(), cause)
			r.removeStrays(l.keysOfFailedWrites())
			if cause = r.rejection(); isAboutStrays(cause) {
				t.Errorf("the fleet takes its own keys for someone else's: %s", cause)
			}
		}
		rejection := r.rejection()
		if rejection != "" {
			t.Logf("%8.3fs the routing is rejected: %s", c.now().Seconds(), rejection)
		}
		r.observer.note(func(e *evidence) {
			e.countRouting(slices.ContainsFunc(round, func(f fault) bool { return f.isEdit }), rejection != "")
			e.endRound(healed, c.now())
		})
		l.audit()
		l.refill()
		if number > 1 {
			l.discardLogs(number - 2)
		}
	}
	ops, elapsed := l.finish(), c.now()-began
	report(t, o, elapsed, ops, r.observer.finish())
}

func report(t *testing.T, o options, elapsed time.Duration, ops []op, seen *evidence) {
	v := judge(ops, seen)
	t.Logf("%s, seed %d: %.1f minutes, %d operations, %d faults, %d edits, %d violations\n%s",
		o.name, o.seed, elapsed.Minutes(), len(ops), len(seen.faults)-seen.edits, seen.edits, len(v.violations),
		table("faults and edits", seen.faultCounts())+table("operations, one for each key of a request", v.tally.counts())+
			table("the fleet", seen.counts())+table("excused reads", v.excused))
	if o.isReplicated() {
		t.Log(table("reads in rounds that lost only "+zoneServers, seen.readsInZoneLoss(ops)))
	}
	const shown = 10
	for i, violation := range v.violations[:min(len(v.violations), shown)] {
		at := violation.Read.Start
		t.Errorf("%v\n%s", violation, seen.describePlans(at-usualFault, at))
		keep(t, fmt.Sprint("violation", i), fmt.Sprintln(violation)+describeKey(ops, seen, violation.Read.Key, at-2*longestFault, at+time.Second))
	}
	gaps := slices.Concat(v.gaps(o.protocol), seen.gaps())
	if o.isReplicated() && seen.counts()[returns] == 0 {
		gaps = append(gaps, "no replica was refilled")
	}
	if o.isLong() {
		gaps = append(gaps, seen.longGaps(o.firstLayout())...)
	}
	for _, gap := range gaps {
		t.Errorf("the run proves too little: %s", gap)
	}
}

// describeKey lists where a key was, and what was done to it, from one time to another.
func describeKey(ops []op, seen *evidence, key string, from, to time.Duration) string {
	var text strings.Builder
	for _, p := range seen.plansIn(from, to) {
		fmt.Fprintf(&text, "%.3fs on %v\n", p.at.Seconds(), holders(p.owner(key).Pool, key))
	}
	for i := range ops {
		if o := &ops[i]; o.Key == key && from <= o.End && o.Start <= to {
			fmt.Fprintln(&text, &o.Op)
		}
	}
	return text.String()
}

// play injects and heals a round's faults, each at its time.
func play(t *testing.T, r *rig, round []fault) {
	type step struct {
		at   time.Duration
		what string
		do   func(*rig)
	}
	var steps []step
	events := make([]event, len(round))
	for i, f := range round {
		name, e := f.name+": "+f.target, &events[i]
		steps = append(steps, step{f.at, name, func(r *rig) { f.inject(r); now := r.now(); *e = event{f.name, now, now} }})
		if f.heal != nil {
			steps = append(steps, step{f.at + f.lasts, "end of " + name, func(r *rig) { e.to = r.now(); f.heal(r) }})
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	start := time.Now()
	for _, s := range steps {
		time.Sleep(s.at - time.Since(start))
		t.Logf("%8.3fs %s", r.now().Seconds(), s.what)
		s.do(r)
	}
	r.observer.note(func(e *evidence) { e.faults = append(e.faults, events...) })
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
