package pool

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"
)

const dialTimeout = 2 * time.Second

const noPrimary = "has no known primary: no sentinel that answers knows the name, or the server that they name is not a working primary"

var errNoPrimary = errors.New("the master " + noPrimary)

// Resolver looks up host names; *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// connect opens a socket that is ready for commands, for a Backend or a Client. It
// also returns the address that a host name led to.
func connect(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
	conn, peer, err := dialSocket(ctx, resolver, target)
	if err != nil {
		return nil, peer, err
	}
	conn, err = handshake(ctx, conn, target)
	return conn, peer, err
}

func dialSocket(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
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
