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

// A mix counts a key's recent reads and writes as they leave one loop, where readers
// that share a request are one. The leader knows only what clients asked for, so it may
// plan more copies than can be refilled between two writes at a gain to the owner.
type mix struct{ reads, writes int }

const (
	// readsPerFill repay a fill, which costs the owner up to three commands.
	readsPerFill = 4
	// A mix forgets half at mixMemory, and says nothing with under leastWrites.
	mixMemory   = 1024
	leastWrites = 4
)

func (m *mix) add(reads, writes int) {
	if m.reads, m.writes = m.reads+reads, m.writes+writes; m.reads+m.writes >= mixMemory {
		m.reads, m.writes = m.reads/2, m.writes/2
	}
}

// affords says how many of a key's copies are worth filling. Every loop takes the
// first so many, and so gains from the others' fills.
func (m *mix) affords(copies int) int {
	if m.writes < leastWrites {
		return copies
	}
	return min(copies, m.reads/(m.writes*readsPerFill))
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
	choices := key.active
	if owner.Available() {
		least, staysInZone = owner.Load(), !owner.remote
		if !key.pinned {
			choices = choices[:key.mix.affords(len(choices))]
		}
	}
	if len(choices) == 0 {
		return nil
	}
	key.turn = (key.turn + 1) % len(choices)
	at := key.turn
	for range min(len(choices), maxChoices) {
		c := choices[at]
		if at++; at == len(choices) {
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
