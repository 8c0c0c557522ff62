// Package filewatch says when files are worth reading again. It follows them by
// name, through an edit, a rename over them or a swapped symlink.
package filewatch

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	// interval lets a change show in two readings within a second.
	interval = 400 * time.Millisecond
	// longestWait bounds the wait for what the kernel does not report: a mount over
	// the path, or a write through a memory map.
	longestWait = time.Minute
)

// A Tick asks for the files to be read. The reader answers whether they have
// settled: it could read them, and found them as at the last tick.
type Tick chan<- bool

// Ticks is a ticker that pauses while the files have settled and the kernel
// would report a change. No two ticks are closer than the interval, so two equal
// readings are seldom of a file that is half written. It ends with ctx.
func Ticks(ctx context.Context, paths ...string) <-chan Tick {
	ticks, answer := make(chan Tick), make(chan bool)
	tick := func() (done bool) {
		select {
		case ticks <- answer:
			defer wakeup.Sleep(ctx, interval)
			return <-answer
		case <-ctx.Done():
			return true
		}
	}
	go func() {
		wakeup.Sleep(ctx, interval)
		for ctx.Err() == nil {
			watcher, err := watch(paths)
			for done := false; !done; {
				done = tick()
			}
			if err == nil {
				watcher.wait(ctx, longestWait)
			}
		}
	}()
	return ticks
}
