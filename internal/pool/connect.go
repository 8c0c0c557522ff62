package pool

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const dialTimeout = 2 * time.Second

const noPrimary = "has no known primary: no sentinel that answers knows the name, or the server that they name is not a working primary"

var errNoPrimary = errors.New("the master " + noPrimary)

// Target identifies a server. A change to any field needs a new connection.
type Target struct {
	Pool, Server     string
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
	target := Target{Pool: pool.Name, Server: server.Name, Protocol: pool.Protocol, Access: pool.Access}
	target.Cluster, target.Sentinel = pool.IsCluster(), len(pool.Sentinel) > 0
	if !pool.Unresolved(index) {
		target.Network, target.Address = routing.SplitAddress(server.Address)
	}
	return target
}

// TargetAt describes the server at a place.
func TargetAt(place routing.Place) Target { return TargetOf(place.Pool, place.Server) }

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

// Resolver looks up host names; *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Connect opens an ordinary blocking connection, ready for commands, for work
// off the event loops such as probes and sweeps.
func Connect(ctx context.Context, target Target) (net.Conn, error) {
	conn, _, err := connect(ctx, net.DefaultResolver, target)
	return conn, err
}

// connect also returns the address that a host name led to.
func connect(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
	conn, peer, err := reach(ctx, resolver, target)
	if err != nil {
		return nil, peer, err
	}
	conn, err = handshake(ctx, conn, target)
	return conn, peer, err
}

func reach(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
	if target.unresolved() {
		return nil, netip.Addr{}, errNoPrimary
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	host, port, named := target.hostName()
	if !named {
		conn, err := dialer.DialContext(ctx, target.Network, target.Address)
		return conn, netip.Addr{}, err
	}
	peers, err := resolve(ctx, resolver, host)
	for _, peer := range peers {
		var conn net.Conn
		if conn, err = dialer.DialContext(ctx, target.Network, net.JoinHostPort(peer.String(), port)); err == nil {
			return conn, peer, nil
		}
	}
	return nil, netip.Addr{}, err
}

func resolve(ctx context.Context, resolver Resolver, host string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	peers, err := resolver.LookupNetIP(ctx, "ip", host)
	if err == nil && len(peers) == 0 {
		err = errors.New("the name has no address")
	}
	for i, peer := range peers {
		peers[i] = peer.Unmap()
	}
	return peers, err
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
