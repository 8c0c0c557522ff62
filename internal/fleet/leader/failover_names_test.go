package leader

import (
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// twinPool lists the servers of failoverDocument again.
const twinPool = `  twin:
    protocol: redis
    servers: [{name: x, address: "127.0.0.1:1"}, {name: y, address: "127.0.0.1:2"}, {name: z, address: "127.0.0.1:3"}]
`

func (w *ward) setLevel(level int) {
	for i := range w.Members {
		w.Members[i].Level = level
	}
}

func (w *ward) edit(text string) {
	w.Newest = Parse(plan.Document{Revision: w.Newest.Revision + 1, Text: text})
}

func TestAnOutageAndItsDivertedKeysOutliveNames(t *testing.T) {
	w := divertedWard(t)
	w.setLevel(plan.Level)
	was := *w.outage()
	for _, c := range []struct{ text, pool, server string }{
		{strings.Replace(failoverDocument, "main", "other", 1), "other", "a"},
		{strings.Replace(failoverDocument, "name: a", "name: d", 1), "main", "d"},
		{failoverDocument + twinPool, "twin", "x"},
		{failoverDocument, "main", "a"},
		{strings.Replace(failoverDocument, "0.1:1", "0.1:9", 1), "main", "a"},
	} {
		w.edit(c.text)
		w.settle()
		o := w.Plan.Outage(c.pool, c.server)
		if w.Plan.Routing.Text != c.text || o == nil || o.ID != was.ID || !slices.Equal(o.Writers, was.Writers) ||
			o.Diversion == nil || o.Diversion.Generation != was.Diversion.Generation || o.Diversion.Pool != "main" {
			t.Fatalf("the outages are %+v under\n%s", w.Plan.Outages, c.text)
		}
	}
}

func TestAnOutageStaysWithItsStoreWhenNamesSwap(t *testing.T) {
	w := divertedWard(t)
	w.edit(strings.NewReplacer("name: a", "name: b", "name: b", "name: a").Replace(failoverDocument))
	if w.settle(); w.outage() != nil || w.Plan.Outage("main", "b") == nil {
		t.Errorf("the outages are %+v", w.Plan.Outages)
	}
}

func TestASharedServerIsFlushedOnlyIfEachPoolAllowsIt(t *testing.T) {
	w := divertedWard(t)
	w.setLevel(plan.Level)
	w.edit(strings.Replace(failoverDocument, "next", "next, on_lost_track: flush", 1) + twinPool)
	w.settle()
	w.report(plan.OutageReport{Reachable: true, Overflowed: true}, 0, 1, 2)
	w.expect("held")
}

func TestASharedServerIsNotDivertedPastAnOutdatedMember(t *testing.T) {
	w := newWard(t, 1)
	w.edit(failoverDocument + twinPool)
	w.voteDown(0)
	w.expect()
	w.setLevel(plan.Level)
	w.expect("down", "diverted")
	w.setLevel(0)
	w.expect("down")
}

// The first release took a server out once for each pool that listed it.
func TestOutagesOfTheFirstReleaseEndTogether(t *testing.T) {
	w := newWard(t, 1)
	w.setLevel(plan.Level)
	w.edit(failoverDocument + twinPool + "    failover: {to: next}\n")
	w.expect()
	choice := &plan.Diversion{Generation: "old", Document: w.Plan.Routing.Source().Digest, Skip: []string{"a"}}
	w.Plan.Outages = []plan.Outage{
		{Pool: "main", Server: "a", ID: "1", State: plan.OutageDiverted, Diversion: choice},
		{Pool: "twin", Server: "x", ID: "2", State: plan.OutageDiverted, Diversion: choice, Writers: []string{"p0"}},
	}
	w.Members[0].Drained = plan.Generation{}
	if next := Next(&w.Input); next.Outage("twin", "x").ID != "1" || next.Outage("twin", "x").Diversion != nil {
		t.Fatalf("the pools divert apart: %+v", next.Outages)
	}
	w.Members[0].Failover.Outages = []plan.OutageReport{{ID: "1", Reachable: true}, {ID: "2", Reachable: true}}
	if w.settle(); w.outage() == nil || !slices.Equal(w.outage().Writers, []string{"p0"}) {
		t.Fatalf("before the other pool's keys are deleted, the outages are %+v", w.Plan.Outages)
	}
	w.Members[0].Failover.Outages[1].Cleaned = w.outage().Round
	w.expect("up")
}
