package diff

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// usualFactor is how many holders fit on the stack.
const usualFactor = 8

func (l leg) replicated() bool { return l.from.Replication != nil || l.to.Replication != nil }

// Path returns the owner that each table has for a key sent to the named home, and
// whether the key is moved to other servers. It allocates nothing.
func (c *Change) Path(home string, key []byte) (from, to routing.Place, moves bool) {
	h, found := c.homeNamed[home]
	if !found {
		return from, to, false
	}
	l := h.follow(key)
	var was, is [usualFactor]int
	before, after, old, next := l.from.Holders(was[:], key), l.to.Holders(is[:], key), c.nodes[l.from], c.nodes[l.to]
	// The order counts, as it decides the primary.
	stays := slices.EqualFunc(before, after, func(i, j int) bool { return old[i] == next[j] })
	return routing.Place{Pool: l.from, Server: before[0]}, routing.Place{Pool: l.to, Server: after[0]}, !stays && c.carries(h, l)
}

// Recipients returns the places to which a key sent to the named home must be copied.
func (c *Change) Recipients(home string, key []byte) []routing.Place {
	if h, found := c.homeNamed[home]; found && c.carries(h, h.follow(key)) {
		return c.recipients(h.follow(key), key)
	}
	return nil
}

// RecipientsFrom is Recipients for a key that a node stores. first says whether the node is its owner.
func (c *Change) RecipientsFrom(node *Node, key []byte) (places []routing.Place, first bool) {
	for _, h := range c.homes {
		l := h.follow(key)
		if at := c.position(node, l.from, l.from.Holders(nil, key)); at >= 0 && c.carries(h, l) {
			if places = c.recipients(l, key); len(places) > 0 {
				return places, at == 0
			}
		}
	}
	return nil, false
}

func (c *Change) recipients(l leg, key []byte) (places []routing.Place) {
	var was, is [usualFactor]int
	before := l.from.Holders(was[:], key)
	for _, j := range l.to.Holders(is[:], key) {
		if c.position(c.nodes[l.to][j], l.from, before) < 0 {
			places = append(places, routing.Place{Pool: l.to, Server: j})
		}
	}
	return places
}

// position returns where a node stands among a key's holders in a pool, or -1.
func (c *Change) position(node *Node, pool *routing.Pool, holders []int) int {
	nodes := c.nodes[pool]
	return slices.IndexFunc(holders, func(i int) bool { return nodes[i] == node })
}

// A Fate is what a change means for a key that a node stores.
type Fate uint8

const (
	// Stays is for a key that the node keeps, or that the change does not concern.
	Stays Fate = iota
	// Leaves is for a key that the node holds and must give up.
	Leaves
	// Stray is for a key that the node will hold and does not hold yet.
	Stray
	// Clashes is for a key that the node holds for one home, while a key of the
	// same name would be moved to it for another.
	Clashes
)

// Fate returns what becomes of a key on a node and, unless it stays, a place that it
// has in the new table: its owner's if it leaves, and otherwise the node's.
func (c *Change) Fate(node *Node, key []byte) (fate Fate, place routing.Place) {
	held := false
	for _, h := range c.homes {
		if h.from.Number != node.Number {
			continue
		}
		l := h.follow(key)
		var was, is [usualFactor]int
		after := l.to.Holders(is[:], key)
		holds, next := c.position(node, l.from, l.from.Holders(was[:], key)) >= 0, c.position(node, l.to, after)
		switch {
		case holds && next < 0 && c.carries(h, l):
			return Leaves, routing.Place{Pool: l.to, Server: after[0]}
		case holds:
			held = true
		case next >= 0 && c.carries(h, l):
			fate, place = Stray, routing.Place{Pool: l.to, Server: after[next]}
		}
	}
	if fate == Stray && held {
		fate = Clashes
	}
	return fate, place
}
