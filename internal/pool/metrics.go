package pool

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
)

var (
	requestsMetric    = stats.Counter("server_requests_total", "Requests for a server; a split command counts once for each part.", "pool", "server")
	hitsMetric        = stats.Counter("server_hits_total", "Values that a server found.", "pool", "server")
	missesMetric      = stats.Counter("server_misses_total", "Values that a server did not find.", "pool", "server")
	errorsMetric      = stats.Counter("server_errors_total", "Requests for a server that failed; the reason \"reply\" is the server's own error reply.", "pool", "server", "reason")
	latencyMetric     = stats.Durations("server_latency_seconds", "Time from sending a request to a server until its reply.", "pool", "server")
	connectionsMetric = stats.Gauge("server_connections", "Open connections to a server.", "pool", "server")
	connectsMetric    = stats.Counter("server_connects_total", "Connections made to a server.", "pool", "server")
)

type counters struct {
	requests, hits, misses uint64
	errorReplies, connects uint64
	failures               [Failures]uint64
	latency                stats.Histogram
}

// isInternal reports whether the call is the backend's own, which no counter shows.
func (c *Call) isInternal() bool {
	_, own := c.To.(*roleCheck)
	return own
}

func (c *counters) countFailure(call *Call, err *Error) {
	if !call.isInternal() {
		c.failures[err.Failure]++
	}
}

func (c *counters) countReply(call *Call, latency time.Duration) {
	if call.isInternal() {
		return
	}
	c.latency.Observe(latency)
	switch exchange := &call.Exchange; {
	case exchange.Failed:
		c.errorReplies++
	case call.Lookup:
		c.hits += uint64(exchange.Hits)
		c.misses += uint64(exchange.Misses)
	}
}

// Requests counts all that were for this backend.
func (b *Backend) Requests() uint64 { return b.stats.requests }

// Report adds the backend's counters to a scrape.
func (b *Backend) Report(sheet *stats.Sheet) {
	pool, server, c := b.target.Pool, b.target.Server, b.stats
	sheet.Add(requestsMetric, float64(c.requests), pool, server)
	sheet.Add(hitsMetric, float64(c.hits), pool, server)
	sheet.Add(missesMetric, float64(c.misses), pool, server)
	sheet.Add(errorsMetric, float64(c.errorReplies), pool, server, "reply")
	for failure, count := range c.failures {
		sheet.Add(errorsMetric, float64(count), pool, server, Failure(failure).String())
	}
	sheet.AddHistogram(latencyMetric, &c.latency, pool, server)
	sheet.Add(connectsMetric, float64(c.connects), pool, server)
	connections := 0.0
	if b.link != nil {
		connections = 1
	}
	sheet.Add(connectionsMetric, connections, pool, server)
}

const (
	loadHalfLife = 500 * time.Millisecond
	// bytesPerLoad is the size of reply that costs a server about as much as a
	// small request does.
	bytesPerLoad = 4 << 10
)

// load counts recent work. It decays only when read, so keeping it costs one add.
type load struct {
	amount  uint64
	decayed time.Duration // the half-life in which it was last read
}

// Load grows with the requests and reply bytes of the last second or so.
func (b *Backend) Load() uint64 {
	period := b.loop.Now() / loadHalfLife
	b.load.amount >>= period - b.load.decayed
	b.load.decayed = period
	return b.load.amount
}

// Backlog is how many calls wait for a reply, and how many bytes to be written.
func (b *Backend) Backlog() (calls, bytes int) {
	calls, bytes = b.waiting.length, b.unsent.Len()
	if l := b.link; l != nil {
		calls, bytes = calls+l.calls.length+l.abandoned.length, bytes+l.conn.Out.Len()
	}
	return calls, bytes
}
