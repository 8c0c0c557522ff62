package rollout

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// zoned takes servers' names, each of which starts with its zone.
func zoned(factor int, names ...string) Draft {
	text := fmt.Sprintf("pools:\n  main:\n    protocol: memcached\n    placement: rendezvous\n    replication: {factor: %d}\n    servers:\n", factor)
	for _, name := range names {
		text += fmt.Sprintf("      - {name: %s, address: '%[1]s:1', zone: %s}\n", name, name[:1])
	}
	return Draft{Text: text}
}

func TestPreviewCountsReplicas(t *testing.T) {
	t.Parallel()
	preview, err := CompareFiles(zoned(1, "a1"), zoned(3, "a1", "b1", "c1"))
	const want = `Pool main, from factor 1 to 3: 100.0% of keys get a new server; the fleet makes 200.0 copies for every 100 keys.
  POOL  SERVER  ZONE  BEFORE  AFTER
  main  a1      a     100.0%  100.0%
  main  b1      b     0.0%    100.0%
  main  c1      c     0.0%    100.0%
`
	if err != nil || !strings.Contains(preview.String(), want) {
		t.Errorf("got %v and\n%s", err, preview)
	}
}

func TestRoomCountsReplicas(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		from, to Draft
		want     float64 // what the one destination gets, in whole old servers
	}{
		{zoned(1, "a1", "a2"), zoned(2, "a1", "a2", "b1"), 2},
		{zoned(2, "a1", "b1"), zoned(2, "a1", "b1", "b2"), 0.5},
		{zoned(2, "a1", "b1"), zoned(3, "a1", "b1", "c1"), 1},
		{zoned(2, "a1", "b1"), Draft{Text: strings.Replace(zoned(2, "a1", "b1").Text, "b1:1", "b1:2", 1)}, 1},
	} {
		from, _ := test.from.Table()
		to, _ := test.to.Table()
		destinations, got := destinationsOf([]transfer{{from.Pools[0], to.Pools[0]}}), 0.0
		for _, flow := range destinations[0].inflows {
			got += flow.share
		}
		if len(destinations) != 1 || math.Abs(got-test.want) > 0.03 {
			t.Errorf("%d destinations, of which the first gets %.2f; want %v from\n%s", len(destinations), got, test.want, test.to.Text)
		}
	}
}

func TestProgressSaysWhatAReplicatedPoolWaitsFor(t *testing.T) {
	t.Parallel()
	inForce := plan.Document{Revision: 7, Text: zoned(2, "a1", "b1").Text}
	table, _ := zoned(2, "a1", "b1").Table()
	for _, test := range []struct {
		state plan.ReplicaState
		level int
		next  Draft
		want  string
	}{
		{plan.Refilling, plan.Level, zoned(2, "a1", "b1", "b2"), `"a1" (a1:1) of pool "main" is being refilled (25% done, 10 keys copied)`},
		{plan.Out, plan.Level, zoned(1, "a1", "b1"), `"a1" (a1:1) of pool "main" is out of service, and the new document cannot do without it`},
		{plan.Out, plan.Level, zoned(2, "a1", "b1", "b2"), "waiting for the leader"},
		{plan.Out, plan.Level - 1, zoned(2, "a1", "b1", "b2"), "proxy p1 runs an earlier release, which would not honour: replication, servers.zone, moving keys"},
		{plan.Refilling, plan.Level, Draft{}, "refilling replicas: 25% done, 10 keys copied"},
	} {
		member := plan.Member{ID: "p1", Level: test.level, Needs: []plan.Need{{Pool: "main", Protocol: "memcached"}}}
		member.Replicas.Refill = plan.RefillReport{Sweep: "x", Scanned: 25, Expected: 100, Copied: 10}
		survey := fleet.Survey{Document: inForce, Plan: &plan.Plan{Routing: inForce}, Members: []plan.Member{member}}
		survey.Plan.Replication = plan.Replication{Monitor: "p1", Absences: []plan.Absence{{Store: table.Pools[0].ServerID(0), State: test.state}}}
		if test.state == plan.Refilling {
			survey.Plan.Replication.Sweep = "x"
		}
		if test.next.Text != "" {
			survey.Document = plan.Document{Revision: 8, Text: test.next.Text}
		}
		if got := progressOf(survey).String(); !strings.Contains(got, test.want) {
			t.Errorf("got %q, want %q", got, test.want)
		}
	}
}
