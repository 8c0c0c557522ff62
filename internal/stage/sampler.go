package stage

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Sampling belongs to one event loop. For each plan it gives each pool's
// Sampler, or nil if the pool is not sampled.
type Sampling func(pool *routing.Pool) Sampler

// A Sampler sees some of the keys that clients ask a pool for. It is on the
// request path, so it takes no shared lock and allocates nothing.
type Sampler interface {
	// Sample notes one use of a key, and says how many to skip before the next.
	Sample(now time.Duration, key []byte, write bool) (ticket uint64, skip int)
	// Weigh adds the size of the reply to the sampled read with that ticket.
	Weigh(ticket uint64, bytes int)
}
