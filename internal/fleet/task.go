package fleet

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// A Task is slow work in the background, whose result holds for one key. The
// zero Task has not started.
type Task[Key comparable, Result any] struct {
	Key    Key
	Result Result
	// DoneAt is when Poll first gave the result. Until then both are zero.
	DoneAt time.Time

	stop     context.CancelFunc
	finished chan Result
}

// Poll reports whether Result is there for key. If not, it sees to it that the
// work is under way, and wake is sent when that ends.
func (t *Task[Key, Result]) Poll(ctx context.Context, key Key, wake wakeup.Signal, work func(context.Context) Result) (done bool) {
	if t.stop == nil || key != t.Key {
		t.Discard()
		finished := make(chan Result, 1)
		t.Key, t.finished = key, finished
		ctx, t.stop = context.WithCancel(ctx)
		go func() {
			finished <- work(ctx)
			wake.Send()
		}()
	}
	select {
	case t.Result = <-t.finished:
		t.DoneAt = time.Now()
	default:
	}
	return !t.DoneAt.IsZero()
}

// Discard has the next Poll start again, even for the same key.
func (t *Task[Key, Result]) Discard() {
	if t.stop != nil {
		t.stop()
	}
	*t = Task[Key, Result]{Key: t.Key}
}
