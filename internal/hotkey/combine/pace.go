package combine

import "time"

const (
	// A batch may wait so long, for so many connections.
	maxLinger = time.Millisecond
	maxCrowd  = 32
	// regrowth is how long after a wait in vain the crowd stays as small.
	regrowth = 25 * time.Millisecond
)

// A batch is sent when the loop's iteration ends, which delays nothing. But a proxy that
// keeps up with its clients sees few at a time, and the key may then still cost its owner
// over half of a fair share. Only such a key's batch lingers for more connections, and for
// no more than have lately come.
type pace struct {
	commands int // sent for it, as in heat
	others   int // connections to wait for, besides the first
	growsAt  time.Duration
	opener   *sequencer // of its latest batch
}

func (c *combiner) mayLinger(key *hotKey, opener *sequencer) bool {
	if key.opener == opener { // it may have the key to itself
		return false
	}
	key.opener = opener
	h := &c.state.heat
	busy := float64(key.tally.reads+key.tally.writes) >= float64(c.pool.HotKeys.MinRate)*(c.loop.Now()-h.since).Seconds()
	return busy && 2*key.commands*len(c.pool.Servers) > h.commands
}

// learn hears how many connections a batch that might linger had, and when the last came.
func (p *pace) learn(now, joined time.Duration, connections int) {
	switch {
	case connections > p.others && now >= p.growsAt:
		p.others = min(p.others+1, maxCrowd-1)
	case connections <= p.others && now-joined > maxLinger/2: // perhaps all are waiting already
		p.others, p.growsAt = p.others-1, now+regrowth
	}
}
