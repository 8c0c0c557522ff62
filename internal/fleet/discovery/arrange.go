package discovery

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// serversOf takes a pool that may be nil.
func serversOf(pool *routing.Pool) (servers []routing.Found) {
	if pool == nil || pool.Undiscovered() {
		return nil
	}
	for _, server := range pool.Servers {
		servers = append(servers, routing.Found{Name: server.Name, Address: server.Address})
	}
	return servers
}

// named gives each record the name that placement knows it by: its host, with the
// port if the host has several servers. One that is in the pool keeps its name.
func (a answer) named(current []routing.Found) []routing.Found {
	ports, onHost := map[string]uint16{}, map[string]int{}
	for _, server := range current {
		address, _ := netip.ParseAddrPort(server.Address) // port 0 if an operator wrote a host name
		ports[server.Name] = address.Port()
	}
	for _, r := range a {
		onHost[r.host]++
	}
	servers := make([]routing.Found, len(a))
	for i, r := range a {
		name := fmt.Sprintf("%s:%d", r.host, r.address.Port())
		switch _, known := ports[name]; {
		case r.host == "":
			name = r.address.String()
		case !known && (onHost[r.host] == 1 || ports[r.host] == r.address.Port()):
			name = r.host
		}
		servers[i] = routing.Found{Name: name, Address: r.address.String()}
	}
	return servers
}

// arrange orders the listed servers so that the fewest change position, which some
// placements go by. dropped has the current ones whose name and address are both gone.
func arrange(current, listed []routing.Found) (servers []routing.Found, dropped []string) {
	servers, placed := make([]routing.Found, len(current)), make([]bool, len(listed))
	var gap routing.Found
	// Names come first, since an address may have passed to another server.
	for _, key := range []func(routing.Found) string{
		func(s routing.Found) string { return s.Name }, func(s routing.Found) string { return s.Address },
	} {
		index := map[string]int{}
		for j, server := range listed {
			index[key(server)] = j
		}
		for i, server := range current {
			if j, found := index[key(server)]; found && servers[i] == gap && !placed[j] {
				servers[i], placed[j] = listed[j], true
			}
		}
	}
	for i, server := range current {
		if servers[i] == gap {
			dropped = append(dropped, server.Name)
		}
	}
	for j, server := range listed {
		if placed[j] {
			continue
		}
		if i := slices.Index(servers, gap); i >= 0 {
			servers[i] = server
		} else {
			servers = append(servers, server)
		}
	}
	for i := slices.Index(servers, gap); i >= 0; i = slices.Index(servers, gap) {
		last := len(servers) - 1
		servers[i] = servers[last]
		servers = servers[:last]
	}
	return servers, dropped
}
