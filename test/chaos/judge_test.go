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
		s := newSchedule(rand.New(rand.NewPCG(seed, 1)))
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

func failed(o op) op         { o.Failed = true; return o }
func empty(o op) op          { o.empty = true; return o }
func turn(o op, turn int) op { o.turn = turn; return o }

// twoRounds has them end at 10 s and 100 s. Every key is on s0, "hot" has a copy
// on s1, and a second plan comes at 3 s.
func twoRounds(t *testing.T) *evidence {
	e := &evidence{protocol: protocol.Memcached}
	e.endRound(10*time.Second, 11*time.Second)
	e.endRound(100*time.Second, 100*time.Second)
	e.plans = []published{{onlyServer(t, "s0"), 0}, {onlyServer(t, "s0"), 3 * time.Second}}
	return e
}

func onlyServer(t *testing.T, name string) *plan.View {
	view, err := plan.Compile(&plan.Plan{
		Routing: plan.Document{Revision: 1, Text: "pools: {main: {protocol: memcached, servers: [{name: " + name + `, address: "127.0.0.1:1"}]}}`},
		HotKeys: []plan.HotKey{{Pool: poolName, Key: []byte("hot"), Copies: []plan.Copy{{Server: "s1"}}}},
	}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return view
}

func TestExcusesReachNoFurtherThanTheirRows(t *testing.T) {
	early := func(subject string) []event { return []event{{subject, 2 * time.Second, 4 * time.Second}} }
	emptied := func(server string) func(*evidence) { return func(e *evidence) { e.emptied = early(server) } }
	uncleared := func(proxy string) func(*evidence) { return func(e *evidence) { e.uncleared = early(proxy) } }
	detached := func(serves bool) func(*evidence) {
		return func(e *evidence) { e.detached, e.servesDetached = early("p1"), serves }
	}
	moved := func(troubled string) func(*evidence) {
		return func(e *evidence) { e.plans[1].View, e.troubles = onlyServer(t, "s2"), early(troubled) }
	}
	a, b := wrote("a", 1), wrote("b", 3)
	one, two := appended("1;", 2, 1), appended("2;", 4, 3)
	const excused = ""
	for name, c := range map[string]struct {
		want history.Anomaly
		ops  []op
		seen func(*evidence)
	}{
		"stale":                         {history.Stale, []op{a, b, saw("a", 4)}, nil},
		"stale from an uncleared copy":  {excused, []op{a, b, saw("a", 4)}, uncleared("p0")},
		"stale past the bound":          {history.Stale, []op{a, b, saw("a", 7)}, uncleared("p0")},
		"another proxy could not clear": {history.Stale, []op{a, b, saw("a", 4)}, uncleared("p1")},
		"stale after a restart":         {history.Stale, []op{a, b, saw("a", 4)}, emptied("s0")},
		"stale while detached":          {excused, []op{a, b, saw("a", 4)}, detached(true)},
		"stale under refuse":            {history.Stale, []op{a, b, saw("a", 4)}, detached(false)},
		"stale a round after detaching": {history.Stale, []op{a, b, saw("a", 12)}, detached(true)},
		"a failed write lands late":     {excused, []op{failed(a), b, saw("a", 4)}, nil},

		"miss":                          {history.FalseMiss, []op{a, saw("", 5)}, nil},
		"miss after a restart":          {excused, []op{a, saw("", 5)}, emptied("s0")},
		"another server restarted":      {history.FalseMiss, []op{a, saw("", 5)}, emptied("s1")},
		"miss a round after a restart":  {history.FalseMiss, []op{wrote("a", 11), saw("", 12)}, emptied("s0")},
		"miss after a troubled move":    {excused, []op{a, saw("", 5)}, moved("s2")},
		"miss after a calm move":        {history.FalseMiss, []op{a, saw("", 5)}, moved("s1")},
		"miss long after a failed del":  {history.FalseMiss, []op{failed(did(history.Delete, "hot", "", 1)), wrote("a", 11), saw("", 12)}, nil},
		"empty after a troubled move":   {excused, []op{a, empty(saw("", 50))}, moved("s2")},
		"empty for over a minute":       {wrongReply, []op{a, empty(saw("", 80))}, moved("s2")},
		"another key's value":           {history.Unwritten, []op{did(history.Write, "cold", "c", 1), saw("c", 4)}, detached(true)},
		"a read overtakes its write":    {outOfOrder, []op{a, b, turn(saw("a", 3), 1)}, nil},
		"a write overtakes a read":      {outOfOrder, []op{saw("b", 3), turn(b, 1)}, nil},
		"lost":                          {lost, []op{one, two, listedLast("1;")}, nil},
		"lost in a restart":             {excused, []op{one, two, listedLast("")}, emptied("s0")},
		"doubled, even in a restart":    {doubled, []op{one, listedLast("1;1;")}, emptied("s0")},
		"a failed append doubled":       {doubled, []op{failed(one), listedLast("1;1;")}, nil},
		"two appends got each's length": {wrongReply, []op{one, two, listedLast("2;1;")}, nil},
		"appends change places":         {outOfOrder, []op{turn(one, 1), appended("2;", 4, 1), listedLast("1;2;")}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			seen := twoRounds(t)
			if c.seen != nil {
				c.seen(seen)
			}
			v := judge(c.ops, seen)
			if c.want == excused {
				if len(v.violations) > 0 || sum(v.excused) != 1 {
					t.Errorf("got %v and excuses %v, want one excuse", v.violations, v.excused)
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
		if gaps := c.verdict.gaps(); len(gaps) != c.gaps {
			t.Errorf("%s: got %q, want %d gaps", name, gaps, c.gaps)
		}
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
