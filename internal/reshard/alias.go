package reshard

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const lookupTimeout = 2 * time.Second

// checkAliases fails if a destination is a source under another spelling of its
// address. Its own keys would pass for strays, or be moved onto themselves.
func checkAliases(ctx context.Context, change *diff.Change) error {
	sources := map[string][]*diff.Node{}
	for _, node := range change.Nodes {
		if node.Source {
			for _, socket := range resolve(ctx, node.Address) {
				sources[socket] = append(sources[socket], node)
			}
		}
	}
	for _, node := range change.Nodes {
		if !node.Destination {
			continue
		}
		for _, socket := range resolve(ctx, node.Address) {
			for _, source := range sources[socket] {
				if source != node && source.Database == node.Database {
					return fmt.Errorf("%s and %s are one server, which went unseen as it did not answer at both addresses; apply the edit again", source.Old, node.New)
				}
			}
		}
	}
	return nil
}

// resolve gives nothing for an address that leads nowhere, which the sweep then
// finds for itself.
func resolve(ctx context.Context, address string) (sockets []string) {
	network, address := routing.SplitAddress(address)
	if network == "unix" {
		if path, err := filepath.EvalSymlinks(address); err == nil {
			sockets = append(sockets, path)
		}
		return sockets
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	host, port, _ := net.SplitHostPort(address)
	ips, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for _, ip := range ips {
		if ip = ip.Unmap(); ip.IsUnspecified() {
			ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
		}
		sockets = append(sockets, net.JoinHostPort(ip.String(), port))
	}
	return sockets
}
