// Package clustermode makes listeners look like the nodes of a Redis Cluster.
//
// Each proxy reports its listeners, and the leader lists a few of each group in the
// plan. Every node answers for every key, so the slots only spread clients' requests,
// and a client with an old map is redirected only by a proxy that is about to stop.
//
// For the same reason such a client never learns of a new node. Were each node to list
// its own slots' keys, that client's scans would miss the new node's for good. So the
// node that joined first lists all keys, and the others none: whatever has joined or
// left since, it is in every map that has a node which has stayed.
package clustermode

import (
	"crypto/sha1"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Advertised completes a listener's advertise with the address that it is bound to.
func Advertised(l *config.Listener, bound net.Addr) string {
	if _, _, err := net.SplitHostPort(l.Advertise); err == nil {
		return l.Advertise
	}
	at, _ := netip.ParseAddrPort(bound.String())
	host := l.Advertise
	switch {
	case host != "":
	case at.Addr().IsUnspecified():
		host = ownHost()
	default:
		host = at.Addr().WithZone("").String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(at.Port())))
}

// ownHost is the first IPv4 address that other hosts might reach, or else such an IPv6
// one, or else loopback. Bridges for containers come after a host's own interfaces.
func ownHost() string {
	var found []net.IP
	interfaces, _ := net.Interfaces()
	for _, one := range interfaces {
		if one.Flags&net.FlagRunning == 0 || one.Flags&net.FlagLoopback != 0 {
			continue
		}
		addresses, _ := one.Addrs()
		for _, address := range addresses {
			if network, ok := address.(*net.IPNet); ok && network.IP.IsGlobalUnicast() {
				found = append(found, network.IP)
			}
		}
	}
	if len(found) == 0 {
		return "127.0.0.1"
	}
	return found[max(0, slices.IndexFunc(found, func(ip net.IP) bool { return ip.To4() != nil }))].String()
}

// NodeOf describes a listener whose Advertise is complete.
func NodeOf(l *config.Listener) plan.ClusterNode {
	host, _, _ := net.SplitHostPort(l.Advertise)
	group := plan.ClusterGroup{Pool: l.Pool, TLS: l.TLS != nil, Loopback: strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()}
	var rights []string
	for _, permission := range l.Allow {
		rights = append(rights, string(permission))
	}
	for _, user := range l.Users {
		rights = append(rights, fmt.Sprintf("%q %t %q", user.Name, user.ReadOnly, slices.Sorted(slices.Values(user.KeyPrefixes))))
	}
	if slices.Sort(rights); len(rights) > 0 {
		group.Rights = digest(strings.Join(slices.Compact(rights), "\n"))[:16]
	}
	return plan.ClusterNode{ClusterGroup: group, Address: l.Advertise}
}

// digest has the 40 hexadecimal digits of a node's ID.
func digest(text string) string {
	sum := sha1.Sum([]byte(text))
	return hex.EncodeToString(sum[:])
}
