// Package wakeup tells a goroutine that there is something to look at.
package wakeup

import (
	"context"
	"time"
)

// A Signal has one receiver. Sending never blocks, and sends that it has yet to
// receive count as one.
type Signal chan struct{}

// New returns a Signal with nothing to receive.
func New() Signal { return make(Signal, 1) }

// Send wakes the receiver, now or when it next waits.
func (s Signal) Send() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait returns after a Send, after the timeout, or when ctx ends.
func (s Signal) Wait(ctx context.Context, timeout time.Duration) {
	select {
	case <-s:
	case <-ctx.Done():
	case <-time.After(timeout):
	}
}

// Sleep pauses, but not beyond the end of ctx.
func Sleep(ctx context.Context, pause time.Duration) { Signal(nil).Wait(ctx, pause) }
