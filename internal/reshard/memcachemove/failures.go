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

// Doubts turns a proxy's failed fills into its plan.FillFailure. The zero value is ready.
type Doubts struct {
	mu          sync.Mutex
	report      func(plan.FillFailure)
	failure     plan.FillFailure
	first, last time.Time
}

// ReportTo has report, which must not block, called with each change.
func (d *Doubts) ReportTo(report func(plan.FillFailure)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.report = report
	d.set(d.failure)
}

// Note takes in a failed fill.
func (d *Doubts) Note(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.last = time.Now()
	if d.failure.Cause == "" {
		d.first = d.last
		d.set(plan.FillFailure{Cause: cause.Error()})
		time.AfterFunc(plan.PlaceholderLife, d.expire)
	}
	if !d.failure.Final && (lacksRoom(cause) || d.last.Sub(d.first) >= patience) {
		d.set(plan.FillFailure{Cause: cause.Error(), Final: true})
	}
}

func lacksRoom(err error) bool {
	return errors.Is(err, store.ErrNoMemory) || errors.Is(err, store.ErrTooLarge)
}

func (d *Doubts) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if left := plan.PlaceholderLife - time.Since(d.last); left > 0 {
		time.AfterFunc(left, d.expire)
	} else {
		d.set(plan.FillFailure{})
	}
}

func (d *Doubts) set(failure plan.FillFailure) {
	if d.failure = failure; d.report != nil {
		d.report(failure)
	}
}
