package pool

import (
	"testing"
	"time"

	"go.uber.org/zap"
)

func TestAnEarlyCheckDoesNotEndAGracePeriod(t *testing.T) {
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
			t.Error("a call timed out 1 ms into its grace period")
		}
		if l.checkDeadlines(start + gracePeriod); len(outcomes) != 1 {
			t.Errorf("%d calls timed out after a grace period with no traffic, want 1", len(outcomes))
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

func TestOnlyAnIdleBackendDropsItsTimerAfterAHeartbeat(t *testing.T) {
	loop := startLoop(t)

	for name, other := range map[string]func(*Backend, *link){
		"nothing else":   nil,
		"a later call":   func(_ *Backend, l *link) { l.calls.push(&Call{}) },
		"a waiting call": func(b *Backend, _ *link) { b.waiting.push(&Call{}) },
		"a refused call": func(b *Backend, _ *link) { b.refuse(&Call{}, nil) },
	} {
		loop.Call(func() {
			b := newBackend(&Options{Loop: loop, Log: zap.NewNop()}, Target{}, nil, time.Hour)
			defer loop.Cancel(&b.deadlines)
			l := &link{backend: b}
			loop.Schedule(&b.deadlines, loop.Now()+time.Hour)
			if other != nil {
				other(b, l)
			}
			if l.complete(&Call{}, nil); b.deadlines.IsSet() != (other != nil) {
				t.Errorf("with %s, the timer is set: %t", name, b.deadlines.IsSet())
			}
		})
	}
}
