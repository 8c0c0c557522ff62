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
		reports := make(chan plan.FillFailure, 8)
		doubts.ReportTo(func(doubt plan.FillFailure) { reports <- doubt })
		began := time.Now()
		want := func(doubt plan.FillFailure, at time.Duration) {
			t.Helper()
			if got := <-reports; got != doubt || time.Since(began) != at {
				t.Fatalf("got %+v at %v, want %+v at %v", got, time.Since(began), doubt, at)
			}
		}
		want(plan.FillFailure{}, 0)
		doubts.Note(errors.New("cut"))
		want(plan.FillFailure{Cause: "cut"}, 0)
		for range patience / time.Second {
			time.Sleep(time.Second)
			doubts.Note(errors.New("cut"))
		}
		want(plan.FillFailure{Cause: "cut", Final: true}, patience)
		want(plan.FillFailure{}, patience+plan.PlaceholderLife)
	})
}
