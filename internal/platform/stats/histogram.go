// Package stats carries the event loops' counters to Prometheus. A loop counts
// in plain integers that only it touches; a scrape visits each loop in turn and
// adds them up on a Sheet.
package stats

import (
	"math/bits"
	"time"
)

const (
	firstBound = 62500 * time.Nanosecond // doubles to 1 ms, and on to 8.192 s
	bounds     = 18
)

// Histogram counts durations in buckets that double in width.
type Histogram struct {
	counts [bounds + 1]uint64 // the last is for all that is longer
	sum    time.Duration
}

// Observe counts one duration, which must not be negative.
func (h *Histogram) Observe(d time.Duration) {
	h.counts[min(bits.Len64(uint64(d/firstBound)), bounds)]++
	h.sum += d
}

// cumulative returns the histogram in Prometheus's terms.
func (h *Histogram) cumulative() (count uint64, buckets map[float64]uint64) {
	buckets = make(map[float64]uint64, bounds)
	for i, n := range h.counts[:bounds] {
		count += n
		buckets[(firstBound << i).Seconds()] = count
	}
	return count + h.counts[bounds], buckets
}
