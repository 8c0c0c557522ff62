package memcachemove

import (
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// patience is how long fills may keep failing before the edit is rejected.
const patience = 10 * time.Second

// FillFailures turns a proxy's failed fills into its plan.FillFailure.
type FillFailures struct {
	// Report is called with each change, and must not block.
	Report func(plan.FillFailure)

	mu          sync.Mutex
	failure     plan.FillFailure
	first, last time.Time
}

// Note takes in a failed fill.
func (f *FillFailures) Note(cause error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.last = time.Now()
	if f.failure.Cause == "" {
		f.first = f.last
		f.set(plan.FillFailure{Cause: cause.Error()})
		time.AfterFunc(plan.PlaceholderLife, f.expire)
	}
	if !f.failure.Final && (lacksRoom(cause) || f.last.Sub(f.first) >= patience) {
		f.set(plan.FillFailure{Cause: cause.Error(), Final: true})
	}
}

func lacksRoom(err error) bool {
	return errors.Is(err, store.ErrNoMemory) || errors.Is(err, store.ErrTooLarge)
}

func (f *FillFailures) expire() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if left := plan.PlaceholderLife - time.Since(f.last); left > 0 {
		time.AfterFunc(left, f.expire)
	} else {
		f.set(plan.FillFailure{})
	}
}

func (f *FillFailures) set(failure plan.FillFailure) {
	f.failure = failure
	f.Report(failure)
}
