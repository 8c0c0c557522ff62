// Package diff compares two routing tables: which keys change servers, from where
// to where, and whether they can be moved safely.
package diff

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// A Node is one store, whatever names, pools and addresses the two tables give it.
type Node struct {
	ID       routing.ServerID
	Address  string // in the new table, if it is there
	Protocol protocol.Name
	Database int
	// Number is the one that clients select, and First the ID of number 0 on its server.
	Number   int
	First    routing.ServerID
	Old, New routing.Place
	// Source and Destination say whether keys may have to move from it, and to it.
	Source, Destination bool
	// Sheds says whether it stops owning keys that stay on it, as in a swap.
	Sheds bool
}

// A Change is the difference between two tables, as seen from the pools that
// clients enter by, the homes. It is immutable.
type Change struct {
	Old, New *routing.Table
	Nodes    []*Node // of every pool that a home leads to
	// Renamings is set only by Propose.
	Renamings []Renaming

	homes      []leg
	homeNamed  map[string]leg
	nodes      map[*routing.Pool][]*Node // as in Servers
	nodeWithID map[routing.ServerID]*Node
	shifts     map[leg]placement.Shift
	moving     map[*routing.Pool]bool
	moves      []leg
	affected   map[string]bool
	objection  error
}

// A leg is a pool of the old table and one of the new that get the same keys.
type leg struct{ from, to *routing.Pool }

// A route is a leg as one home leads to it.
type route struct{ home, leg leg }

// Propose is Tables for an edit that has not begun, and fails if the keys that are
// to move cannot do so safely.
func Propose(from, to *routing.Table, homes []string) (*Change, error) {
	c, err := Tables(from, to, homes)
	if err != nil {
		return c, err
	}
	if c.objection != nil {
		return nil, c.objection
	}
	if c.Renamings = Renamings(from, to); len(c.Renamings) > 0 && c.Moves() {
		return nil, errRenamesAndMoves
	}
	return c, nil
}

// Tables compares two tables. It ignores a home that either table lacks. It must
// take every reshard that an earlier release may have begun, so a new refusal
// belongs in c.objection.
func Tables(from, to *routing.Table, homes []string) (*Change, error) {
	c := &Change{
		Old: from, New: to,
		homeNamed: map[string]leg{}, nodes: map[*routing.Pool][]*Node{}, nodeWithID: map[routing.ServerID]*Node{}, shifts: map[leg]placement.Shift{},
		moving: map[*routing.Pool]bool{}, affected: map[string]bool{},
	}
	for _, name := range homes {
		if h := (leg{from.Pool(name), to.Pool(name)}); h.from != nil && h.to != nil && h.from.Protocol == h.to.Protocol {
			c.homes, c.homeNamed[name] = append(c.homes, h), h
		}
	}
	compared := map[[2]leg]bool{}
	for _, prefix := range c.keyClasses() {
		var legs []leg
		var moved, swapped []route
		for _, h := range c.homes {
			l := h.follow([]byte(prefix))
			if legs = append(legs, l); c.shift(l).Empty() {
				continue
			}
			c.affected[l.from.Name], c.affected[l.to.Name] = true, true
			switch {
			case c.carries(h, l):
				moved = append(moved, route{h, l})
				c.noteMove(l)
			case c.mode(h, l) == routing.ReshardSwap:
				swapped = append(swapped, route{h, l})
				for i, node := range c.nodes[l.from] {
					node.Sheds = node.Sheds || c.shifts[l].Losers[i]
				}
			case c.objection == nil:
				c.objection = fmt.Errorf("the edit would move keys from pool %q to pool %q, and the proxy moves none in a Cluster or Sentinel pool; "+
					"set reshard: swap to let them start cold", l.from.Name, l.to.Name)
			}
		}
		if c.objection == nil {
			c.objection = c.checkModes(moved, swapped)
		}
		for _, r := range moved {
			for _, other := range legs {
				if pair := [2]leg{r.leg, other}; r.leg != other && r.leg.from.Number == other.from.Number && !compared[pair] {
					compared[pair] = true
					if err := c.checkShared(r.leg, other); err != nil {
						return nil, err
					}
				}
			}
		}
	}
	if c.objection == nil {
		c.objection = c.checkDatabases()
	}
	c.noteStandIns()
	return c, nil
}

// noteStandIns covers the pools that take diverted keys, which need be no home.
func (c *Change) noteStandIns() {
	for _, pool := range c.Old.Pools {
		if pool.Failover == nil || c.affected[pool.Failover.Pool.Name] {
			continue
		}
		if from, to := pool.Failover.Pool, c.New.Pool(pool.Failover.Pool.Name); to != nil {
			before, after := serverIDs(from), serverIDs(to)
			c.affected[from.Name] = !placement.Compare(&from.Map, &to.Map, func(i, j int) bool { return before[i] == after[j] }).Empty()
		}
	}
}

func serverIDs(pool *routing.Pool) (ids []routing.ServerID) {
	for index := range pool.Servers {
		ids = append(ids, pool.ServerID(index))
	}
	return ids
}

func (l leg) follow(key []byte) leg { return leg{l.from.Route(key), l.to.Route(key)} }

// keyClasses returns one key for each way that prefixes can treat a key.
func (c *Change) keyClasses() []string {
	classes := slices.Concat([]string{""}, c.Old.Prefixes(), c.New.Prefixes())
	slices.Sort(classes)
	return slices.Compact(classes)
}

// mode is that of the pool that gets the keys. If that sets none, it takes that
// of the listener's pool, the home.
func (c *Change) mode(home, l leg) routing.ReshardMode {
	return cmp.Or(l.to.Reshard.Mode, home.to.Reshard.Mode, routing.ReshardMove)
}

// carries reports whether keys are moved along l, rather than left behind. A pool
// that sets no mode may thus carry them for one home and not for another.
func (c *Change) carries(home, l leg) bool {
	return c.mode(home, l) == routing.ReshardMove && !l.from.Managed() && !l.to.Managed()
}

func (c *Change) shift(l leg) placement.Shift {
	s, known := c.shifts[l]
	if !known {
		from, to := c.nodesOf(l.from), c.nodesOf(l.to)
		same := func(i, j int) bool { return from[i] == to[j] }
		s = placement.Compare(&l.from.Map, &l.to.Map, same)
		if l.replicated() && (!s.Empty() || !l.from.Replication.Equal(l.to.Replication, same)) {
			s = placement.Shift{Losers: slices.Repeat([]bool{true}, len(from)), Gainers: slices.Repeat([]bool{true}, len(to))}
		}
		c.shifts[l] = s
	}
	return s
}

func (c *Change) nodesOf(pool *routing.Pool) []*Node {
	if c.nodes[pool] != nil {
		return c.nodes[pool]
	}
	for i := range pool.Servers {
		place := routing.Place{Pool: pool, Server: i}
		id := c.identify(place)
		node := c.nodeWithID[id]
		if node == nil {
			node = &Node{ID: id, Protocol: pool.Protocol, Database: pool.Access.Database, Number: pool.Number, First: id}
			if pool.Number > 0 {
				node.First = pool.FirstID(i)
			}
			c.Nodes, c.nodeWithID[id] = append(c.Nodes, node), node
		}
		if pool == c.Old.Pool(pool.Name) {
			node.Old = cmp.Or(node.Old, place)
		}
		if pool == c.New.Pool(pool.Name) {
			node.New = cmp.Or(node.New, place)
		}
		node.Address = cmp.Or(node.New, node.Old).Address()
		c.nodes[pool] = append(c.nodes[pool], node)
	}
	return c.nodes[pool]
}

// identify is Place.ID, but for a server whose address Redis decides. That is the
// same store while its name stays in its pool, and an unresolved master is the
// same in two pools only if they share a sentinel.
func (c *Change) identify(place routing.Place) routing.ServerID {
	pool := place.Pool
	if !pool.Managed() {
		return place.ID()
	}
	if successor := c.New.Pool(pool.Name); successor != nil && successor.Managed() && successor.Access.Database == pool.Access.Database {
		if j := successor.ServerNamed(pool.Servers[place.Server].Name); j >= 0 {
			place = routing.Place{Pool: successor, Server: j}
		}
	}
	if !place.Pool.Unresolved(place.Server) {
		return place.ID()
	}
	for _, node := range c.Nodes {
		if other := cmp.Or(node.New, node.Old); node.Database == pool.Access.Database && other.SameServer(place) {
			return node.ID
		}
	}
	return place.ID() + routing.ServerID(" of "+place.Pool.Sentinel[0])
}

// Stores returns the identities of some of the nodes. A pool's first database stands for the others.
func (c *Change) Stores(wanted func(*Node) bool) (ids []routing.ServerID) {
	for _, node := range c.Nodes {
		if wanted(node) && !slices.Contains(ids, node.First) {
			ids = append(ids, node.First)
		}
	}
	return ids
}

func (c *Change) noteMove(l leg) {
	if slices.Contains(c.moves, l) {
		return
	}
	c.moves, c.moving[l.from], c.moving[l.to] = append(c.moves, l), true, true
	for i, node := range c.nodes[l.from] {
		node.Source = node.Source || c.shifts[l].Losers[i]
	}
	for j, node := range c.nodes[l.to] {
		node.Destination = node.Destination || c.shifts[l].Gainers[j]
	}
}

// alike reports whether two legs agree on every key's server, in both tables.
func (c *Change) alike(l, other leg) bool {
	return l == other || c.shift(leg{l.from, other.from}).Empty() && c.shift(leg{l.to, other.to}).Empty()
}

// checkModes refuses to move keys that another home swaps. Its requests would
// pass the hold and the move stage, so the sweep could restore a key that they deleted.
func (c *Change) checkModes(moved, swapped []route) error {
	for _, m := range moved {
		for _, s := range swapped {
			if c.alike(m.leg, s.leg) {
				return fmt.Errorf("the same keys would be moved for listeners of pool %q and left behind for those of pool %q; "+
					"set reshard on pool %q, and alike on any pool with the same servers", m.home.to.Name, s.home.to.Name, s.leg.to.Name)
			}
		}
	}
	return nil
}

// checkShared compares a leg that moves keys with another that gets the same keys.
func (c *Change) checkShared(l, other leg) error {
	if c.alike(l, other) {
		return nil
	}
	for i, node := range c.nodes[l.from] {
		if c.shifts[l].Losers[i] && slices.Contains(c.nodes[other.from], node) {
			return fmt.Errorf("a key on %s would have two destinations, since listeners would look for it in pool %q and in pool %q; "+
				"change them alike, or use reshard: swap", routing.Place{Pool: l.from, Server: i}, l.to.Name, other.to.Name)
		}
	}
	for j, node := range c.nodes[l.to] {
		if k := slices.Index(c.nodes[other.to], node); c.shifts[l].Gainers[j] && k >= 0 && c.shifts[other].Gainers[k] {
			return fmt.Errorf("keys of the same name would reach %s from pool %q and from pool %q; "+
				"move one pool at a time, or use reshard: swap", routing.Place{Pool: l.to, Server: j}, l.from.Name, other.from.Name)
		}
	}
	return nil
}

// Moves reports whether any key has to be brought to another server.
func (c *Change) Moves() bool { return len(c.moves) > 0 }

// MovesIn reports whether keys move from or to a pool of either table.
func (c *Change) MovesIn(pool *routing.Pool) bool { return c.moving[pool] }

// Affects reports whether keys change servers, moved or not, from or to the named pool.
func (c *Change) Affects(pool string) bool { return c.affected[pool] }

// Node returns the node at a place, or nil if no home leads to its pool.
func (c *Change) Node(place routing.Place) *Node {
	if nodes := c.nodes[place.Pool]; nodes != nil {
		return nodes[place.Server]
	}
	return nil
}

// Destinations returns the places that may get keys from a node.
func (c *Change) Destinations(source *Node) (places []routing.Place) {
	for _, l := range c.moves {
		if i := slices.Index(c.nodes[l.from], source); i >= 0 && c.shifts[l].Losers[i] {
			for j, node := range c.nodes[l.to] {
				if c.shifts[l].Gainers[j] && node != source {
					places = append(places, routing.Place{Pool: l.to, Server: j})
				}
			}
		}
	}
	return places
}
