package testbed

import (
	"fmt"
	"slices"
	"strings"
)

// A Pool is one pool of a routing document. Its servers are named s0, s1 and
// so on, in order.
type Pool struct {
	Name     string
	Protocol string
	Servers  []string // addresses
	Settings []string // further lines of YAML, such as "timeout: 200ms"
}

// RedisPool describes a Redis pool over the addresses.
func RedisPool(name string, addrs ...string) Pool {
	return Pool{Name: name, Protocol: "redis", Servers: addrs}
}

// MemcachedPool describes a memcached pool over the addresses.
func MemcachedPool(name string, addrs ...string) Pool {
	return Pool{Name: name, Protocol: "memcached", Servers: addrs}
}

// With returns the pool with more settings.
func (p Pool) With(settings ...string) Pool {
	p.Settings = slices.Concat(p.Settings, settings)
	return p
}

// Routing writes a routing document. A pool that sets no timeout gets
// Patience, so that a loaded machine does not fail its requests.
func Routing(pools ...Pool) string {
	lines := []string{"pools:"}
	for _, p := range pools {
		if !slices.ContainsFunc(p.Settings, func(s string) bool { return strings.HasPrefix(s, "timeout:") }) {
			p = p.With("timeout: " + Patience.String())
		}
		lines = append(lines, "  "+p.Name+":", "    protocol: "+p.Protocol)
		for _, setting := range p.Settings {
			lines = append(lines, "    "+setting)
		}
		if len(p.Servers) > 0 {
			lines = append(lines, "    servers:")
		}
		for i, addr := range p.Servers {
			lines = append(lines, fmt.Sprintf("      - {name: s%d, address: %q}", i, addr))
		}
	}
	return strings.Join(lines, "\n") + "\n"
}
