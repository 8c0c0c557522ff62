package counter

import (
	"bytes"
	"math/rand/v2"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// tallyLife is how far behind other loops' increments the reply to an increment may be.
	tallyLife = time.Second
	// idleTime is how long a sum stays the same before a read folds the counter.
	idleTime   = 10 * time.Second
	maxTallies = 1024
)

// A tally is what a loop knows of one generation of a split counter.
type tally struct {
	head   *head
	key    *store.Reply  // which had the head
	asked  time.Duration // for that
	parts  [][]byte
	owners []int
	turn   int

	number uint64
	shares []int64 // as last heard
	read   uint64  // the sum that the survey found

	changed time.Duration // when that was last found to differ
	due     time.Duration // for another survey
	expires time.Duration // the key, at the earliest
}

func (t *tally) sum() uint64 {
	sum := t.number
	for _, share := range t.shares {
		sum += uint64(share)
	}
	return sum
}

// item returns the counter as far as this loop knows it.
func (t *tally) item(counters store.Counters, now time.Duration) store.Item {
	item := t.key.Item
	if item.Value = counters.Format(t.sum()); item.TTL != store.Forever {
		item.TTL = max(item.TTL-(now-t.asked), 0)
	}
	return item
}

// pick takes the parts in turn, but for those that are out of reach.
func (t *tally) pick(servers []stage.Server) int {
	for range t.parts {
		if t.turn = (t.turn + 1) % len(t.parts); servers[t.owners[t.turn]].Available() {
			break
		}
	}
	return t.turn
}

// A survey reads a key and, if it is split, its parts. It folds a counter that should be
// split no longer, or that another proxy has begun to fold.
type survey struct {
	*request
	iteration uint64
	waiters   []func(*tally, *store.Reply)
}

// survey gives no tally if the counter is whole. With both a tally and a failure, some part
// could not be read. A read shares a survey only until that is sent, since an earlier reply
// could predate an acknowledged increment. seen is the owner's reply to that read, or nil.
func (r *request) survey(seen []byte, then func(t *tally, failure *store.Reply)) {
	if s := r.surveys[string(r.key)]; s != nil && (r.need == protocol.NeedsPart || s.iteration == r.env.Iteration()) {
		s.waiters = append(s.waiters, then)
		return
	}
	s, asked := &survey{request: r, iteration: r.env.Iteration()}, r.env.Now()
	s.waiters, r.surveys[string(r.key)] = append(s.waiters, then), s
	if t := r.tallies[string(r.key)]; t != nil && bytes.Contains(seen, t.key.Value) {
		s.readParts(t.head, t.key, t.asked)
		return
	}
	r.counters.Inspect(r.key).Run(r, func(reply store.Reply) {
		switch h := parseHead(reply.Value); {
		case reply.Err != nil:
			s.end(nil, kept(reply))
		case h == nil:
			s.end(nil, nil)
		default:
			s.readParts(h, kept(reply), asked)
		}
	})
}

func (s *survey) readParts(h *head, key *store.Reply, asked time.Duration) {
	t := &tally{head: h, key: key, asked: asked, parts: h.partNames(s.pool, s.key), shares: make([]int64, len(h.salts)), turn: rand.IntN(len(h.salts))}
	t.expires = asked + min(key.MinLife(), store.Forever-asked)
	for _, part := range t.parts {
		t.owners = append(t.owners, s.pool.Place(part))
	}
	before := s.tallies[string(s.key)]
	if before != nil && before.head.generation == h.generation {
		copy(t.shares, before.shares) // for a part that does not answer
	}
	var fit bool
	t.number, fit = s.counters.Parse(h.number)
	fit = fit && s.isRoomy(t.number) && h.layout == s.layout
	hear := func(i int, part store.Reply) {
		share, sealed, ok := shareOf(s.counters, part)
		t.shares[i], fit = share, fit && ok && !sealed && within(share, maxShare)
	}
	s.site().each(t.parts, s.counters.Read, hear, func(failure *store.Reply) {
		now := s.env.Now()
		if t.read, t.changed, t.due = t.sum(), now, now+tallyLife; before != nil && before.read == t.read && before.sum() == t.read {
			t.changed = before.changed
		}
		idle := s.need == protocol.NeedsSum && failure == nil && now-t.changed >= idleTime
		if fit && !idle && now < t.expires {
			s.end(t, failure)
			return
		}
		s.fold(s.key, h, func(failure *store.Reply) { s.end(nil, failure) })
	})
}

func (s *survey) end(t *tally, failure *store.Reply) {
	key := string(s.key)
	if s.surveys[key] == s {
		delete(s.surveys, key)
	}
	if delete(s.tallies, key); t != nil {
		for other := range s.tallies {
			if len(s.tallies) < maxTallies {
				break
			}
			delete(s.tallies, other)
		}
		s.tallies[key] = t
	}
	for _, then := range s.waiters {
		then(t, failure)
	}
}

// isRoomy reports whether a number is too far from the ends of its range for parts to take it there.
func (s *splitter) isRoomy(number uint64) bool {
	return within(int64(number), maxNumber) && (s.pool.Protocol == protocol.Redis || int64(number) >= 0)
}
