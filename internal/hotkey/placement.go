package hotkey

import (
	"hash/crc32"
	"math"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// idleWeight is the least that a key counts for, so that pinned keys with no
// load yet spread out too.
const idleWeight = 0.01

// serverLoads is the load that reported keys put on each server. The rest of a
// pool's load is taken to follow the servers' weights.
type serverLoads map[plan.ServerName]float64

func newServerLoads(candidates []*candidate) serverLoads {
	loads := serverLoads{}
	for _, c := range candidates {
		if c.pool == nil {
			continue
		}
		loads[plan.ServerName{Pool: c.Pool, Server: owner(c.pool, c.Key).Name}] += c.portion()
		for _, held := range c.Copies {
			if held.State != plan.CopyRetiring {
				loads[plan.ServerName{Pool: c.Pool, Server: held.Server}] += c.portion()
			}
		}
	}
	return loads
}

// portion is the load on each server that has the key, once it has its copies.
func (c *candidate) portion() float64 {
	return max(c.weight, idleWeight) / float64(max(c.live(), c.want)+1)
}

// add gives a key one more copy.
func (l serverLoads) add(c *candidate, held plan.Copy) {
	c.Copies = append(c.Copies, held)
	l[plan.ServerName{Pool: c.Pool, Server: held.Server}] += c.portion()
}

// lightest returns the least loaded server that does not have the key yet. Reads
// of a replicated pool stay in their zone, so there it takes the zones in turn.
func (l serverLoads) lightest(c *candidate) (name string, found bool) {
	servers, holders, least, fewest := c.pool.Servers, c.pool.Holders(nil, c.Key), math.Inf(1), math.MaxInt
	perZone := map[string]int{}
	for _, held := range c.Copies {
		if i := c.pool.ServerNamed(held.Server); i >= 0 && c.pool.Replication != nil {
			perZone[servers[i].Zone]++
		}
	}
	// Each key starts its search elsewhere, so that ties favour no server.
	start := int(crc32.ChecksumIEEE(c.Key) % uint32(len(servers)))
	for i := range servers {
		index := (start + i) % len(servers)
		server := servers[index]
		load, inZone := (l[plan.ServerName{Pool: c.Pool, Server: server.Name}]+idleWeight)/float64(server.Weight), perZone[server.Zone]
		if (inZone < fewest || inZone == fewest && load < least) && !slices.Contains(holders, index) && !slices.Contains(c.out, server.Name) &&
			!slices.ContainsFunc(c.Copies, func(held plan.Copy) bool { return held.Server == server.Name }) {
			name, found, least, fewest = server.Name, true, load, inZone
		}
	}
	return name, found
}

// tagFor returns the hash tag that puts a copy on a Cluster's server.
func (c *candidate) tagFor(server string) string {
	if !c.pool.IsCluster() {
		return ""
	}
	return c.pool.TagFor(server, crc32.ChecksumIEEE(c.Key))
}

// followSlots notes where a Cluster's copies are now, and retires those that have
// come to share a server with their key or with each other.
func (c *candidate) followSlots() {
	if c.pool == nil || !c.pool.IsCluster() {
		return
	}
	taken := []string{owner(c.pool, c.Key).Name}
	for i := range c.Copies {
		held := &c.Copies[i]
		if held.Server = owner(c.pool, []byte(held.Tag)).Name; slices.Contains(taken, held.Server) {
			held.State = plan.CopyRetiring
		}
		taken = append(taken, held.Server)
	}
}

func owner(pool *routing.Pool, key []byte) routing.Server { return pool.Servers[pool.Place(key)] }

// survives reports whether proxies on either table would treat a copy alike.
func (p *policy) survives(key *plan.HotKey, server string, other *routing.Table) bool {
	before, after := holder(p.Table, key), holder(other, key)
	if before == nil || after == nil || before.Protocol != after.Protocol || before.Access.Database != after.Access.Database ||
		p.mode(after) != routing.HotKeysCopy || before.HotKeys.CopyTTL != after.HotKeys.CopyTTL {
		return false
	}
	was, is := owner(before, key.Key), owner(after, key.Key)
	return was.Name == is.Name && was.Address == is.Address && address(before, server) == address(after, server)
}

// address is empty for a server that the pool does not have.
func address(pool *routing.Pool, server string) string {
	if i := slices.IndexFunc(pool.Servers, func(s routing.Server) bool { return s.Name == server }); i >= 0 {
		return pool.Servers[i].Address
	}
	return ""
}
