package routing

import (
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const maxReplicas = 16 // of one server

// ReplicaReads lets a pool's replicas answer reads, which may then be stale.
type ReplicaReads struct {
	Mode          ReadMode      `yaml:"mode" default:"prefer_replica" oneof:"primary prefer_replica same_zone"`
	MaxLag        time.Duration `yaml:"max_lag" default:"5s" min:"1s" max:"24h"`
	OnPrimaryDown PrimaryDown   `yaml:"on_primary_down" default:"fail" oneof:"fail replica"`
	// Zones lists each zone's addresses, hosts and networks.
	Zones map[string][]string `yaml:"zones"`
}

// ReadMode says who answers reads while the primary is up.
type ReadMode string

// The values of ReadMode.
const (
	ReadPrimary       ReadMode = "primary"
	ReadPreferReplica ReadMode = "prefer_replica"
	ReadSameZone      ReadMode = "same_zone"
)

// PrimaryDown says who answers reads while the primary is down.
type PrimaryDown string

// PrimaryDownReplica sends them to a replica that was in step until then.
const PrimaryDownReplica PrimaryDown = "replica"

// A Replica is a copy of a server that Redis keeps.
type Replica struct {
	Address string       `json:"address"`
	State   ReplicaState `json:"state"`
}

// ReplicaState says whether a replica is fit to read.
type ReplicaState string

const (
	// ReplicaUnfit is unchecked, unreachable, loading, unlinked or lagging, or its
	// primary is giving a slot away.
	ReplicaUnfit ReplicaState = "unfit"
	// ReplicaInStep is within max_lag of its primary.
	ReplicaInStep ReplicaState = "in_step"
	// ReplicaOrphaned was in step until its primary went down.
	ReplicaOrphaned ReplicaState = "orphaned"
)

// InZone reports whether the zone lists an address, its host or its network.
func (r *ReplicaReads) InZone(zone, address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return slices.ContainsFunc(r.Zones[zone], func(member string) bool {
		network, err := netip.ParsePrefix(member)
		return member == address || member == host || err == nil && network.Contains(ip)
	})
}

func (p *Pool) setReplicas(spec poolSpec, at yamlfile.Position) error {
	if p.ReplicaReads = spec.ReplicaReads; p.ReplicaReads != nil {
		section := at.Key("replica_reads")
		if p.Protocol != protocol.Redis {
			return section.Errorf("needs protocol: redis")
		}
		if p.ReplicaReads.Mode == ReadSameZone && len(p.ReplicaReads.Zones) == 0 {
			return section.Key("mode").Errorf("same_zone needs zones, such as {east: [10.0.1.0/24]}")
		}
		for _, zone := range slices.Sorted(maps.Keys(p.ReplicaReads.Zones)) {
			if err := checkName(zone, section.Key("zones").Key(zone)); err != nil {
				return err
			}
		}
	}
	for i, server := range spec.Servers {
		list := at.Key("servers").Index(i).Key("replicas")
		if len(server.Replicas) > maxReplicas || len(server.Replicas) > 0 && p.Protocol != protocol.Redis {
			return list.Errorf("only a Redis server has replicas, and at most %d", maxReplicas)
		}
		for j, address := range server.Replicas {
			if err := CheckDialAddress(address); err != nil {
				return list.Index(j).Errorf("%v", err)
			}
			p.Servers[i].Replicas = append(p.Servers[i].Replicas, Replica{address, ReplicaUnfit})
		}
	}
	return nil
}
