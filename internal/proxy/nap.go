package proxy

import "time"

const (
	// With this many clients waiting on backends, a pause of napTime lets more
	// requests share each send, and costs less time than the sends it saves.
	napClients = 10
	napTime    = 70 * time.Microsecond
	// napEvents is the size of an iteration that is batched well enough already.
	napEvents = 40
	// crowdMemory is long enough that a hiccup at light load starts no naps,
	// which would only delay its backlog.
	crowdMemory = 10 * time.Millisecond
)

// crowd is a moving average of how many clients wait on backends.
type crowd struct {
	mean   float64
	latest int
	at     time.Duration
}

// nap says how long to pause after an iteration that leaves waiting clients.
func (c *crowd) nap(now time.Duration, waiting, events int) time.Duration {
	share := min(float64(now-c.at)/float64(crowdMemory), 1)
	c.mean += share * (float64(c.latest) - c.mean)
	c.latest, c.at = waiting, now
	if c.mean >= napClients && events > 0 && events < napEvents {
		return napTime
	}
	return 0
}
