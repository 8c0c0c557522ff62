package leader

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const failoverDocument = `pools:
  main:
    protocol: redis
    failover: {to: next}
    servers: [{name: a, address: "127.0.0.1:1"}, {name: b, address: "127.0.0.1:2"}, {name: c, address: "127.0.0.1:3"}]
`

// A ward is a leader whose members drain each plan at once.
type ward struct {
	*testing.T
	Input
}

func newWard(t *testing.T, proxies int) *ward {
	w := &ward{T: t}
	w.Newest = Parse(plan.Document{Revision: 1, Text: failoverDocument})
	for i := range proxies {
		w.Members = append(w.Members, plan.Member{ID: fmt.Sprint("p", i)})
	}
	w.expect()
	return w
}

// expect runs the leader until it rests, and compares a's successive states.
func (w *ward) expect(want ...plan.OutageState) {
	w.Helper()
	if got := w.settle(); !slices.Equal(got, want) {
		w.Fatalf("the states were %v, want %v", got, want)
	}
}

func (w *ward) settle() (got []plan.OutageState) {
	w.Helper()
	for next := Next(&w.Input); next != nil; next = Next(&w.Input) {
		if next.Generation.Number > 100 {
			w.Fatal("the leader never rests")
		}
		if o := next.Outage("main", "a"); o != nil {
			got = append(got, o.State)
		} else if w.Plan != nil && w.outage() != nil {
			got = append(got, "up")
		}
		w.Plan, w.InForce = next, Parse(next.Routing, w.InForce, w.Newest)
		for i := range w.Members {
			w.Members[i].Drained = next.Generation
		}
	}
	return got
}

func (w *ward) outage() *plan.Outage { return w.Plan.Outage("main", "a") }

func (w *ward) voteDown(members ...int) {
	for _, i := range members {
		w.Members[i].Failover.Down = []plan.ServerName{{Pool: "main", Server: "a"}}
	}
}

func (w *ward) report(report plan.OutageReport, members ...int) {
	report.ID = w.outage().ID
	for _, i := range members {
		w.Members[i].Failover = plan.FailoverReport{Outages: []plan.OutageReport{report}}
	}
}

func divertedWard(t *testing.T) *ward {
	w := newWard(t, 3)
	w.voteDown(0, 1)
	w.expect("down", "diverted")
	w.report(plan.OutageReport{Writing: true}, 2)
	w.expect("diverted")
	return w
}

func TestEjectionTakesAMajority(t *testing.T) {
	for proxies := 2; proxies <= 3; proxies++ {
		w := newWard(t, proxies)
		w.voteDown(0)
		w.expect()
		w.voteDown(1)
		w.expect("down", "diverted")
	}
}

func TestRecoveryWaitsForEveryWriter(t *testing.T) {
	w := divertedWard(t)
	w.report(plan.OutageReport{Reachable: true}, 0, 1)
	w.expect()
	w.report(plan.OutageReport{Reachable: true}, 2)
	w.expect("recovering")
	firstRound := w.outage().Round

	w.report(plan.OutageReport{}, 0, 1, 2)
	w.expect("diverted")
	w.report(plan.OutageReport{Reachable: true, Cleaned: firstRound}, 0, 1, 2)
	w.expect("recovering")
	w.report(plan.OutageReport{Reachable: true, Cleaned: w.outage().Round}, 2)
	w.expect("up")
}

func TestOnlyAMissingWriterHoldsAServer(t *testing.T) {
	w := divertedWard(t)
	all := w.Members
	w.Members = all[1:]
	w.expect()
	w.Members = all[1:2]
	w.expect("held")
	all[2].Drained = w.Plan.Generation
	w.Members = all[1:]
	w.expect("diverted")
}

func TestAnEditRenewsOrEndsADiversion(t *testing.T) {
	w := divertedWard(t)
	before := w.outage().Diversion.Generation
	w.Newest = Parse(plan.Document{Revision: 2, Text: strings.Replace(failoverDocument, ":2", ":4", 1)})
	w.expect("down", "diverted")
	if w.outage().Diversion.Generation == before {
		t.Error("a stand-in moved and the generation stayed")
	}
	w.Newest = Parse(plan.Document{Revision: 3, Text: strings.Replace(w.Newest.Text, "failover: {to: next}", "", 1)})
	w.expect("down")
	w.report(plan.OutageReport{Reachable: true}, 0, 1, 2)
	w.expect("recovering")
}

func TestOneMembersTroubleKeepsAServerOut(t *testing.T) {
	w := divertedWard(t)
	w.report(plan.OutageReport{Reachable: true}, 0, 1)
	w.report(plan.OutageReport{Reachable: true, Overflowed: true}, 2)
	w.Newest = Parse(plan.Document{Revision: 2, Text: strings.Replace(failoverDocument, "next", "next, on_lost_track: flush", 1)})
	w.expect("recovering")

	w.report(plan.OutageReport{Trouble: "cannot flush it: no"}, 0)
	w.expect("diverted")
	if got := w.outage().Trouble; got != "proxy p0 cannot flush it: no" {
		t.Errorf("the trouble is %q", got)
	}
	w.report(plan.OutageReport{Reachable: true}, 0)
	w.expect("recovering")
	if o := w.outage(); o.Trouble != "" || o.Remedy != plan.OrderFlush || o.Executor == "" {
		t.Errorf("the next round is %+v", o)
	}
}
