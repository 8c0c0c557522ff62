package admin

import (
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
)

// A Load is the counters of a pool or a server, as /metrics has them.
type Load struct {
	Requests float64 `json:"requests"`
	Hits     float64 `json:"hits"`
	Misses   float64 `json:"misses"`
	Errors   float64 `json:"errors"`
	// Timed requests took Seconds in all.
	Timed   float64 `json:"timed"`
	Seconds float64 `json:"seconds"`

	BreakerOpen bool `json:"breaker_open,omitempty"`
}

// A PoolLoad is a pool's counters, and its servers'.
type PoolLoad struct {
	Load
	Servers map[string]*Load `json:"servers"` // a replica's name is its address
	// Counted has the counters of the terms, by their metrics.
	Counted map[string]float64 `json:"counted"`
}

// LoadsOf reads the data path's metrics, so the page and Prometheus cannot disagree.
func LoadsOf(families []*dto.MetricFamily) map[string]*PoolLoad {
	pools := map[string]*PoolLoad{}
	for _, family := range families {
		name := strings.TrimPrefix(strings.TrimPrefix(family.GetName(), "cacheproxy_"), "server_")
		isTerm := slices.ContainsFunc(terms, func(t Term) bool { return t.Metric == name })
		for _, series := range family.GetMetric() {
			if pool, l := loadFor(pools, series); l != nil && isTerm {
				pool.Counted[name] += series.GetCounter().GetValue()
			} else if l != nil {
				l.add(name, series)
			}
		}
	}
	return pools
}

// loadFor returns nils for a series of no pool.
func loadFor(pools map[string]*PoolLoad, series *dto.Metric) (*PoolLoad, *Load) {
	var pool, server string
	for _, label := range series.GetLabel() {
		switch label.GetName() {
		case "pool":
			pool = label.GetValue()
		case "server":
			server = label.GetValue()
		}
	}
	if pool == "" {
		return nil, nil
	}
	if pools[pool] == nil {
		pools[pool] = &PoolLoad{Servers: map[string]*Load{}, Counted: map[string]float64{}}
	}
	p := pools[pool]
	if server == "" {
		return p, &p.Load
	}
	if p.Servers[server] == nil {
		p.Servers[server] = &Load{}
	}
	return p, p.Servers[server]
}

func (l *Load) add(name string, series *dto.Metric) {
	switch count := series.GetCounter().GetValue(); name {
	case "requests_total":
		l.Requests += count
	case "hits_total":
		l.Hits += count
	case "misses_total":
		l.Misses += count
	case "errors_total":
		l.Errors += count
	case "request_duration_seconds", "latency_seconds":
		l.Timed, l.Seconds = float64(series.GetHistogram().GetSampleCount()), series.GetHistogram().GetSampleSum()
	case "breaker_open":
		l.BreakerOpen = series.GetGauge().GetValue() > 0
	}
}
