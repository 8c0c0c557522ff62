package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/stats"
)

var (
	routingRevision = describe("routing_revision", "Revision of the routing document in force; 0 before the first.")
	routingRejected = describe("routing_rejected", "1 while the newest routing document is rejected or missing.")
	planNumber      = describe("plan_number", "Number of the plan in force.")
	leading         = describe("leader", "1 on the proxy that leads the fleet.")
	detached        = describe("detached", "1 while the fleet may be changing plans without this proxy.")
	etcdContactAge  = describe("etcd_contact_age_seconds", "Time since etcd last answered.")

	hotKeys      = stats.Gauge("hotkeys", "Hot and pinned keys in the plan in force.", "pool")
	hotKeyCopies = stats.Gauge("hotkey_copies", "Copies of hot keys that are being read.", "pool")
	promotions   = stats.Counter("hotkey_promotions_total", "Times a key began to be read from copies.", "pool")
	demotions    = stats.Counter("hotkey_demotions_total", "Times a key ceased to be read from copies.", "pool")
)

func describe(name, help string) *prometheus.Desc {
	return prometheus.NewDesc("cacheproxy_"+name, help, nil, nil)
}

// fleetCollector reports from memory, so a scrape never waits for etcd.
type fleetCollector struct{ fleet Fleet }

func (c fleetCollector) Describe(out chan<- *prometheus.Desc) {
	prometheus.DescribeByCollect(c, out)
}

func (c fleetCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(desc *prometheus.Desc, value float64) {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value)
	}
	flag := func(desc *prometheus.Desc, on bool) {
		if on {
			gauge(desc, 1)
		} else {
			gauge(desc, 0)
		}
	}
	state := c.fleet.State()
	status := localStatus(state)
	gauge(routingRevision, float64(status.RoutingRevision))
	gauge(planNumber, float64(status.Plan.Number))
	flag(routingRejected, status.RoutingError != "")
	flag(leading, state.Leading)
	flag(detached, state.Detached)
	if !state.LastContact.IsZero() {
		gauge(etcdContactAge, time.Since(state.LastContact).Seconds())
	}
	if state.View != nil {
		hotKeySheet(state).Collect(out)
	}
}

func hotKeySheet(state fleet.State) *stats.Sheet {
	sheet := stats.NewSheet()
	for pool, turnover := range state.Turnover {
		sheet.Add(promotions, float64(turnover.Promotions), pool)
		sheet.Add(demotions, float64(turnover.Demotions), pool)
		sheet.Add(hotKeys, 0, pool)
		sheet.Add(hotKeyCopies, 0, pool)
	}
	for _, key := range state.View.Plan.HotKeys {
		sheet.Add(hotKeys, 1, key.Pool)
		sheet.Add(hotKeyCopies, float64(len(key.ActiveServers())), key.Pool)
	}
	return sheet
}
