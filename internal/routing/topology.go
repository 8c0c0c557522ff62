package routing

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// maxSeeds bounds the addresses listed under cluster or sentinel.
const maxSeeds = 64

// unknownPrimary starts the address of a Sentinel master that has no primary.
const unknownPrimary = "unknown:"

// A Topology is what the servers themselves say of each pool whose document
// leaves something open: a Cluster's primaries and slots, the addresses behind
// Sentinel's names, and the state of replicas.
type Topology map[string][]Shard

// Equal reports whether two topologies are alike in every way.
func (t Topology) Equal(other Topology) bool {
	return maps.EqualFunc(t, other, func(a, b []Shard) bool { return slices.EqualFunc(a, b, Shard.Equal) })
}

// A Shard is one primary with its replicas.
type Shard struct {
	Name     string
	Address  string // empty if there is no primary
	Slots    []SlotRange
	Replicas []Replica
}

// A SlotRange includes both ends.
type SlotRange struct{ First, Last int }

// Equal reports whether two shards are alike in every way.
func (s Shard) Equal(other Shard) bool {
	return s.Name == other.Name && s.Address == other.Address &&
		slices.Equal(s.Slots, other.Slots) && slices.Equal(s.Replicas, other.Replicas)
}

// IsCluster reports whether the pool is a Redis Cluster.
func (p *Pool) IsCluster() bool { return len(p.Cluster) > 0 }

// Managed reports whether Redis decides where the pool's keys live.
func (p *Pool) Managed() bool { return p.IsCluster() || len(p.Sentinel) > 0 }

// Unresolved reports whether a server is a Sentinel master with no known primary.
// Its address then only tells it from other servers, and must not be dialled.
func (p *Pool) Unresolved(index int) bool {
	server := &p.Servers[index]
	name, marked := strings.CutPrefix(server.Address, unknownPrimary)
	return len(p.Sentinel) > 0 && marked && name == server.Name
}

// SameServer compares addresses. That of an unresolved master is only its name,
// which means the same in two pools if they share a sentinel.
func (p Place) SameServer(other Place) bool {
	if p.Address() != other.Address() {
		return false
	}
	return !p.Pool.Unresolved(p.Server) || slices.ContainsFunc(p.Pool.Sentinel, func(sentinel string) bool { return slices.Contains(other.Pool.Sentinel, sentinel) })
}

// Resolve returns the table with a topology filled in. Until then a Cluster is
// one server at its first seed, and a Sentinel master cannot be reached.
func (t *Table) Resolve(topology Topology) *Table {
	if len(topology) == 0 {
		return t
	}
	return t.edited(func(pool *Pool) { *pool = *pool.Resolve(topology) })
}

// Resolve is Table.Resolve for one pool, whose links to others it leaves as they are.
func (p *Pool) Resolve(topology Topology) *Pool {
	clone := *p
	if shards := topology[p.Declared()]; len(shards) > 0 {
		clone.take(shards)
	}
	return &clone
}

// ShardDigest sums up a managed pool's primaries and their slots, the same on
// every proxy that has found the same. It is zero until they are known.
func (p *Pool) ShardDigest() uint64 { return p.shardDigest }

func digestShards(shards []Shard) uint64 {
	var text []byte
	for _, shard := range shards {
		text = fmt.Appendln(text, shard.Name, shard.Address, shard.Slots)
	}
	return max(xxhash.Sum64(text), 1)
}

func (p *Pool) take(shards []Shard) {
	if p.Managed() {
		p.shardDigest = digestShards(shards)
	}
	if p.IsCluster() {
		slots := &placement.SlotTable{} // a slot that nobody has goes to a server that will say so
		p.Servers = make([]Server, len(shards))
		for i, shard := range shards {
			p.Servers[i] = Server{Name: shard.Name, Weight: 1}
			for _, r := range shard.Slots {
				for slot := r.First; slot <= r.Last; slot++ {
					slots[slot] = uint16(i)
				}
			}
		}
		p.Map = slots.Map(p.Scheme, p.weights())
		owned := make([]bool, len(shards))
		for _, owner := range slots {
			owned[owner] = true
		}
		for i, shard := range shards {
			if !owned[i] {
				p.slotless = append(p.slotless, shard.Name)
			}
		}
	}
	p.Servers = slices.Clone(p.Servers)
	for _, shard := range shards {
		if i := p.ServerNamed(shard.Name); i >= 0 {
			p.Servers[i].Replicas = shard.Replicas
			if p.Managed() && shard.Address != "" {
				p.Servers[i].Address = shard.Address
			}
		}
	}
}

// Slotless names the servers of a Cluster that have no slot.
func (p *Pool) Slotless() []string { return slices.Clip(p.slotless) }

// TagFor returns a hash tag that a Cluster places on a server, which must have a
// slot. Different salts tend to give different slots.
func (p *Pool) TagFor(server string, salt uint32) string {
	for n := uint64(salt); ; n++ {
		if tag := strconv.FormatUint(n, 36); p.Servers[p.Place([]byte(tag))].Name == server {
			return tag
		}
	}
}

// completeManaged checks a Cluster or Sentinel pool, and gives it servers that
// stand in until its topology is known.
func (spec *poolSpec) completeManaged(at yamlfile.Position) error {
	key, seeds := "cluster", spec.Cluster
	if !at.Key(key).Present() {
		if key, seeds = "sentinel", spec.Sentinel; !at.Key(key).Present() {
			return nil
		}
	}
	if spec.Protocol != protocol.Redis {
		return at.Key(key).Errorf("needs protocol: redis")
	}
	if len(seeds) == 0 || len(seeds) > maxSeeds {
		return at.Key(key).Errorf("there must be 1 to %d addresses, not %d", maxSeeds, len(seeds))
	}
	for i, seed := range seeds {
		if err := CheckDialAddress(seed); err != nil {
			return at.Key(key).Index(i).Errorf("%v", err)
		}
	}
	excluded := []string{"failover"}
	if key == "cluster" {
		excluded = append(excluded, "sentinel", "servers", "placement", "hash", "hash_tag", "database")
		spec.Placement, spec.Servers = placement.Slots, []serverSpec{{Name: "cluster", Address: seeds[0], Weight: 1}}
	}
	for _, other := range excluded {
		if at.Key(other).Present() {
			return at.Key(other).Errorf("does not go with %s, where Redis decides this", key)
		}
	}
	if key == "cluster" {
		return nil
	}
	for i := range spec.Servers {
		server := &spec.Servers[i]
		if server.Name == "" || server.Address != "" || len(server.Replicas) > 0 {
			return at.Key("servers").Index(i).Errorf("with sentinel, a server is a master's name, and has no address or replicas")
		}
		server.Address = unknownPrimary + server.Name
	}
	return nil
}

// setSentinelAccess gives sentinels the pool's TLS and no login, unless spec says.
func (p *Pool) setSentinelAccess(spec *accessSpec, at yamlfile.Position) (err error) {
	switch {
	case spec == nil:
		p.SentinelAccess = Access{Secure: p.Access.Secure, TLS: p.Access.TLS}
	case len(p.Sentinel) == 0:
		err = at.Errorf("needs sentinel")
	case spec.Database != 0:
		err = at.Key("database").Errorf("a sentinel has no databases")
	default:
		p.SentinelAccess, err = spec.access(p.Protocol, nil, at)
	}
	return err
}
