package command

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// These are all the ways in which a Redis Cluster differs, for a special command.

// A Unit is where keys must be to share a request: one server or, in a Cluster, one slot.
type Unit struct {
	routing.Place
	slot int
}

// UnitOf finds a key's unit.
func (r Routes) UnitOf(key []byte) Unit {
	u := Unit{Place: r.Locate(key)}
	if u.Pool.IsCluster() {
		u.slot = placement.Slot(key)
	}
	return u
}

// Batches cuts names, of keys or channels of any units, into requests that a server takes.
func Batches(at routing.Place, names []string) [][]string {
	if at.Pool.IsCluster() {
		return slices.Collect(slices.Chunk(names, 1))
	}
	return slices.Collect(slices.Chunk(names, max(len(names), 1)))
}

// Accepts reports whether a server answers for a key. A Cluster's redirects all but its own.
func Accepts(at routing.Place, key []byte) bool {
	return !at.Pool.IsCluster() || at.Pool.Place(key) == at.Server
}

// Reads reports whether the client would find a key that is on a server. A Cluster
// leads to any of its nodes, since a slot's keys move before the slot does.
func (r Routes) Reads(key []byte, here routing.Place) bool {
	owner := r.Locate(key)
	return owner == here || owner.ID() == here.ID() ||
		owner.Pool.IsCluster() && slices.ContainsFunc(owner.Pool.Servers, func(s routing.Server) bool { return s.Address == here.Address() })
}

// Relayed reports whether a published message only came to a server over a Cluster's bus.
func (r Routes) Relayed(channel string, to routing.Place) bool {
	return to.Pool.IsCluster() && KeyspaceOf(r.Locate([]byte(channel))) != KeyspaceOf(to)
}

// Moved reports whether a server's reply is a redirect that the proxy did not follow.
func Moved(from routing.Place, reply []byte) bool {
	return from.Pool.IsCluster() && bytes.HasPrefix(reply, []byte("-MOVED "))
}

var wireAsking, wirePing = Array("ASKING"), Array("PING")

// IdlePrelude is a prelude that does nothing. In a Cluster, any other would use up
// the ASKING of a redirect. Its reply is dropped, so a server may refuse it.
func IdlePrelude(at routing.Place) []byte {
	if at.Pool.IsCluster() {
		return wireAsking
	}
	return wirePing
}

// SlotDigests change when a slot of one of the client's Clusters changes servers.
func (r Routes) SlotDigests() (digests []uint64) {
	for _, reached := range r.Home.Reach() {
		if reached.IsCluster() {
			digests = append(digests, reached.ShardDigest())
		}
	}
	return digests
}

func lacksSlots(pool *routing.Pool) bool { return pool.IsCluster() && pool.ShardDigest() == 0 }
