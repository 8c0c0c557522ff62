package memcachemove

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestDoubtsOutlastPlaceholdersAndHardenIfFailuresGoOn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var doubts Doubts
		reports := make(chan plan.Doubt, 8)
		doubts.ReportTo(func(doubt plan.Doubt) { reports <- doubt })
		began := time.Now()
		want := func(doubt plan.Doubt, at time.Duration) {
			t.Helper()
			if got := <-reports; got != doubt || time.Since(began) != at {
				t.Fatalf("got %+v at %v, want %+v at %v", got, time.Since(began), doubt, at)
			}
		}
		want(plan.Doubt{}, 0)
		doubts.Note(errors.New("cut"))
		want(plan.Doubt{Cause: "cut"}, 0)
		for range patience / time.Second {
			time.Sleep(time.Second)
			doubts.Note(errors.New("cut"))
		}
		want(plan.Doubt{Cause: "cut", Final: true}, patience)
		want(plan.Doubt{}, patience+plan.PlaceholderLife)
	})
}
