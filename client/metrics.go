package client

import (
	"fmt"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
)

// metrics are a member's in the program's registry. Their series follow the routing
// document, so they cannot be described beforehand, and a registry can neither remove such
// a collector nor find that it has two. So it falls silent instead, and info claims its place.
type metrics struct {
	registerer prometheus.Registerer
	info       prometheus.Collector
	shown      atomic.Pointer[prometheus.Collector]
}

func register(registerer prometheus.Registerer, id string) (*metrics, error) {
	m := &metrics{registerer: registerer}
	if registerer == nil {
		return m, nil
	}
	info := prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "cacheproxy_member_info", Help: "1, with the member's ID in the fleet."}, []string{"id"})
	info.WithLabelValues(id).Set(1)
	m.info = info
	err := registerer.Register(info)
	if err == nil {
		if err = registerer.Register(m); err != nil {
			m.unregister()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("Config.Registerer, which needs other labels for each member: %w", err)
	}
	return m, nil
}

func (m *metrics) show(collector prometheus.Collector) { m.shown.Store(&collector) }

func (m *metrics) unregister() {
	if m.shown.Store(nil); m.registerer != nil {
		m.registerer.Unregister(m.info)
	}
}

func (*metrics) Describe(chan<- *prometheus.Desc) {}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	if shown := m.shown.Load(); shown != nil {
		(*shown).Collect(out)
	}
}
