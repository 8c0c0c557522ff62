package chaos

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
)

func TestEveryExcuseIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../../docs/guarantees.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, e := range excuses {
		if !strings.Contains(string(page), "\n| "+e.row) {
			t.Errorf("no row begins %q", e.row)
		}
	}
}

func TestASeedFixesTheFaults(t *testing.T) {
	deal := func(seed uint64) (faults []string) {
		s := newSchedule(rand.New(rand.NewPCG(seed, 1)), firstLayout, false)
		for range 50 {
			for _, f := range s.next() {
				faults = append(faults, fmt.Sprint(f.name, f.target, f.at, f.lasts))
			}
		}
		return faults
	}
	if first := deal(1); !slices.Equal(first, deal(1)) || slices.Equal(first, deal(2)) {
		t.Error("the faults do not follow from the seed")
	}
}

// did makes an op that takes a moment, at a time in seconds.
func did(kind history.Kind, key, value string, at int) op {
	start := time.Duration(at) * time.Second
	return op{Op: history.Op{Kind: kind, Key: key, Value: value, Start: start, End: start + 1, Via: "p0"}, pipeline: int64(at)}
}

func wrote(value string, at int) op { return did(history.Write, "hot", value, at) }
func saw(value string, at int) op   { return did(history.Read, "hot", value, at) }
func listedLast(log string) op      { return did(history.Read, "log:0", log, 5) }

func appended(entry string, length int, at int) op {
	o := did(history.Write, "log:0", entry, at)
	o.length = length
	return o
}

func queued(job string, at int) op { return did(history.Write, queueName(0), job, at) }
func bare(job string, at int) op   { return did(history.Read, queueName(0), job, at) }
func idled(at int) op              { return bare("", at) }

func ran(job string, at int) op {
	o := bare(job, at)
	o.data = dataOf(job)
	return o
}

func failed(o op) op         { o.Failed = true; return o }
func turn(o op, turn int) op { o.turn = turn; return o }

// twoRounds has them end at 10 s and 100 s, and the first heal at 6 s. Every key is on s0.
func twoRounds(t *testing.T) *evidence {
	e := &evidence{plans: []published{publish(t, 0, &plan.Plan{Routing: onlyServer("s0")})}}
	e.endRound(6*time.Second, 10*time.Second)
	e.endRound(100*time.Second, 100*time.Second)
	return e
}

func onlyServer(name string) plan.Document {
	return plan.Document{Revision: 1, Text: `pools: {main: {protocol: redis, servers: [{name: a, address: "unix:/` + name + `"}]}}`}
}

func publish(t *testing.T, at int, p *plan.Plan) published {
	view, err := plan.Compile(p, nil)
	if err != nil {
		t.Fatal(err)
	}
	return published{view, time.Duration(at) * time.Second}
}

// moving is a step of the move of every key from s0 to s2.
func moving(phase plan.Phase, abandoned ...string) *plan.Plan {
	p := &plan.Plan{Routing: onlyServer("s0"), Reshard: &plan.Reshard{Other: onlyServer("s2"), Homes: []string{homePool}, Phase: phase, Abandoned: abandoned}}
	if p.Reshard.Switched() {
		p.Routing, p.Reshard.Other = p.Reshard.Other, p.Routing
	}
	return p
}

func TestExcusesReachNoFurtherThanTheirRows(t *testing.T) {
	// The plans come a second apart, from 1 s on. The server is killed at 3.5 s.
	after := func(emptied string, plans ...*plan.Plan) func(*evidence) {
		return func(e *evidence) {
			e.emptied = []event{{emptied, 3500 * time.Millisecond, 3500 * time.Millisecond}}
			for i, p := range plans {
				e.plans = append(e.plans, publish(t, 1+i, p))
			}
		}
	}
	whole := &plan.Plan{Routing: onlyServer("s0")}
	out := &plan.Plan{Routing: onlyServer("s0"), Outages: []plan.Outage{{Pool: homePool, Server: "a"}}}
	a, b := wrote("a", 1), wrote("b", 3)
	one, two := appended("1;", 2, 1), appended("2;", 4, 3)
	const excused, sound = "excused", "sound"
	for name, c := range map[string]struct {
		want history.Anomaly
		ops  []op
		seen func(*evidence)
	}{
		"stale":                     {history.Stale, []op{a, b, saw("a", 4)}, nil},
		"stale after a restart":     {history.Stale, []op{a, b, saw("a", 4)}, after("s0")},
		"stale after an outage":     {history.Stale, []op{a, b, saw("a", 4)}, after("", out, whole)},
		"a failed write lands late": {excused, []op{failed(a), b, saw("a", 4)}, nil},

		"miss":                            {history.FalseMiss, []op{a, saw("", 5)}, nil},
		"miss after a restart":            {excused, []op{a, saw("", 5)}, after("s0")},
		"another server restarted":        {history.FalseMiss, []op{a, saw("", 5)}, after("s1")},
		"miss of a write after a restart": {history.FalseMiss, []op{wrote("a", 4), saw("", 5)}, after("s0")},
		"a destination restarted":         {history.FalseMiss, []op{a, saw("", 5)}, after("s2", moving(plan.PhaseCopying))},
		"it restarted in the hold":        {excused, []op{a, saw("", 5)}, after("s2", moving(plan.PhaseHold))},
		"a source restarted afterwards":   {history.FalseMiss, []op{a, saw("", 5)}, after("s0", moving(plan.PhasePurging))},
		"a source was abandoned":          {excused, []op{a, saw("", 5)}, after("", whole, moving(plan.PhasePurging, "unix:/s0"))},
		"only its purge was abandoned":    {history.FalseMiss, []op{a, saw("", 5)}, after("", moving(plan.PhasePurging), moving(plan.PhasePurging, "unix:/s0"))},
		"miss in an outage":               {excused, []op{a, saw("", 5)}, after("", whole, out)},
		"miss of a write after an outage": {history.FalseMiss, []op{wrote("a", 8), saw("", 9)}, after("", out, whole)},
		"a failed delete lands late":      {excused, []op{failed(did(history.Delete, "hot", "", 1)), b, saw("", 9)}, nil},
		"miss long after a failed delete": {history.FalseMiss, []op{failed(did(history.Delete, "hot", "", 1)), wrote("a", 8), saw("", 9)}, nil},
		"another key's value":             {history.Unwritten, []op{did(history.Write, "cold", "c", 1), saw("c", 4)}, after("s0")},
		"a read overtakes its write":      {outOfOrder, []op{a, b, turn(saw("a", 3), 1)}, nil},
		"a write overtakes a read":        {outOfOrder, []op{saw("b", 3), turn(b, 1)}, nil},

		"lost":                          {lost, []op{one, two, listedLast("1;")}, nil},
		"lost in a restart":             {excused, []op{one, two, listedLast("")}, after("s0")},
		"doubled, even in a restart":    {doubled, []op{one, listedLast("1;1;")}, after("s0")},
		"a failed append doubled":       {doubled, []op{failed(one), listedLast("1;1;")}, nil},
		"two appends got each's length": {wrongReply, []op{one, two, listedLast("2;1;")}, nil},
		"appends change places":         {outOfOrder, []op{turn(one, 1), appended("2;", 4, 1), listedLast("1;2;")}, nil},
		"memcached's change places":     {outOfOrder, []op{appended("1;", 0, 1), appended("2;", 0, 3), listedLast("2;1;")}, nil},

		"one job ran and one waits":       {sound, []op{queued("1", 1), queued("2", 2), ran("1", 4)}, nil},
		"a job is gone":                   {jobLost, []op{queued("1", 1), idled(4)}, nil},
		"a job is passed over":            {jobLost, []op{queued("1", 1), queued("2", 2), ran("2", 4)}, nil},
		"a job is lost in a restart":      {excused, []op{queued("1", 1), idled(4)}, after("s0")},
		"a job is gone before a restart":  {jobLost, []op{queued("1", 1), idled(2), idled(4)}, after("s0")},
		"a take's reply is lost":          {excused, []op{queued("1", 1), failed(idled(2)), idled(4)}, nil},
		"one failed take, two jobs gone":  {jobLost, []op{queued("1", 1), queued("2", 2), failed(idled(3)), idled(4)}, nil},
		"a job has no data":               {jobBare, []op{queued("1", 1), bare("1", 4)}, nil},
		"a job ran twice, with a restart": {jobDoubled, []op{queued("1", 1), ran("1", 2), ran("1", 4)}, after("s0")},
	} {
		t.Run(name, func(t *testing.T) {
			seen := twoRounds(t)
			if c.seen != nil {
				c.seen(seen)
			}
			v := judge(c.ops, seen)
			if c.want == excused || c.want == sound {
				if len(v.violations) > 0 || (sum(v.excused) == 1) != (c.want == excused) {
					t.Errorf("got %v and excuses %v, want it %s", v.violations, v.excused, c.want)
				}
			} else if len(v.violations) != 1 || !strings.HasPrefix(string(v.violations[0].Anomaly), string(c.want)) {
				t.Errorf("got %v, want %q", v.violations, c.want)
			}
		})
	}
}

func TestARunMustProveSomething(t *testing.T) {
	for name, c := range map[string]struct {
		verdict verdict
		gaps    int
	}{
		"sound":          {verdict{tally: tally{hits: 9000, failedReads: 1000, changes: 1000}}, 0},
		"nothing sent":   {verdict{}, 2},
		"mostly misses":  {verdict{tally: tally{hits: 1000, misses: 9000, changes: 1000}}, 1},
		"reads fail":     {verdict{tally: tally{hits: 1000, failedReads: 9000, changes: 1000}}, 1},
		"writes fail":    {verdict{tally: tally{hits: 9000, changes: 1000, failedChanges: 2000}}, 1},
		"mostly excused": {verdict{tally: tally{hits: 9000, changes: 1000}, excused: map[string]int{"": 5000}}, 1},
	} {
		if gaps := c.verdict.gaps(protocol.Memcached); len(gaps) != c.gaps {
			t.Errorf("%s: got %q, want %d gaps", name, gaps, c.gaps)
		}
	}
	if gaps := (verdict{tally: tally{hits: 9000, changes: 1000}}).gaps(protocol.Redis); len(gaps) != 1 {
		t.Errorf("with no job run: got %q", gaps)
	}
	if gaps := twoRounds(t).gaps(); len(gaps) != 2 {
		t.Errorf("with no copy read and no edit: got %q", gaps)
	}
}

func TestMostlyRejectedEditsAreAGap(t *testing.T) {
	t.Parallel()
	e := twoRounds(t)
	others := len(e.gaps())
	e.countRouting(true, false)
	e.countRouting(true, true)
	e.countRouting(false, true)
	if gaps := e.gaps(); len(gaps) != others {
		t.Errorf("with half of the edits rejected: got %q", gaps)
	}
	e.countRouting(true, true)
	if gaps := e.gaps(); len(gaps) != others+1 {
		t.Errorf("with two of three edits rejected: got %q", gaps)
	}
}

func TestALongRunMustHaveEveryKindOfFault(t *testing.T) {
	e, s := twoRounds(t), newSchedule(rand.New(rand.NewPCG(1, 1)), firstLayout, false)
	if gaps := e.longGaps(firstLayout); len(gaps) != len(kindNames(firstLayout))+len(absences)+2 {
		t.Errorf("with no fault: got %q", gaps)
	}
	e.combined = 1
	for range 50 {
		for _, f := range s.next() {
			e.faults = append(e.faults, event{f.name, 0, f.lasts})
		}
	}
	if gaps := e.longGaps(firstLayout); len(gaps) != len(absences)+1 {
		t.Errorf("with no change of table and no outage: got %q", gaps)
	}
	e.plans = append(e.plans, publish(t, 7, &plan.Plan{Routing: onlyServer("s2"), Outages: []plan.Outage{{ID: "1"}}}))
	if gaps := e.longGaps(firstLayout); len(gaps) > 0 {
		t.Errorf("got %q", gaps)
	}
}
