package leader

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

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

func TestEditAfterOutage(t *testing.T) {
	for name, test := range map[string]struct {
		roster  []string
		elapsed time.Duration
		want    bool
	}{
		"waits if the fleet is unknown":   {nil, 0, false},
		"waits for an absent member":      {[]string{"a", "b"}, 0, false},
		"goes ahead once all are back":    {[]string{"a"}, 0, true},
		"goes ahead once the grace is up": {[]string{"a", "b"}, time.Second, true},
	} {
		in := settled(member("a", "main"))
		in.Outage = Outage{GraceEnds: in.Now.Add(time.Second), Roster: test.roster}
		in.Newest, in.Now = document(2, "main"), in.Now.Add(test.elapsed)
		if got := advance(in); got != test.want {
			t.Errorf("%s: published = %v", name, got)
		}
	}
}

func TestRejectionOutlivesTheObjector(t *testing.T) {
	in := settled(member("a", "main"))
	in.Newest = document(2, "other")
	if !advance(in) || in.Plan.Routing.Revision != 1 || !strings.Contains(in.Plan.Rejection.Cause, `"main"`) {
		t.Fatalf("not rejected: %+v", in.Plan)
	}
	in.Members = nil
	if advance(in) {
		t.Fatal("the document slipped in while its objector was away")
	}
}

func TestRepeatedRevisionWithOtherTextIsNew(t *testing.T) {
	in := settled()
	in.Newest = document(1, "other")
	if !advance(in) || in.Plan.Routing != in.Newest.Document {
		t.Fatalf("not adopted: %+v", in.Plan)
	}
}

func TestDocumentTooLargeForEtcdIsRejected(t *testing.T) {
	padded := document(1, "main").Text + strings.Repeat("\n", 700<<10) // each takes two bytes in JSON
	if err := Parse(plan.Document{Revision: 1, Text: padded}).Err; err == nil || !strings.Contains(err.Error(), "limit") {
		t.Fatalf("got %v", err)
	}
}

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
