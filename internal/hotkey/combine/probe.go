package combine

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// While a server has write-hot keys, it is asked again after recheck if it can be
	// reconfigured. An answer serves until the next has come, unless it is older than lapse.
	recheck = 100 * time.Millisecond
	lapse   = 500 * time.Millisecond
)

// A serverLimit is what one server's replies to protocol.Merger's probes allow.
type serverLimit struct {
	largest    int // request that may be combined
	answered   bool
	refusals   int // how many of the ways to ask it has refused
	connection uint64
	askedAt    time.Duration
	waiting    int // for so many answers
}

// largest returns the size of the largest request that may be combined for a server.
func (c *combiner) largest(owner int) int {
	if c.servers == nil {
		c.servers = make([]stage.Server, len(c.limits))
	}
	if c.servers[owner] == nil {
		c.servers[owner] = c.env.Server(c.pool, owner)
	}
	t, server := c.limits[owner], c.servers[owner]
	if t.waiting > 0 {
		return t.largest
	}
	age := c.loop.Now() - t.askedAt
	if connection := server.Connection(); connection != t.connection { // it may be another process
		*t = serverLimit{connection: connection, askedAt: t.askedAt}
	}
	if (age >= recheck || t.askedAt == 0) && (c.semantics.Reconfigures || !t.answered) {
		if age >= lapse {
			t.largest = 0
		}
		c.ask(t, server)
	}
	return t.largest
}

func (c *combiner) ask(t *serverLimit, server stage.Server) {
	ways := c.merger.Probes()
	if t.askedAt = c.loop.Now(); t.refusals == len(ways) || !server.Available() {
		t.largest = 0
		return
	}
	probes := ways[t.refusals]
	t.waiting = len(probes)
	largest, answered, refused := maxRequestSize, true, false
	hear := func(probe protocol.Probe, result stage.Result) {
		if result.Err != nil || result.Failed {
			largest, answered, refused = 0, false, refused || result.Failed && isRefusal(result.Reply)
		} else {
			largest = min(largest, probe.Largest(result.Reply))
		}
		if t.waiting--; t.waiting > 0 {
			return
		}
		if t.largest, t.answered = largest, answered; refused {
			t.refusals++
		}
	}
	for _, probe := range probes {
		server.Send(stage.Client{}, probe.Wire, probe.Shape, func(result stage.Result) { hear(probe, result) })
	}
}

// isRefusal tells a command that is unknown or denied from a server that is busy for now.
func isRefusal(reply []byte) bool { return protocol.HasAnyPrefix(reply, "-ERR", "-NOPERM", "ERROR") }
