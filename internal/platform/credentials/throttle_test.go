package credentials

import (
	"fmt"
	"testing"
	"time"
)

func TestThrottle(t *testing.T) {
	t.Parallel()
	var throttle Throttle
	guess := func(i int) time.Duration {
		return throttle.Delay(fmt.Sprintf("[2001:db8::%x]:%d", i, 1000+i), false, 0)
	}
	for i := range 1000 {
		if got, want := guess(i), min(time.Duration(max(i-5, 0))*failureCost, maxFailureDelay); got != want {
			t.Fatalf("guess %d waits %v, want %v", i, got, want)
		}
	}
	const guesser = "[2001:db8::1]:1"
	if got := throttle.Delay(guesser, true, 0); got != maxSuccessDelay {
		t.Errorf("the right password waits %v", got)
	}
	if got := guess(0); got != maxFailureDelay {
		t.Errorf("after the right password, a guess waits %v", got)
	}
	// One of them may share the guesser's slot.
	if got := min(throttle.Delay("192.0.2.1:1", false, 0), throttle.Delay("192.0.2.2:1", false, 0)); got != 0 {
		t.Errorf("other addresses wait %v", got)
	}
	if got := throttle.Delay(guesser, false, maxFailureDelay); got != 0 {
		t.Errorf("once the debt is paid, a mistake waits %v", got)
	}
}
