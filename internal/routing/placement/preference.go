package placement

import (
	"maps"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// A Preference lists the servers that hold each key:
//
//  1. its owner in the Map;
//  2. one server of each other zone, as if that zone were a pool of its own;
//  3. if that is not enough, any others.
//
// On a ring, and by rendezvous, the owner is also its own zone's choice. So a new
// server takes keys only from its own zone. After PoolPerZone, the list is one server
// of each zone in turn. It is immutable.
type Preference struct {
	Factor int

	scheme  Scheme
	servers []Server
	zones   []zone // by name
	zoneOf  []int  // as in servers

	zoneOrder, serverOrder ranking
	pools                  poolPerZone // if set, it alone makes the list
}

type zone struct {
	name    string
	servers []int
	placer  placer // among those
}

func (z *zone) place(key []byte) int { return z.servers[z.placer.place(key)] }

// Replicate takes each server's zone. The factor is from 2 to the number of servers.
func (m *Map) Replicate(factor int, zones []string) *Preference {
	p := &Preference{Factor: factor, scheme: m.Scheme, servers: m.servers, zoneOf: make([]int, len(zones)), serverOrder: newRanking(m.servers)}
	p.pools, _ = m.placer.(poolPerZone)
	members := map[string][]int{}
	for i, name := range zones {
		members[name] = append(members[name], i)
	}
	within := Scheme{Algorithm: Rendezvous}
	if m.Algorithm == Ring {
		within.Algorithm = Ring
	}
	var totals []Server
	for z, name := range slices.Sorted(maps.Keys(members)) {
		var own []Server
		for _, i := range members[name] {
			own, p.zoneOf[i] = append(own, m.servers[i]), z
		}
		p.zones = append(p.zones, zone{name, members[name], New(within, own).placer})
		totals = append(totals, Server{Name: name, Weight: int(totalWeight(own))})
	}
	p.zoneOrder = newRanking(totals)
	return p
}

// List returns the servers of a key that has the given owner, in buffer if that has room.
func (p *Preference) List(buffer []int, owner int, key []byte) []int {
	key = p.scheme.Tag.Of(key)
	list := append(buffer[:0], owner)
	if p.pools != nil {
		for z := 1; z < len(p.pools); z++ {
			list = append(list, p.pools[z].place(key))
		}
		return list
	}
	hash := ^xxhash.Sum64(key)
	for at := beforeFirst; len(list) < min(p.Factor, len(p.zones)); {
		if at = p.zoneOrder.next(hash, at); p.zoneOrder.items[at.position] != p.zoneOf[owner] {
			list = append(list, p.zones[p.zoneOrder.items[at.position]].place(key))
		}
	}
	for at := beforeFirst; len(list) < p.Factor; {
		if at = p.serverOrder.next(hash, at); !slices.Contains(list, p.serverOrder.items[at.position]) {
			list = append(list, p.serverOrder.items[at.position])
		}
	}
	return list
}

// Survives reports whether every key is sure to have a server that is not lost.
func (p *Preference) Survives(lost func(server int) bool) bool {
	servers, zones := 0, map[int]bool{}
	for i, z := range p.zoneOf {
		if lost(i) {
			servers++
			zones[z] = true
		}
	}
	return servers < p.Factor || len(zones) < min(p.Factor, len(p.zones))
}

// MayShare reports whether some key may be on both of two servers.
func (p *Preference) MayShare(i, j int) bool {
	return i != j && (p.zoneOf[i] != p.zoneOf[j] || len(p.zones) < p.Factor)
}

// Equal reports whether two preferences, either of which may be nil, follow the same
// owner with the same servers. It takes same to tell whether a server of p is one of other.
func (p *Preference) Equal(other *Preference, same func(i, j int) bool) bool {
	if p == nil || other == nil {
		return p == other
	}
	if p.pools != nil || other.pools != nil {
		return p.scheme == other.scheme && p.pools.equal(other.pools, same)
	}
	return p.Factor == other.Factor && p.scheme == other.scheme && slices.EqualFunc(p.serverOrder.items, other.serverOrder.items, func(i, j int) bool {
		return p.servers[i] == other.servers[j] && p.zones[p.zoneOf[i]].name == other.zones[other.zoneOf[j]].name && same(i, j)
	})
}

// A ranking puts servers or zones in an order of each key's own, by weighted rendezvous.
type ranking struct {
	items          []int // by name
	seeds, weights []uint64
	weighted       bool
}

// A rank is a place in a ranking. The lesser position wins a tie.
type rank struct {
	cost     uint64
	position int // in items
}

var beforeFirst = rank{0, -1}

func (r rank) before(other rank) bool {
	return r.cost < other.cost || r.cost == other.cost && r.position < other.position
}

func newRanking(all []Server) ranking {
	r := ranking{items: byName(all)}
	for _, i := range r.items {
		r.seeds, r.weights = append(r.seeds, xxhash.Sum64String(all[i].Name)), append(r.weights, uint64(all[i].Weight))
		r.weighted = r.weighted || all[i].Weight != all[0].Weight
	}
	return r
}

// next returns the rank that follows another. There must be one.
func (r *ranking) next(hash uint64, after rank) rank {
	best := rank{^uint64(0), len(r.items)}
	for position, seed := range r.seeds {
		draw := mix(hash ^ seed)
		at := rank{^draw, position}
		if r.weighted {
			at.cost = negativeLog(draw) << 24 / r.weights[position]
		}
		if after.before(at) && at.before(best) {
			best = at
		}
	}
	return best
}
