package routing

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

type replicationSpec struct {
	Factor int `yaml:"factor" required:"true" min:"1" max:"64"`
}

// Holders returns the indexes of the servers that hold a key, its owner first. It
// uses buffer if that has room.
func (p *Pool) Holders(buffer []int, key []byte) []int {
	if p.Replication == nil {
		return append(buffer[:0], p.Place(key))
	}
	return p.Replication.List(buffer, p.Place(key), key)
}

// ReplicatedPools returns those of a table, which may be nil.
func (t *Table) ReplicatedPools() []*Pool {
	if t == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(t.Pools), func(p *Pool) bool { return p.Replication == nil })
}

// setReplication follows setPlacement.
func (p *Pool) setReplication(spec poolSpec, at yamlfile.Position) error {
	if spec.Replication != nil && p.Protocol != protocol.Memcached {
		return at.Key("replication").Errorf("is for memcached pools; Redis has replicas of its own, " +
			"so use those with sentinel or cluster, and read them with replica_reads")
	}
	zones, zoned := make([]string, len(p.Servers)), false
	for i, server := range spec.Servers {
		if server.Zone == "" {
			continue
		}
		zone := at.Key("servers").Index(i).Key("zone")
		if p.Protocol != protocol.Memcached {
			return zone.Errorf("is for the servers of a memcached pool")
		} else if err := checkName(server.Zone, zone); err != nil {
			return err
		}
		p.Servers[i].Zone, zones[i], zoned = server.Zone, server.Zone, true
	}
	if spec.Replication == nil || spec.Replication.Factor == 1 {
		return nil
	}
	switch factor, zoneless := spec.Replication.Factor, slices.Index(zones, ""); {
	case factor > len(p.Servers):
		return at.Key("replication").Key("factor").Errorf("%d is more than the pool's %d servers", factor, len(p.Servers))
	case zoned && zoneless >= 0:
		return at.Key("servers").Index(zoneless).Errorf("has no zone; give one to every server of a replicated pool, or to none")
	case spec.Failover != nil:
		return at.Key("failover").Errorf("cannot be combined with replication, where a server's replicas stand in for it")
	default:
		p.Map = p.PoolPerZone(factor, zones)
		p.Replication = p.Replicate(factor, zones)
		return nil
	}
}

// checkReplication refuses every way to write to one of a key's servers and not to the others.
func (t *Table) checkReplication(pools yamlfile.Position) error {
	replicated := map[string]*Pool{} // by address
	for _, pool := range t.ReplicatedPools() {
		for _, server := range pool.Servers {
			replicated[server.Address] = pool
		}
	}
	for _, pool := range t.Pools {
		for i, server := range pool.Servers {
			if other := replicated[server.Address]; other != nil && other != pool {
				return pools.Key(pool.Name).Key("servers").Index(i).Errorf("%s is also in pool %q, which is replicated and so cannot share a server", server.Address, other.Name)
			}
		}
		if pool.Mirror == nil {
			continue
		}
		for _, reached := range t.Pool(pool.Mirror.To).Reach() {
			if reached.Replication != nil {
				return pools.Key(pool.Name).Key("mirror").Key("to").Errorf("pool %q is replicated, and a mirror writes to only one of a key's servers", reached.Name)
			}
		}
	}
	return nil
}
