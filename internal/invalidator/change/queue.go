package change

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// The reader waits while the queue holds so many keys or marks, or so many bytes.
const (
	maxQueued      = 4096
	maxQueuedBytes = 4 << 20
)

// A Batch is a stretch of the log. It may begin or end inside a transaction.
type Batch[M any] struct {
	Keys [][]byte
	Gaps Gaps
	Rows int
	// Causes are the transactions that Keys and Gaps come from. Oldest is when the
	// first of them committed.
	Causes []M
	Oldest time.Time
	// Ended are those of which no more is to come, whether or not they had keys.
	Ended []M
}

// Gap notes a gap in a table.
func (b *Batch[M]) Gap(table *Table, cause string) { b.OpenGaps().Add(table.String(), cause) }

// OpenGaps returns Gaps, ready to be added to.
func (b *Batch[M]) OpenGaps() Gaps {
	if b.Gaps == nil {
		b.Gaps = Gaps{}
	}
	return b.Gaps
}

// Size is the bytes of some keys.
func Size(keys [][]byte) (bytes int) {
	for _, key := range keys {
		bytes += len(key)
	}
	return bytes
}

// A Queue joins what one goroutine puts until another takes it. So a lone change
// leaves at once, and batches grow with the load.
type Queue[M any] struct {
	filled, emptied wakeup.Signal

	mu      sync.Mutex
	waiting Batch[M]
	bytes   int
}

// NewQueue returns an empty queue.
func NewQueue[M any]() *Queue[M] { return &Queue[M]{filled: wakeup.New(), emptied: wakeup.New()} }

// Put moves what a batch has of one transaction to the queue, and then waits until
// there is room for more.
func (q *Queue[M]) Put(ctx context.Context, b *Batch[M], cause M, committed time.Time) error {
	q.mu.Lock()
	w := &q.waiting
	if len(b.Keys) > 0 || len(b.Gaps) > 0 {
		if w.Causes = append(w.Causes, cause); w.Oldest.IsZero() {
			w.Oldest = committed
		}
	}
	if len(b.Gaps) > 0 {
		maps.Copy(w.OpenGaps(), b.Gaps)
	}
	w.Keys, w.Ended, w.Rows = append(w.Keys, b.Keys...), append(w.Ended, b.Ended...), w.Rows+b.Rows
	q.bytes += Size(b.Keys)
	q.mu.Unlock()
	clear(b.Keys)
	*b = Batch[M]{Keys: b.Keys[:0], Ended: b.Ended[:0]}
	q.filled.Send()
	for q.full() {
		select {
		case <-q.emptied:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (q *Queue[M]) full() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	w := &q.waiting
	return max(len(w.Keys), len(w.Causes), len(w.Ended)) >= maxQueued || q.bytes >= maxQueuedBytes
}

// Filled is ready when there may be something to take.
func (q *Queue[M]) Filled() <-chan struct{} { return q.filled }

// Take empties the queue.
func (q *Queue[M]) Take() (b Batch[M]) {
	q.mu.Lock()
	defer q.mu.Unlock()
	b, q.waiting, q.bytes = q.waiting, b, 0
	q.emptied.Send()
	return b
}
