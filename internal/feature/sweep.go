package feature

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	retryPause     = time.Second
	maxTroubleSize = 1 << 10
)

// ErrDetached stops the work of an agent that is not Attached.
var ErrDetached = errors.New("this proxy has lost contact with its fleet")

// Trouble cuts a message to what a member record has room for.
func Trouble(message string) string { return truncate(message, maxTroubleSize) }

func truncate(text string, size int) string {
	return strings.ToValidUTF8(text[:min(len(text), size)], "?")
}

// Retry calls attempt until it succeeds or ctx ends. report hears of each failure, and of
// the success, which has no trouble. Only the first failure is logged.
func (h Host) Retry(ctx context.Context, warning string, attempt func() error, report func(done bool, trouble string)) {
	for warned := false; ; warned = true {
		err := attempt()
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			report(true, "")
			return
		case !warned:
			h.Log.Warn(warning, zap.Error(err))
		}
		report(false, Trouble(err.Error()))
		wakeup.Sleep(ctx, retryPause)
	}
}

// A Sweep is an agent's pass over the keys of some servers.
type Sweep struct {
	ID string
	// Table starts the sweep over when it changes, since a Cluster may have moved keys past the scan.
	Table *routing.Table
	Work  func(ctx context.Context)
}

// A SweepRunner runs the sweep that the newest plan calls for, once the last has stopped.
type SweepRunner struct {
	woken wakeup.Signal

	mu      sync.Mutex
	sweep   Sweep
	cancel  context.CancelFunc // ends the work that is running
	stopped chan struct{}      // closes once that has ended; nil if there is none
}

// NewSweepRunner returns one that waits for its first sweep.
func NewSweepRunner() *SweepRunner { return &SweepRunner{woken: wakeup.New(), cancel: func() {}} }

// Assign replaces the sweep, unless it has the same ID and Table. It does not block.
// stopped, unless nil, closes once the work that is now running has ended.
func (r *SweepRunner) Assign(next Sweep) (stopped <-chan struct{}) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if next.ID != r.sweep.ID || next.Table != r.sweep.Table {
		r.sweep = next
		r.cancel()
		r.woken.Send()
	}
	return r.stopped
}

// Run is for Agent.Run.
func (r *SweepRunner) Run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.woken:
		}
		work, cancel := context.WithCancel(ctx)
		r.mu.Lock()
		sweep := r.sweep
		r.cancel, r.stopped = cancel, make(chan struct{})
		r.mu.Unlock()
		sweep.Work(work)
		cancel()
		r.mu.Lock()
		close(r.stopped)
		r.stopped = nil
		r.mu.Unlock()
	}
}
