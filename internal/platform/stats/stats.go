// Package stats carries the event loops' counters to Prometheus. A loop counts
// in plain integers that only it touches; a scrape visits each loop in turn and
// adds them up on a Sheet.
package stats

import (
	"math/bits"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const maxLabels = 4

// Metric describes a family of series.
type Metric struct {
	desc      *prometheus.Desc
	valueType prometheus.ValueType
	labels    int
	ofPool    bool // its first label is a pool
}

// Counter describes a counter; name goes after the prefix "cacheproxy_".
func Counter(name, help string, labels ...string) *Metric {
	return describe(prometheus.CounterValue, name, help, labels)
}

// Gauge describes a gauge.
func Gauge(name, help string, labels ...string) *Metric {
	return describe(prometheus.GaugeValue, name, help, labels)
}

// Durations describes a histogram of seconds.
func Durations(name, help string, labels ...string) *Metric {
	return describe(prometheus.UntypedValue, name, help, labels)
}

func describe(valueType prometheus.ValueType, name, help string, labels []string) *Metric {
	return &Metric{prometheus.NewDesc("cacheproxy_"+name, help, labels, nil), valueType, len(labels), len(labels) > 0 && labels[0] == "pool"}
}

type series struct {
	metric *Metric
	labels [maxLabels]string
}

func (s *Sheet) series(m *Metric, labels []string) series {
	key := series{metric: m}
	if copy(key.labels[:], labels); m.ofPool && s.PoolLabel != nil {
		key.labels[0] = s.PoolLabel(key.labels[0])
	}
	return key
}

// Sheet is one scrape's totals. A series exists only while something reports
// it, so those of a removed server go away.
type Sheet struct {
	// PoolLabel, if set, gives the label under which a pool's figures are added up.
	PoolLabel func(pool string) string

	values     map[series]float64
	histograms map[series]*Histogram
}

// NewSheet returns an empty sheet.
func NewSheet() *Sheet {
	return &Sheet{values: map[series]float64{}, histograms: map[series]*Histogram{}}
}

// Add adds to a counter or gauge.
func (s *Sheet) Add(metric *Metric, value float64, labels ...string) {
	s.values[s.series(metric, labels)] += value
}

// AddHistogram adds a histogram's observations to a series.
func (s *Sheet) AddHistogram(metric *Metric, h *Histogram, labels ...string) {
	key := s.series(metric, labels)
	total := s.histograms[key]
	if total == nil {
		total = &Histogram{}
		s.histograms[key] = total
	}
	for i, n := range h.counts {
		total.counts[i] += n
	}
	total.sum += h.sum
}

// Collect hands every series to Prometheus.
func (s *Sheet) Collect(out chan<- prometheus.Metric) {
	for key, value := range s.values {
		out <- prometheus.MustNewConstMetric(key.metric.desc, key.metric.valueType, value, key.labels[:key.metric.labels]...)
	}
	for key, h := range s.histograms {
		count, buckets := h.cumulative()
		out <- prometheus.MustNewConstHistogram(key.metric.desc, count, h.sum.Seconds(), buckets, key.labels[:key.metric.labels]...)
	}
}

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
