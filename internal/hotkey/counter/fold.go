package counter

import (
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A site is a pool's servers, as an event loop or a sweep reaches them.
type site struct {
	pool     *routing.Pool
	counters store.Counters
	// run sends a request to key's server. then may be called before it returns.
	run func(key []byte, request store.Request, then func(store.Reply))
}

// each runs a request for each of one or more keys. hear, unless nil, gets the replies
// that are no failure, and then gets the first that is.
func (s site) each(keys [][]byte, request func(key []byte) store.Request, hear func(i int, reply store.Reply), then func(failure *store.Reply)) {
	var failure *store.Reply
	left := len(keys)
	for i, key := range keys {
		s.run(key, request(key), func(reply store.Reply) {
			switch {
			case reply.Err == nil && hear != nil:
				hear(i, reply)
			case reply.Err != nil && failure == nil:
				failure = kept(reply)
			}
			if left--; left == 0 {
				then(failure)
			}
		})
	}
}

// kept returns a reply that outlives its callback.
func kept(reply store.Reply) *store.Reply {
	reply.Value = append([]byte(nil), reply.Value...)
	return &reply
}

func (s site) remove(keys [][]byte, then func()) {
	s.each(keys, store.For(s.pool.Protocol).Delete, nil, func(*store.Reply) { then() })
}

// A folding says what a fold did.
type folding struct {
	// whole is set if this fold put the sum in place, and lost if it deleted the counter.
	whole, lost bool
	failure     *store.Reply
}

// fold ends one generation of a counter. Any number of proxies may do so at once, or go on
// where another stopped: a sealed part never changes, so all come to one sum, and only the
// first finds the head to swap for it. A counter that lacks a part goes as if it had been
// evicted, since no sum would be right.
func (s site) fold(key []byte, h *head, then func(folding)) {
	parts := h.partNames(s.pool, key)
	sum, intact := s.counters.Parse(h.number)
	add := func(_ int, part store.Reply) {
		share, sealed, ok := shareOf(s.counters, part)
		sum, intact = sum+uint64(share), intact && ok && sealed
	}
	s.each(parts, s.counters.Seal, nil, func(failure *store.Reply) {
		if failure != nil {
			then(folding{failure: failure})
			return
		}
		s.each(parts, s.counters.Read, add, func(failure *store.Reply) {
			switch {
			case failure != nil:
				then(folding{failure: failure})
			case intact:
				s.replace(key, h, parts, s.counters.Format(sum), then)
			default:
				s.replace(key, h, parts, nil, then)
			}
		})
	})
}

// replace deletes the parts only once their head is sure to be gone.
func (s site) replace(key []byte, h *head, parts [][]byte, value []byte, then func(folding)) {
	s.run(key, s.counters.Inspect(key), func(current store.Reply) {
		switch now := parseHead(current.Value); {
		case current.Err != nil:
			then(folding{failure: kept(current)})
		case now == nil || now.generation != h.generation:
			s.remove(parts, func() { then(folding{}) })
		default:
			s.run(key, s.counters.Replace(key, current.Item, value), func(reply store.Reply) {
				switch {
				case reply.Err != nil:
					then(folding{failure: kept(reply)})
				case reply.Outcome == store.Conflict:
					then(folding{})
				default:
					s.remove(parts, func() { then(folding{whole: value != nil, lost: value == nil}) })
				}
			})
		}
	})
}
