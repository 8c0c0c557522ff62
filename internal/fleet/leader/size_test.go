package leader

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// padded returns a document that takes about so many KiB in a plan.
func padded(revision int64, kib int, text string) Parsed {
	return Parse(plan.Document{Revision: revision, Text: text + "# " + strings.Repeat(`"`, kib<<9)}) // each takes two bytes
}

// pinning has nearly as many hot keys as a plan takes.
func pinning() string {
	keys := make([]string, 256)
	for i := range keys {
		keys[i] = fmt.Sprintf("k%0599d", i)
	}
	return failoverDocument + "    hot_keys: {mode: detect, pinned: [" + strings.Join(keys, ",") + "]}\n"
}

// rest runs the leader until it rests, and requires that etcd would take each plan.
func (w *ward) rest() {
	w.Helper()
	for range 20 {
		before := w.Plan
		if drain(&w.Input); w.Plan == before {
			return
		}
		if size := len(plan.Encode(w.Plan)); size > 1535<<10 {
			w.Fatalf("a plan of %d KiB", size>>10)
		}
	}
	w.Fatal("the leader never rests")
}

func (w *ward) bequeath() {
	w.report(plan.OutageReport{Handoff: make([]byte, plan.MaxHandoffBytes)}, 2)
	w.rest()
}

func TestFullPlanTakesNoBequest(t *testing.T) {
	t.Parallel()
	w := divertedWard(t)
	w.Newest = padded(2, 1125, pinning())
	w.rest()
	if w.bequeath(); w.Plan.Routing.Revision != 2 || len(w.Plan.HotKeys) == 0 || len(w.outage().Writers) != 1 {
		t.Errorf("revision %d, %d hot keys, writers %v", w.Plan.Routing.Revision, len(w.Plan.HotKeys), w.outage().Writers)
	}
}

func TestFullPlanTakesNoHotKeys(t *testing.T) {
	t.Parallel()
	w := divertedWard(t)
	w.bequeath()
	w.Newest = padded(2, 1125, pinning())
	if w.rest(); w.Plan.Routing.Revision != 2 || len(w.outage().Handoffs) != 1 {
		t.Errorf("revision %d, %d bequests", w.Plan.Routing.Revision, len(w.outage().Handoffs))
	}
}

func TestFullPlanRejectsALargerDocument(t *testing.T) {
	t.Parallel()
	w := divertedWard(t)
	w.Newest = padded(2, 0, pinning())
	w.rest()
	w.bequeath()
	w.Newest = padded(3, 1125, pinning())
	if w.rest(); w.Plan.Rejection == nil || !strings.Contains(w.Plan.Rejection.Cause, "no room") {
		t.Errorf("the rejection is %+v", w.Plan.Rejection)
	}
}

func TestFullPlanTakesNoWriter(t *testing.T) {
	t.Parallel()
	w := divertedWard(t)
	w.Newest = padded(2, 1125, pinning())
	w.rest()
	w.Members[0].ID = strings.Repeat("p", 100<<10) // as many writers would take
	w.report(plan.OutageReport{Writing: true}, 0)
	if w.rest(); len(w.outage().Writers) != 1 {
		t.Errorf("%d writers", len(w.outage().Writers))
	}
}
