package leader

import (
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestAProxyThatCannotFillHasTheEditRejected(t *testing.T) {
	in := copying()
	in.Members[0].FillFailure = plan.FillFailure{Cause: "it is out of reach", Final: true}
	if r := drain(in); r.Phase != plan.PhaseRetracting || !strings.Contains(in.Plan.Rejection.Cause, "proxy a: it is out of reach") {
		t.Fatalf("not rejected: %+v", in.Plan)
	}
	if r := drain(in); r.Sweep.Member != "" {
		t.Fatalf("retracting while a placeholder may yet come: %+v", r)
	}
	in.Members[0].FillFailure = plan.FillFailure{}
	if r := drain(in); r.Sweep.Member == "" {
		t.Fatalf("not retracting: %+v", r)
	}
}

func TestPlaceholdersOfAProxyThatLeftAreOutwaitedFromTheBarrier(t *testing.T) {
	in := copying()
	in.Members[0].ID, in.Now = "successor", time.Unix(1e9, 0)
	advance(in)
	in.Now = in.Now.Add(time.Hour)
	drain(in)
	if in.Now = in.Now.Add(plan.PlaceholderLife - 1); drain(in).Sweep.Member != "" {
		t.Fatal("the move went on early")
	}
	if in.Now = in.Now.Add(1); drain(in).Sweep.Member == "" {
		t.Fatal("the move did not go on")
	}
}
