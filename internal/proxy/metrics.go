package proxy

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
)

var (
	requestsMetric       = stats.Counter("requests_total", "Client requests, including those the proxy answers itself.", "pool")
	hitsMetric           = stats.Counter("hits_total", "Values that clients asked for and got.", "pool")
	missesMetric         = stats.Counter("misses_total", "Values that clients asked for and that do not exist.", "pool")
	failedAsMissesMetric = stats.Counter("failed_reads_as_misses_total", "Values reported missing because their server failed, under on_read_error: miss.", "pool")
	localMetric          = stats.Counter("local_requests_total", "Client requests that the proxy answered or refused at once, with no server.", "pool")
	extraPartsMetric     = stats.Counter("extra_parts_total", "Parts of split commands, beyond the first of each.", "pool")
	redirectsMetric      = stats.Counter("cluster_redirects_total", "MOVED, ASK and TRYAGAIN replies that the proxy followed.", "pool")
	mirroredMetric       = stats.Counter("mirror_requests_total", "Requests sent to a pool's mirror.", "pool")
	mirrorDropsMetric    = stats.Counter("mirror_dropped_total", "Requests not mirrored, because the mirror was down or behind, or had their keys on several servers.", "pool")
	errorsMetric         = stats.Counter("errors_total", "Client requests that failed; \"reply\" is a server's own error, \"rejected\" the proxy's refusal.", "pool", "reason")
	durationMetric       = stats.Durations("request_duration_seconds", "Time from reading a routed request until its reply is ready.", "pool")
	queueTimeMetric      = stats.Durations("queue_duration_seconds", "Time spent waiting in the proxy, by the requests that had to wait.", "pool")

	clientsMetric    = stats.Gauge("client_connections", "Open client connections.")
	privateMetric    = stats.Gauge("private_connections", "Server connections kept for one client's blocking commands, WATCH, subscriptions or tracking.")
	acceptedMetric   = stats.Counter("client_connections_total", "Client connections accepted.")
	turnedAwayMetric = stats.Counter("client_connections_refused_total", "Client connections refused for being over the limit.")
	closesMetric     = stats.Counter("client_connections_dropped_total", "Client connections that the proxy closed.", "reason")
	bufferedMetric   = stats.Gauge("buffer_bytes", "Memory holding requests and replies.")
)

type closeReason uint8

const (
	closedBadInput closeReason = iota
	closedStalled
	closedForMemory
	closedForServer
	closeReasons
)

var closeReasonLabels = [closeReasons]string{"protocol", "stalled", "memory", "server"}

type poolCounters struct {
	requests, hits, misses           uint64
	rejected, errorReplies           uint64
	redirects, mirrored, mirrorDrops uint64
	local, extraParts                uint64
	failedAsMisses                   uint64
	failures                         [pool.Failures]uint64
	duration, queueTime              stats.Histogram
	untilSample                      int // keys to let pass before the next is sampled
}

func (c *poolCounters) countLocal(rejected bool) {
	c.local++
	c.countUnrouted(rejected)
}

// countUnrouted is also for a slow command, which may have asked servers.
func (c *poolCounters) countUnrouted(rejected bool) {
	c.requests++
	if rejected {
		c.rejected++
	}
}

func (c *poolCounters) countRouted(r *request, took time.Duration) {
	c.requests++
	c.duration.Observe(took)
	if r.failure != nil {
		c.failures[r.failure.Failure]++
	} else if r.failed {
		c.errorReplies++
	}
}

func (c *poolCounters) report(sheet *stats.Sheet, name string) {
	sheet.Add(requestsMetric, float64(c.requests), name)
	sheet.Add(hitsMetric, float64(c.hits), name)
	sheet.Add(missesMetric, float64(c.misses), name)
	sheet.Add(failedAsMissesMetric, float64(c.failedAsMisses), name)
	sheet.Add(localMetric, float64(c.local), name)
	sheet.Add(extraPartsMetric, float64(c.extraParts), name)
	sheet.Add(redirectsMetric, float64(c.redirects), name)
	sheet.Add(mirroredMetric, float64(c.mirrored), name)
	sheet.Add(mirrorDropsMetric, float64(c.mirrorDrops), name)
	sheet.Add(errorsMetric, float64(c.rejected), name, "rejected")
	sheet.Add(errorsMetric, float64(c.errorReplies), name, "reply")
	for failure, count := range c.failures {
		sheet.Add(errorsMetric, float64(count), name, pool.Failure(failure).String())
	}
	sheet.AddHistogram(durationMetric, &c.duration, name)
	sheet.AddHistogram(queueTimeMetric, &c.queueTime, name)
}

func (w *worker) report(sheet *stats.Sheet, requests serverCounts) {
	if w.routes != nil {
		sheet.PoolLabel = w.routes.view.Table.DeclaredName
	}
	sheet.Add(bufferedMetric, float64(w.loop.Arena.InUse()))
	for reason, count := range w.closes {
		sheet.Add(closesMetric, float64(count), closeReasonLabels[reason])
	}
	for target, backend := range w.backends {
		backend.Report(sheet)
		target.RESP3 = false // the same server
		requests[target.First()] += backend.Requests()
	}
	for _, feature := range w.features {
		feature.Report(sheet)
	}
	if w.routes != nil {
		for name, bound := range w.routes.byName {
			bound.stats.report(sheet, name)
		}
	}
}

// Collector gives Prometheus the data path's metrics.
func (p *Proxy) Collector() prometheus.Collector { return collector{p, &skewMeter{}, &stats.Ratchet{}} }

type collector struct {
	proxy   *Proxy
	skew    *skewMeter
	ratchet *stats.Ratchet
}

// Describe lists nothing, because the series follow the routing table.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	p, sheet := c.proxy, stats.NewSheet()
	sheet.Add(clientsMetric, float64(p.clients.Load()))
	sheet.Add(privateMetric, float64(p.private.Load()))
	sheet.Add(acceptedMetric, float64(p.accepted.Load()))
	sheet.Add(turnedAwayMetric, float64(p.turnedAway.Load()))
	requests := serverCounts{}
	c.ratchet.Fill(sheet, func() {
		for _, w := range p.workers {
			w.loop.Call(func() { w.report(sheet, requests) })
		}
	})
	c.skew.report(sheet, requests)
	sheet.Collect(out)
}

var skewMetric = stats.Gauge("load_skew", "Recent requests to a pool's busiest server over the mean for its servers; 1 is even, or idle.", "pool")

// skewWindow is the least time that the skew covers.
const skewWindow = 5 * time.Second

type serverCounts map[pool.Target]uint64

// A skewMeter compares each scrape with an earlier one, so the loops do nothing
// for it in between. The first scrapes cover the time since the start.
type skewMeter struct {
	mu           sync.Mutex
	older, newer serverCounts
	newerAt      time.Time
}

func (m *skewMeter) report(sheet *stats.Sheet, counts serverCounts) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(m.newerAt) >= skewWindow {
		m.older, m.newer, m.newerAt = m.newer, counts, time.Now()
	}
	type spread struct{ busiest, sum, servers float64 }
	pools := map[string]spread{}
	for target, count := range counts {
		if before := m.older[target]; before <= count { // else it left the table and came back
			count -= before
		}
		s := pools[target.Pool]
		pools[target.Pool] = spread{max(s.busiest, float64(count)), s.sum + float64(count), s.servers + 1}
	}
	for name, s := range pools {
		sheet.Add(skewMetric, max(1, s.busiest*s.servers/max(s.sum, 1)), name)
	}
}
