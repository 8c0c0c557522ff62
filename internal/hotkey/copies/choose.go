package copies

import (
	"math"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// maxChoices is how many copies one read compares.
	maxChoices = 16
	// failurePause is how long a server that failed gets no reads of copies.
	failurePause = 2 * time.Second
)

// host is a server that may hold copies.
type host struct {
	stage.Server
	*health
	place  routing.Place
	remote bool // in another zone of a replicated pool that has the proxy's too
}

// health keeps reads away from a server that failed, until a pause has passed
// and it has answered a probe. So no client waits to find out that it still hangs.
type health struct {
	suspect bool
	probing bool
	probeAt time.Duration
}

func (h *health) avoid(until time.Duration) {
	h.suspect, h.probeAt = true, max(h.probeAt, until)
}

// nearestHolder returns the server that the stages below would read a key from.
func (s *holder) nearestHolder(key []byte) *host {
	holders := s.pool.Holders(nil, key)
	return &s.hosts[holders[max(slices.IndexFunc(holders, func(i int) bool { return !s.hosts[i].remote }), 0)]]
}

// choose returns the least loaded place to read a key from, or nil for its owner.
func (key *hotKey) choose() *replica {
	var best *replica
	least, owner, staysInZone := uint64(math.MaxUint64), key.owner, false
	if owner.Available() {
		least, staysInZone = owner.Load(), !owner.remote
	}
	key.turn = (key.turn + 1) % len(key.active)
	at := key.turn
	for range min(len(key.active), maxChoices) {
		c := key.active[at]
		if at++; at == len(key.active) {
			at = 0
		}
		switch h := c.host; {
		case c.filling || c.stuck || h == owner || h.remote && staysInZone || !h.Available():
		case h.suspect:
			key.probe(h)
		default:
			if load := h.Load(); load < least {
				best, least = c, load
			}
		}
	}
	return best
}

func (s *holder) probe(h *host) {
	if h.probing || s.env.Now() < h.probeAt {
		return
	}
	h.probing = true
	h.Send(stage.Client{}, s.dialect.Heartbeat(), protocol.Pong, func(result stage.Result) {
		h.probing = false
		if now := s.env.Now(); result.Err != nil || result.Failed {
			h.avoid(now + failurePause)
		} else if now >= h.probeAt {
			h.suspect = false
		}
	})
}
