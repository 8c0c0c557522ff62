package store

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
)

// Items is the Layout that keeps a copy under the item's own key, where clients can
// read it as any other. Only memcached has it, since Redis gives a key no token.
//
// With the flag u a read is no use of the item, so it leaves the order of eviction alone.
type Items struct {
	// Deadline is when a placeholder expires, in Unix seconds on the server's own clock,
	// so that one that comes late is dead on arrival. With none, Claim puts none.
	Deadline int64
	// Room is where Swap and a replica's Claim are worded if they fit. A request must then
	// be sent before the next is made.
	Room []byte
}

// ItemsAt takes the time on the server's clock. That is set once a second, so placeholders
// get a second less than plan.PlaceholderLife.
func ItemsAt(now int64) Items {
	return Items{Deadline: now + int64(plan.PlaceholderLife/time.Second) - 1}
}

// Claim implements Layout.
func (i Items) Claim(at Slot) Request {
	if i.Deadline == 0 {
		return meta(metaItem, "mg", at.Key, " c u")
	}
	return meta(metaClaim, "mg", at.Key, fmt.Sprintf(" c u N%d", i.Deadline))
}

func metaClaim(reply []byte) Reply {
	switch r := metaItem(reply); {
	case r.Outcome == Absent:
		return Reply{Outcome: Unexpected, Err: ErrNoMemory}
	case r.Err == nil && r.Token == 0:
		return Reply{Outcome: Unexpected, Err: ErrNoTokens}
	default:
		return r
	}
}

// Swap implements Layout.
func (i Items) Swap(at Slot, token Token, item Item) Request {
	words := make(metaWords, 0, usualMetaWords).signed(" ", int64(len(item.Value))).token(token)
	return metaStore(i.Room, at.Key, words.signed(" F", int64(item.Flags)).signed(" T", exptime(item.TTL)), item.Value)
}

// Release implements Layout.
func (Items) Release(at Slot, token Token) Request {
	return meta(metaDeleted, "md", at.Key, string(make(metaWords, 0, usualMetaWords).token(token)))
}

// Get gives Found only for an item that is worth copying.
func (Items) Get(key []byte) Request { return metaRead(metaOriginal, key, " v f t c") }

// Peek is a Get that does not count as a use.
func (Items) Peek(key []byte) Request { return metaRead(metaOriginal, key, " v f t c u") }

// metaOriginal leaves out a placeholder or a client's lease, which would turn into an empty
// value. An item that a client is refreshing ahead of its expiry has a good value.
func metaOriginal(reply []byte) Reply {
	item, ok := memcache.ParseMetaItem(reply)
	if !ok {
		return unexpected(reply)
	}
	return original(&item)
}

func original(item *memcache.MetaItem) Reply {
	r := replyOf(item)
	r.Outcome = Absent
	if r.TTL > 0 && item.Found && item.Flags != PlaceholderFlags && (!item.Leased || !item.Stale && len(item.Value) > 0) {
		r.Outcome = Found
	}
	return r
}
