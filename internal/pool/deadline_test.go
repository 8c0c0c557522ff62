package pool

import (
	"testing"
	"time"

	"go.uber.org/zap"
)

func TestAnEarlyCheckDoesNotEndAReprieve(t *testing.T) {
	loop := startLoop(t)

	outcomes := make(replies, 2)
	loop.Call(func() {
		start := loop.Now() + time.Hour // so that no timer fires by itself
		l := &link{backend: newBackend(&Options{Loop: loop, Log: zap.NewNop()}, Target{}, nil, time.Second), moved: bulkTransfer, activeAt: start}
		l.backend.stats = &counters{}
		l.calls.push(&Call{To: outcomes, queuedAt: start - time.Second})
		l.calls.push(&Call{To: outcomes, queuedAt: start})
		l.checkDeadlines(start)
		if l.checkDeadlines(start + time.Millisecond); len(outcomes) > 0 {
			t.Error("a call timed out 1 ms into its reprieve")
		}
		if l.checkDeadlines(start + reprieve); len(outcomes) != 1 {
			t.Errorf("%d calls timed out after a reprieve with no traffic, want 1", len(outcomes))
		}
	})
}

func TestAClosedBackendLeavesNoTimer(t *testing.T) {
	loop := startLoop(t)

	loop.Call(func() {
		b := newBackend(&Options{Loop: loop, Log: zap.NewNop(), MaxUnsent: 1 << 10}, Target{}, nil, time.Hour)
		b.stats = &counters{}
		b.Send(&Call{}, []byte("PING\r\n"))
		before := b.deadlines.IsSet()
		if b.Close(); !before || b.deadlines.IsSet() {
			t.Errorf("the timer was set: %t before closing, %t after", before, b.deadlines.IsSet())
		}
	})
}
