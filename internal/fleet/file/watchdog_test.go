package file

import (
	"testing"
	"time"
)

func TestOnlyTheSilenceOfEveryServerCutsAProxyOff(t *testing.T) {
	now := time.Now()

	var starting watchdog
	starting.noteVisit(now, false) // a dead server refuses before a live one has answered
	starting.noteVisit(now.Add(-time.Millisecond), true)
	if starting.silent() {
		t.Error("one dead server cut off a proxy that was starting")
	}

	var running watchdog
	running.noteVisit(now.Add(-2*maxSilence), true)
	if running.noteVisit(now, false); !running.silent() {
		t.Error("a long silence did not cut a proxy off")
	}
	if running.noteVisit(now, true); running.silent() {
		t.Error("an answer did not end that")
	}
}
