package store

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
)

// PlaceholderFlags are the client flags of the empty item that Replicas puts as a placeholder.
const PlaceholderFlags = 0xcac4e9f1

var placeholderWords = " 0 ME F" + strconv.FormatUint(PlaceholderFlags, 10) + " T"

// Replicas is Items for a server that clients read while it is filled. Its placeholders
// can be told from every client's item, and its copies never outlast their source.
type Replicas struct {
	Items
	// WithValue has Claim and Inspect give the value that they find.
	WithValue bool
	// NoPlaceholder spares Claim a command. It then gives Absent for a vacant slot.
	NoPlaceholder bool
}

// ReplicasAt is as ItemsAt.
func ReplicasAt(now int64) Replicas { return Replicas{Items: ItemsAt(now)} }

// Claim implements Layout. It gives Pending for any placeholder, and Absent if the server kept none.
//
// It keeps the lease of a stale item, since giving that back would change the token.
func (r Replicas) Claim(at Slot) Request {
	put, room := []byte(nil), r.Room[:0]
	if !r.NoPlaceholder {
		put = metaStore(room, at.Key, make(metaWords, 0, usualMetaWords).signed(placeholderWords, r.Deadline), nil).Wire
		room = put[len(put):]
	}
	return Request{first: put, Wire: metaLine(room, "mg", at.Key, r.asks(), 0), Shape: protocol.Meta, decode: metaReplica}
}

// Inspect is a Claim that puts no placeholder.
func (r Replicas) Inspect(at Slot) Request { return metaRead(metaReplica, at.Key, r.asks()) }

func (r Replicas) asks() string {
	if r.WithValue {
		return " v f c u"
	}
	return " f c u"
}

func metaReplica(reply []byte) Reply {
	switch r := metaItem(reply); {
	case r.Err != nil || r.Outcome == Absent:
		return r
	case r.Token == 0:
		return Reply{Outcome: Unexpected, Err: ErrNoTokens}
	case r.Flags == PlaceholderFlags:
		r.Outcome = Pending
		return r
	default:
		r.Outcome = Found // even with a client's lease on it
		return r
	}
}

// Peek gives Found only for an item that is worth copying, with the life that it is sure to have.
func (Replicas) Peek(key []byte) Request { return metaRead(metaLasting, key, " v f t c u") }

// Written is what a Peek would give just after a write that stored the item.
func (Replicas) Written(item *memcache.MetaItem) Reply { return lasting(original(item)) }

func metaLasting(reply []byte) Reply { return lasting(metaOriginal(reply)) }

func lasting(r Reply) Reply {
	if r.TTL = r.MinLife(); r.Outcome == Found && r.TTL == 0 {
		r.Outcome = Absent
	}
	return r
}
