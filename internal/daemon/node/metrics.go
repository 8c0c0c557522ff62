package node

import (
	"cmp"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

var (
	routingRevision = stats.Gauge("routing_revision", "Revision of the routing document in force; 0 before the first.")
	routingRejected = stats.Gauge("routing_rejected", "1 while the newest routing document is rejected or missing.")
	planNumber      = stats.Gauge("plan_number", "Number of the plan in force.")
	leading         = stats.Gauge("leader", "1 on the proxy that leads the fleet.")
	detached        = stats.Gauge("detached", "1 while the fleet may be changing plans without this proxy.")
	etcdContactAge  = stats.Gauge("etcd_contact_age_seconds", "Time since etcd last answered; absent with a routing file.")
	resharding      = stats.Gauge("resharding", "1 while a reshard is under way.")

	discoveryHeld    = stats.Gauge("discovery_held", "1 on the leader while an answer from DNS would drop over half of a pool, and waits for an operator.", "pool")
	discoveryFailing = stats.Gauge("discovery_failing", "1 on the leader while a pool does not follow DNS for another cause, such as a failed look-up.", "pool")
)

// Collector returns the metrics of the data path, the features and the node's part in
// the fleet. They come from memory, so a scrape never waits for etcd.
func (n *Node) Collector() prometheus.Collector { return collector{n.Proxy.Collector(), n} }

type collector struct {
	prometheus.Collector
	node *Node
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	c.Collector.Collect(out)
	sheet := stats.NewSheet()
	collectState(sheet, c.node.Fleet.State())
	if view := c.node.View(); view != nil {
		sheet.PoolLabel = view.Table.DeclaredName
	}
	for _, a := range c.node.path.agents {
		if a.Metrics != nil {
			a.Metrics(sheet)
		}
	}
	sheet.Collect(out)
}

func collectState(sheet *stats.Sheet, state fleet.State) {
	flag := func(metric *stats.Metric, on bool) {
		if on {
			sheet.Add(metric, 1)
		} else {
			sheet.Add(metric, 0)
		}
	}
	var revision int64
	if state.View != nil {
		revision = state.View.Plan.Routing.Revision
	}
	p := cmp.Or(state.Plan, &plan.Plan{})
	sheet.Add(routingRevision, float64(revision))
	sheet.Add(planNumber, float64(p.Generation.Number))
	flag(routingRejected, state.Fault != "" || p.Rejection != nil)
	flag(leading, state.Leading)
	flag(detached, state.Detached)
	flag(resharding, p.Reshard != nil)
	if !state.LastContact.IsZero() {
		sheet.Add(etcdContactAge, time.Since(state.LastContact).Seconds())
	}
	collectDiscovery(sheet, state.Discovery)
}

func collectDiscovery(sheet *stats.Sheet, reports []plan.DiscoveryReport) {
	for _, r := range reports {
		var held, failing float64
		if r.Held != "" {
			held = 1
		} else if r.Problem != "" {
			failing = 1
		}
		sheet.Add(discoveryHeld, held, r.Pool)
		sheet.Add(discoveryFailing, failing, r.Pool)
	}
}
