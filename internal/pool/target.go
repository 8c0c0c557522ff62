package pool

import (
	"net"
	"net/netip"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Target identifies a server. A change to any field needs a new connection.
type Target struct {
	Pool, Server     string // the pool is the declared one
	Number           int    // of the database, as clients know it
	Network, Address string // empty for a Sentinel master with no known primary
	Protocol         protocol.Name
	// Cluster has calls kept for redirects, and Replica has them read a replica.
	Cluster, Replica bool
	Sentinel         bool // the sentinels say which server is the primary
	RESP3            bool
	Access           routing.Access
}

// TargetOf describes the server at an index of a pool.
func TargetOf(pool *routing.Pool, index int) Target {
	server := pool.Servers[index]
	target := Target{Pool: pool.Declared(), Number: pool.Number, Server: server.Name, Protocol: pool.Protocol, Access: pool.Access}
	target.Cluster, target.Sentinel = pool.IsCluster(), len(pool.Sentinel) > 0
	if !pool.Unresolved(index) {
		target.Network, target.Address = routing.SplitAddress(server.Address)
	}
	return target
}

// TargetAt describes the server at a place.
func TargetAt(place routing.Place) Target { return TargetOf(place.Pool, place.Server) }

// First returns the same server in its pool's first database, which stands for all.
func (t Target) First() Target { return t.Database(0) }

// Database returns the same server in one of its pool's databases.
func (t Target) Database(number int) Target {
	t.Access.Database, t.Number = t.Access.Database-t.Number+number, number
	return t
}

func (t Target) unresolved() bool { return t.Address == "" }

// ReplicaOf describes a replica of the server at an index of a pool.
func ReplicaOf(pool *routing.Pool, index int, address string) Target {
	target := TargetOf(pool, index)
	target.Server, target.Replica = address, true
	target.Network, target.Address = routing.SplitAddress(address)
	return target
}

// TargetsIn gives each server and replica that the event loops may use, with its timeout.
func TargetsIn(view *plan.View) map[Target]time.Duration {
	tables := []*routing.Table{view.Table}
	if view.Change != nil {
		tables = []*routing.Table{view.Change.Old, view.Change.New, view.Table} // the one in force prevails
	}
	timeouts := map[Target]time.Duration{}
	for _, table := range tables {
		for _, p := range table.Pools {
			for index, server := range p.Servers {
				timeouts[TargetOf(p, index)] = p.Timeout
				for _, replica := range server.Replicas {
					timeouts[ReplicaOf(p, index, replica.Address)] = p.Timeout
				}
			}
		}
	}
	return timeouts
}

// needsPrimary is false where package topology finds out the roles.
func (t Target) needsPrimary() bool {
	return t.Protocol == protocol.Redis && !t.Cluster && !t.Sentinel && !t.Replica
}

// hostName splits the address if its host needs resolving.
func (t Target) hostName() (host, port string, named bool) {
	host, port, err := net.SplitHostPort(t.Address)
	if t.Network != "tcp" || err != nil {
		return "", "", false
	}
	_, err = netip.ParseAddr(host)
	return host, port, err != nil
}
