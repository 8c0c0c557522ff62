package memcachemove

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

func TestFailuresOutlastPlaceholdersAndTurnFinalIfTheyGoOn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		reports := make(chan plan.FillFailure, 8)
		failures := FillFailures{Report: func(failure plan.FillFailure) { reports <- failure }}
		began := time.Now()
		want := func(failure plan.FillFailure, at time.Duration) {
			t.Helper()
			if got := <-reports; got != failure || time.Since(began) != at {
				t.Fatalf("got %+v at %v, want %+v at %v", got, time.Since(began), failure, at)
			}
		}
		failures.Note(errors.New("cut"))
		want(plan.FillFailure{Cause: "cut"}, 0)
		for range patience / time.Second {
			time.Sleep(time.Second)
			failures.Note(errors.New("cut"))
		}
		want(plan.FillFailure{Cause: "cut", Final: true}, patience)
		want(plan.FillFailure{}, patience+plan.PlaceholderLife)
	})
}
