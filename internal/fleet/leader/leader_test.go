package leader

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func document(revision int64, pool string) Parsed {
	text := fmt.Sprintf("pools: {%s: {protocol: redis, servers: [{address: '127.0.0.1:1'}]}}", pool)
	return Parse(plan.Document{Revision: revision, Text: text})
}

func member(id, pool string) plan.Member {
	return plan.Member{ID: id, Level: plan.Level, Needs: []plan.Need{{Pool: pool, Protocol: "redis"}}}
}

// advance publishes the next plan, if there is one.
func advance(in *Input) bool {
	next := Next(in)
	if next != nil {
		in.Plan, in.InForce = next, Parse(next.Routing, in.InForce, in.Newest)
	}
	return next != nil
}

// settled returns a fleet that has drained revision 1.
func settled(members ...plan.Member) *Input {
	in := &Input{Newest: document(1, "main"), Members: members}
	advance(in)
	for i := range in.Members {
		in.Members[i].Drained = in.Plan.Generation
	}
	return in
}

// Package test/scenario has the leader's other tests.
func TestRandomEditsRespectTheBarrierAndComeToRest(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		in := settled(member("a", "main"), member("b", "main"), member("c", "misconfigured"))
		for revision := int64(2); revision < 60; revision++ {
			if random.IntN(4) == 0 {
				in.Newest = document(revision, []string{"main", "main", "other", "]"}[random.IntN(4)])
			} else {
				in.Members[random.IntN(3)].Drained = in.Plan.Generation
			}
			before := in.Plan
			advance(in)
			for _, m := range in.Members {
				if in.Plan.Routing != before.Routing && m.Drained != before.Generation {
					t.Fatalf("seed %d: routing changed before %s had drained", seed, m.ID)
				}
			}
			if in.InForce.Table.Pool("main") == nil {
				t.Fatalf("seed %d: a listener lost its pool", seed)
			}
		}
		for i := range in.Members {
			in.Members[i].Drained = in.Plan.Generation
		}
		if advance(in); !in.Plan.Handled(in.Newest.Document) || advance(in) {
			t.Fatalf("seed %d: did not come to rest: %+v", seed, in.Plan)
		}
	}
}

func TestOnlyTheCallForLastCopiesNeedsNoBarrier(t *testing.T) {
	callForCopies := func(d *feature.Draft) bool {
		d.Next.Reshard = &plan.Reshard{Phase: plan.PhaseHold, HoldID: "h"}
		return true
	}
	addHotKey := func(d *feature.Draft) bool {
		d.Next.HotKeys = append(d.Next.HotKeys, plan.HotKey{Pool: "main"})
		return true
	}
	passesAtOnce := func(in *Input, steps ...feature.Step) bool {
		in.Steps = steps
		return advance(in) && in.Plan.DrainedBy(in.Members)
	}
	holding := func() *Input {
		in := settled(member("a", "main"), member("b", "main"))
		in.Plan.Reshard = &plan.Reshard{Phase: plan.PhaseHold}
		return in
	}
	in := holding()
	if !passesAtOnce(in, feature.Step{Advance: callForCopies}) {
		t.Error("the call waited for a second barrier")
	}
	if in.Plan.DrainedBy(append(in.Members, member("newcomer", "main"))) {
		t.Error("the barrier passed a member that has drained nothing")
	}
	if passesAtOnce(in, feature.Step{Advance: addHotKey}) {
		t.Error("the plan after the call had no barrier")
	}
	if passesAtOnce(holding(), feature.Step{Advance: callForCopies}, feature.Step{Advance: addHotKey}) {
		t.Error("a plan that changes more than the call had no barrier")
	}
}
