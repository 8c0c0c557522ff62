package leader

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// leavingX returns a fleet that is copying, after an edit that replaces server x in
// the pools moved. They have a database each there, and the pools out have it out of service.
func leavingX(t *testing.T, moved []string, out ...string) *Input {
	document := func(revision int64, moved []string) Parsed {
		text := "pools:\n"
		for database, pool := range []string{"cache", "jobs"} {
			server := "x"
			if slices.Contains(moved, pool) {
				server = "y"
			}
			text += fmt.Sprintf("  %s: {protocol: redis, database: %d, reshard: move, servers: [{name: %s, address: '%[3]s:1'}]}\n", pool, database, server)
		}
		return Parse(plan.Document{Revision: revision, Text: text})
	}
	in := &Input{Newest: document(1, nil), Members: []plan.Member{member("a", "cache")}}
	in.Members[0].Needs = append(in.Members[0].Needs, plan.Need{Pool: "jobs", Protocol: "redis"})
	advance(in)
	for _, pool := range out {
		in.Plan.Outages = append(in.Plan.Outages, plan.Outage{Pool: pool, Server: "x", ID: pool, State: plan.OutageDown})
	}
	in.Newest = document(2, moved)
	in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID, Done: true}
	drain(in)
	if r := drain(in); r.Phase != plan.PhaseCopying || r.Sweep.ID == "" {
		t.Fatalf("got %+v", r)
	}
	return in
}

func wantSkipped(t *testing.T, in *Input, databases ...int) {
	t.Helper()
	view, err := plan.Compile(in.Plan, nil)
	if err != nil {
		t.Fatal(err)
	}
	var skipped []int
	for _, node := range view.Change.Nodes {
		if node.Source && in.Plan.Reshard.SkipsSource(node) {
			skipped = append(skipped, node.Database)
		}
	}
	if slices.Sort(skipped); !slices.Equal(skipped, databases) {
		t.Fatalf("databases %v are skipped, want %v: %+v", skipped, databases, in.Plan.Reshard)
	}
}

func report(in *Input, report plan.ReshardReport) {
	report.Sweep = in.Plan.Reshard.Sweep.ID
	in.Members[0].Reshard = report
	drain(in)
}

func TestAnOutageOfAnotherStoreDoesNotKeepASourceAbandoned(t *testing.T) {
	in := leavingX(t, []string{"jobs"}, "cache")
	report(in, plan.ReshardReport{Dead: []string{"x:1"}})
	wantSkipped(t, in, 1)
	report(in, plan.ReshardReport{Revived: []string{"x:1"}})
	wantSkipped(t, in)
}

func TestASourceThatAnswersIsSkippedWhileItIsOut(t *testing.T) {
	in := leavingX(t, []string{"cache"}, "cache")
	report(in, plan.ReshardReport{Revived: []string{"x:1"}})
	wantSkipped(t, in, 0)
}

func TestAnOutageSkipsOnlyItsOwnDatabase(t *testing.T) {
	both := []string{"cache", "jobs"}
	in := leavingX(t, both, "cache")
	wantSkipped(t, in, 0)
	report(in, plan.ReshardReport{Done: true})
	first := in.Plan.Reshard.Sweep
	in.Plan.Outages = nil
	drain(in)
	if drain(in).Sweep == first {
		t.Fatal("the sweep did not start again for the readmitted database")
	}
	wantSkipped(t, in)

	in = leavingX(t, both, both...)
	wantSkipped(t, in, 0, 1)
	in.Plan.Outages = in.Plan.Outages[:1]
	report(in, plan.ReshardReport{Revived: []string{"x:1"}})
	wantSkipped(t, in, 0)
}
