package filewatch

import (
	"testing"
	"time"
)

func TestTicksRestFromSettlingUntilAChange(t *testing.T) {
	layOut(t)
	guarded, polled := Ticks(t.Context(), "etc/app/file"), Ticks(t.Context(), "missing")
	await := func(ticks <-chan Tick, answers ...bool) {
		t.Helper()
		for _, settled := range answers {
			select {
			case tick := <-ticks:
				tick <- settled
			case <-time.After(longestWait / 2):
				t.Fatal("no tick came")
			}
		}
	}
	await(guarded, false, false, true)
	await(polled, true, true, true, true) // which never rests, and so serves as the clock
	select {
	case <-guarded:
		t.Fatal("a tick came with no change")
	default:
	}
	// The second change is to a file that was not there to be watched at first.
	for _, change := range []func() error{
		func() error { return relink("v2", "etc/app/..data") },
		func() error { return write("etc/app/v2/file") },
	} {
		if err := change(); err != nil {
			t.Fatal(err)
		}
		await(guarded, true)
	}
}
