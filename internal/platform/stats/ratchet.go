package stats

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"
)

// A Ratchet keeps counters from falling when a part of their sum goes, as a pool's
// database may. Prometheus would take that for a restart, and the rest for a burst.
// It remembers only the series of the last scrape.
type Ratchet struct {
	mu         sync.Mutex
	values     map[series]notch[float64]
	histograms map[series]notch[Histogram]
}

// A notch has a series as it was last counted, and as it was shown.
type notch[T any] struct{ counted, shown T }

// Fill has count fill a sheet, one scrape at a time, and then makes up for what has gone.
func (r *Ratchet) Fill(sheet *Sheet, count func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	count()
	values, histograms := map[series]notch[float64]{}, map[series]notch[Histogram]{}
	for key, counted := range sheet.values {
		if last := r.values[key]; key.metric.valueType == prometheus.CounterValue {
			sheet.values[key] = last.shown + growth(last.counted, counted)
			values[key] = notch[float64]{counted, sheet.values[key]}
		}
	}
	for key, h := range sheet.histograms {
		last, counted := r.histograms[key], *h
		for i, n := range counted.counts {
			h.counts[i] = last.shown.counts[i] + growth(last.counted.counts[i], n)
		}
		h.sum = last.shown.sum + growth(last.counted.sum, counted.sum)
		histograms[key] = notch[Histogram]{counted, *h}
	}
	r.values, r.histograms = values, histograms
}

func growth[N ~int64 | uint64 | float64](from, to N) N { return max(from, to) - from }
