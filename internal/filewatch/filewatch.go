// Package filewatch says when files are worth reading again. It follows them by
// name, through an edit, a rename over them or a swapped symlink.
package filewatch

import (
	"context"
	"time"
)

const (
	// interval lets a change show in two readings within a second.
	interval = 400 * time.Millisecond
	// longestRest bounds the wait for what the kernel does not report: a mount over
	// the path, or a write through a memory map.
	longestRest = time.Minute
)

// Ticks is a ticker that rests while the kernel vouches for the files. Any change
// is followed by two ticks, and no two are closer than the interval, so a reader
// can wait for two equal readings and skip a file that is half written. It ends
// with ctx.
func Ticks(ctx context.Context, paths ...string) <-chan struct{} {
	ticks := make(chan struct{})
	go func() {
		pause(ctx)
		for ctx.Err() == nil {
			guard, err := watch(paths)
			for range 2 {
				select {
				case ticks <- struct{}{}:
				case <-ctx.Done():
				}
				pause(ctx)
			}
			if err == nil {
				guard.rest(ctx, longestRest)
			}
		}
	}()
	return ticks
}

func pause(ctx context.Context) {
	select {
	case <-time.After(interval):
	case <-ctx.Done():
	}
}
