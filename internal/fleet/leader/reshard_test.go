package leader

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

func onPorts(revision int64, ports ...int) Parsed {
	text := "pools: {main: {protocol: redis, failover: {to: next}, servers: ["
	for _, port := range ports {
		text += fmt.Sprintf("{name: s%d, address: 'h:%[1]d'},", port)
	}
	return Parse(plan.Document{Revision: revision, Text: text + "]}}"})
}

// drain has every member catch up, and the leader take one step.
func drain(in *Input) *plan.Reshard {
	for i := range in.Members {
		in.Members[i].Drained = in.Plan.Generation
	}
	in.Nonce += "x"
	advance(in)
	return in.Plan.Reshard
}

func twoServers() *Input {
	in := &Input{Newest: onPorts(1, 1, 2), Members: []plan.Member{member("a", "main"), member("b", "main")}}
	advance(in)
	return in
}

// copyingRedis returns a fleet in which a has just got the sweep of a third server's arrival.
func copyingRedis() *Input {
	in := twoServers()
	in.Newest = onPorts(2, 1, 2, 3)
	in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID, Done: true}
	drain(in)
	in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID}
	return in
}

// holding goes on until the hold has just been published.
func holding(t *testing.T) *Input {
	in := copyingRedis()
	in.Members[0].Reshard.Done = true
	if r := drain(in); !r.Swept || r.Phase != plan.PhaseCopying {
		t.Fatalf("no empty barrier before the hold: %+v", r)
	}
	if r := drain(in); r.Phase != plan.PhaseHold {
		t.Fatalf("no hold: %+v", r)
	}
	return in
}

func seal(in *Input) *plan.Reshard {
	in.Members[0].Reshard.FinishedHold = drain(in).HoldID
	return drain(in)
}

func TestSlowHoldStepsBackAndBacksOff(t *testing.T) {
	in := holding(t)
	for setback := range 3 {
		if in.Now = in.Now.Add(maxHold - 1); advance(in) {
			t.Fatal("the hold was lifted early")
		}
		if in.Now = in.Now.Add(1); !advance(in) || in.Plan.Reshard.Phase == plan.PhaseHold || in.Plan.Routing.Revision != 1 {
			t.Fatalf("the hold was not lifted: %+v", in.Plan.Reshard)
		}
		if in.Now = in.Now.Add(maxHold<<setback - 1); drain(in).Phase == plan.PhaseHold {
			t.Fatal("the hold came back early")
		}
		if in.Now = in.Now.Add(1); drain(in).Phase != plan.PhaseHold {
			t.Fatal("the hold did not come back")
		}
	}
	if seal(in).Phase != plan.PhasePurging || in.Plan.Routing.Revision != 2 {
		t.Fatalf("no switch: %+v", in.Plan)
	}
}

func TestHoldsThatTheLastCopiesOverrunEndInARejection(t *testing.T) {
	in := holding(t)
	earlier := ""
	for range maxOverruns {
		in.Members[0].Reshard.FinishedHold = earlier
		earlier = drain(in).HoldID
		if in.Now = in.Now.Add(in.Plan.Reshard.HoldLimit - 1); earlier == "" || drain(in).Phase != plan.PhaseHold {
			t.Fatalf("the hold did not wait for its own seal: %+v", in.Plan.Reshard)
		}
		if in.Now = in.Now.Add(1); drain(in).Phase == plan.PhaseHold || in.Plan.Routing.Revision != 1 {
			t.Fatalf("the hold was not lifted: %+v", in.Plan.Reshard)
		}
		in.Now = in.Now.Add(maxHold << maxDoublings)
		drain(in)
	}
	if in.Plan.Reshard.Phase != plan.PhaseRetracting || in.Plan.Rejection == nil {
		t.Fatalf("got %+v", in.Plan.Reshard)
	}
}

func TestASweeperThatLeavesInTheHoldTakesItsSealWithIt(t *testing.T) {
	in := holding(t)
	drain(in)
	in.Members = in.Members[1:]
	drain(in)
	drain(in)
	if r := drain(in); r.Phase != plan.PhaseCopying || r.Swept || r.Sweep.Member != "b" {
		t.Fatalf("got %+v", r)
	}
}

func TestWritesAreFrozenOnlySoLong(t *testing.T) {
	in := copyingRedis()
	in.Members[0].Reshard.ToFreeze = []plan.TagDigest{7}
	if r := drain(in); len(r.Frozen) != 1 || in.Patience() != maxFreeze {
		t.Fatalf("got %+v", r)
	}
	if in.Now = in.Now.Add(maxFreeze + 1); !advance(in) || len(in.Plan.Reshard.Frozen) > 0 || in.Plan.Rejection == nil {
		t.Fatalf("got %+v", in.Plan.Reshard)
	}
}

func TestASourceIsDeadOnlyIfNoProxyReachesIt(t *testing.T) {
	// doubt has one member's sweep give up on a source, and the other answer.
	doubt := func(in *Input, sweeper int, reached ...string) *plan.Reshard {
		in.Members[sweeper].Reshard = plan.ReshardReport{Sweep: in.Plan.Reshard.Sweep.ID, Done: true, Dead: []string{"h:1"}}
		drain(in)
		if r := drain(in); r.Poll.ID == "" || len(r.Abandoned) > 0 {
			t.Fatalf("the other proxy was not waited for: %+v", r)
		}
		in.Members[1-sweeper].Reshard = plan.ReshardReport{Poll: in.Plan.Reshard.Poll.ID, Reached: reached}
		return drain(in)
	}
	in := copyingRedis()
	if r := doubt(in, 0, "h:1"); r.Sweep.Member != "b" || len(r.Abandoned) > 0 {
		t.Fatalf("the sweep did not pass to the proxy that reaches it: %+v", r)
	}
	if r := doubt(in, 1, "h:1"); r.Phase != plan.PhaseRetracting || in.Plan.Rejection == nil {
		t.Fatalf("the sweep goes round in circles: %+v", r)
	}

	in = copyingRedis()
	first := in.Plan.Reshard.Sweep
	r := doubt(in, 0)
	if len(r.Abandoned) != 1 || r.Sweep == first {
		t.Fatalf("it was not abandoned, with its copies: %+v", r)
	}
	in.Members[0].Reshard = plan.ReshardReport{Sweep: r.Sweep.ID, Done: true, Revived: []string{"h:1"}}
	if again := drain(in); len(again.Abandoned) > 0 || again.Sweep == r.Sweep {
		t.Fatalf("it is not copied after its return: %+v", again)
	}
}

func TestANewListenerRestartsTheMove(t *testing.T) {
	for address, retracts := range map[string]bool{"h:9": true, "h:3": false} {
		withOther := func(p Parsed) Parsed {
			other := "pools: {other: {protocol: redis, servers: [{address: '" + address + "'}]}, "
			return Parse(plan.Document{Revision: p.Revision, Text: strings.Replace(p.Text, "pools: {", other, 1)})
		}
		in := &Input{Newest: withOther(onPorts(1, 1, 2)), Members: []plan.Member{member("a", "main")}}
		advance(in)
		in.Newest = withOther(onPorts(2, 1, 2, 3))
		in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID, Done: true}
		drain(in)
		in.Members = append(in.Members, member("b", "other"))
		drain(in)
		if r := in.Plan.Reshard; (r != nil && r.Phase == plan.PhaseRetracting) != retracts || r != nil && r.Coming() || in.Plan.Rejection != nil {
			t.Errorf("with the other pool on %s: %+v", address, r)
		}
	}
}

func TestMovesAndAnEarlierRelease(t *testing.T) {
	in := twoServers()
	in.Members[1].Level = 0
	if in.Newest = onPorts(2, 1, 2, 3); drain(in) != nil || in.Plan.Rejection != nil {
		t.Fatalf("the edit does not wait: %+v", in.Plan)
	}

	in = copyingRedis()
	in.Members = append(in.Members, plan.Member{ID: "stood down", Fault: "cannot follow"})
	if advance(in) {
		t.Fatalf("a proxy that never served has disturbed the move: %+v", in.Plan.Reshard)
	}
	if in.Members[2].Drained.Number = 1; !advance(in) || in.Plan.Reshard.Phase != plan.PhaseRetracting || in.Plan.Rejection != nil {
		t.Fatalf("the move goes on beside a proxy on the old table: %+v", in.Plan.Reshard)
	}

	in = holding(t)
	in.Plan.Reshard.Level, in.Plan.Reshard.Phases = 0, []plan.Phase{plan.PhaseChecking, plan.PhaseHold, plan.PhaseMoving}
	if drain(in) != nil || in.Plan.Routing.Revision != 1 || drain(in).Level != plan.Level {
		t.Fatalf("the earlier release's move was not begun anew: %+v", in.Plan)
	}
}

func TestSweepPassesToAnotherProxyAndASecondEditQueues(t *testing.T) {
	in := holding(t)
	first := seal(in).Sweep
	in.Newest, in.Members = onPorts(3, 1, 3), in.Members[1:]
	in.Members[0].Reshard = plan.ReshardReport{Sweep: first.ID, Done: true}
	drain(in)
	r := drain(in)
	if r == nil || r.To != 2 || r.Sweep.Member != "b" || r.Sweep.ID == first.ID {
		t.Fatalf("got %+v", r)
	}
	in.Members[0].Reshard.Sweep = r.Sweep.ID
	if drain(in) != nil || drain(in).To != 3 {
		t.Fatalf("the second edit did not follow: %+v", in.Plan)
	}
}

func TestEditWaitsForAnOutageUnlessItRemovesTheServer(t *testing.T) {
	in := twoServers()
	in.Plan.Outages = []plan.Outage{{Pool: "main", Server: "s2", State: plan.OutageDown}}
	if in.Newest = onPorts(2, 1, 2, 3); drain(in) != nil || in.Plan.Routing.Revision != 1 {
		t.Fatalf("did not wait: %+v", in.Plan)
	}
	in.Newest = onPorts(3, 1, 3)
	if r := drain(in); r == nil || !slices.Equal(r.Abandoned, []string{"h:2"}) {
		t.Fatalf("got %+v", r)
	}
}

// copying returns a memcached fleet that has just published that phase.
func copying() *Input {
	onMemcached := func(p Parsed) Parsed {
		return Parse(plan.Document{Revision: p.Revision, Text: strings.ReplaceAll(p.Text, "redis", "memcached")})
	}
	in := &Input{Newest: onMemcached(onPorts(1, 1, 2)), Members: []plan.Member{member("a", "main")}}
	in.Members[0].Needs[0].Protocol = protocol.Memcached
	advance(in)
	in.Newest = onMemcached(onPorts(2, 1, 2, 3))
	in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID, Done: true}
	drain(in)
	drain(in)
	return in
}

func TestCopyingIsNotSweptUntilEveryWriteRefills(t *testing.T) {
	in := copying()
	if r := in.Plan.Reshard; r.Phase != plan.PhaseCopying || r.Sweep.Member != "" || advance(in) {
		t.Fatalf("swept before the barrier: %+v", r)
	}
	if r := drain(in); r.Phase != plan.PhaseCopying || r.Sweep.Member != "a" {
		t.Fatalf("not swept after the barrier: %+v", r)
	}
}

func TestARefusalWhileCopyingRetractsBehindABarrier(t *testing.T) {
	for _, ending := range []string{"the sweep", "an order"} {
		in := copying()
		in.Members[0].Reshard = plan.ReshardReport{Sweep: drain(in).Sweep.ID, Refusal: "no room"}
		if r := drain(in); r.Phase != plan.PhaseRetracting || r.Sweep.Member != "" || advance(in) {
			t.Fatalf("swept before the barrier: %+v", r)
		}
		if sweep := drain(in).Sweep.ID; ending == "the sweep" {
			in.Members[0].Reshard = plan.ReshardReport{Sweep: sweep, Done: true}
		} else {
			in.Order = &plan.Order{ID: "1", Kind: plan.OrderAbandon}
		}
		if drain(in) != nil || in.Plan.Routing.Revision != 1 || in.Plan.Rejection.Cause != "no room" {
			t.Errorf("after %s: %+v", ending, in.Plan)
		}
	}
}

func TestAServerGoesOutWhileRetractingButNotWhileCopying(t *testing.T) {
	in := copying()
	in.Members[0].Failover.Down = []plan.ServerName{{Pool: "main", Server: "s1"}}
	if drain(in); len(in.Plan.Outages) > 0 {
		t.Fatalf("out while copying: %+v", in.Plan.Outages)
	}
	in.Order = &plan.Order{ID: "1", Kind: plan.OrderAbandon}
	drain(in)
	if r := drain(in); r.Phase != plan.PhaseRetracting || len(in.Plan.Outages) != 1 {
		t.Fatalf("in phase %s the outages are %+v", r.Phase, in.Plan.Outages)
	}
}
