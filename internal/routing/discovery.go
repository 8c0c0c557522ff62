package routing

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

const (
	maxDiscoveryPools = 64
	// MaxDiscovered bounds the servers that DNS may give one pool.
	MaxDiscovered = 1024

	// discoveredMarker ends what an operator wrote. The servers that were found follow
	// as a second YAML document, so one text still gives one table everywhere.
	discoveredMarker = "\n--- # found in DNS by the leader"
)

// Discovery says where DNS lists a pool's servers: under SRV, or as the addresses of Name.
type Discovery struct {
	SRV      string        `yaml:"srv"`
	Name     string        `yaml:"name"`
	Port     int           `yaml:"port" min:"1" max:"65535"`
	Resolver string        `yaml:"resolver"` // empty for the system's
	Interval time.Duration `yaml:"interval" default:"5s" min:"10ms" max:"1h"`
}

// Discovered has the servers that were found for each pool, in their order.
type Discovered map[string][]Found

// Found is a server that DNS listed.
type Found struct {
	Name    string `yaml:"name" json:"name" required:"true"`
	Address string `yaml:"address" json:"address" required:"true"`
}

// Undiscovered reports whether the pool waits for its first answer from DNS. Its
// servers then only stand in, so that the rest can be checked, and must not be dialled.
func (p *Pool) Undiscovered() bool { return p.undiscovered }

// DiscoveryPools returns those of a table, which may be nil.
func (t *Table) DiscoveryPools() []*Pool {
	if t == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(t.DeclaredPools()), func(p *Pool) bool { return p.Discovery == nil })
}

// CheckWithoutEtcd returns an error if the table is of no use to a proxy on a routing file.
func (t *Table) CheckWithoutEtcd() error {
	if pools := t.DiscoveryPools(); len(pools) > 0 {
		return fmt.Errorf("pool %q: discovery needs etcd, to remember which servers have the keys when DNS changes, and to keep proxies agreed; a routing_file must list them", pools[0].Name)
	}
	return nil
}

// Written returns a document without the servers that were found.
func Written(document string) string {
	written, _, _ := strings.Cut(document, discoveredMarker)
	return written
}

// DiscoveredIn returns the servers that WithDiscovered added to a document.
func DiscoveredIn(document string) (Discovered, error) {
	written, list, found := strings.Cut(document, discoveredMarker)
	if !found {
		return nil, nil
	}
	var spec struct {
		Discovered Discovered `yaml:"discovered" required:"true"`
	}
	// The blank lines keep the numbers of the rest.
	_, err := yamlfile.Decode([]byte(strings.Repeat("\n", strings.Count(written, "\n")+1)+list), &spec)
	return spec.Discovered, err
}

// WithDiscovered returns what the operator wrote of a document, followed by the
// servers of those of its pools that use discovery.
func WithDiscovered(document string, found Discovered) string {
	written := Written(document)
	if len(found) == 0 {
		return written
	}
	var spec documentSpec
	if _, err := yamlfile.Decode([]byte(written), &spec); err != nil {
		return written // Parse will say why
	}
	var list []byte
	for _, pool := range slices.Sorted(maps.Keys(found)) {
		if spec.Pools[pool].Discovery == nil || len(found[pool]) == 0 {
			continue
		}
		list = fmt.Appendf(list, "  %q:\n", pool)
		for _, server := range found[pool] {
			list = fmt.Appendf(list, "    - {name: %q, address: %q}\n", server.Name, server.Address)
		}
	}
	if list == nil {
		return written
	}
	return written + discoveredMarker + "\ndiscovered:\n" + string(list)
}

// decodeDocument gives each pool that uses discovery its servers.
func decodeDocument(document []byte) (spec documentSpec, root yamlfile.Position, err error) {
	text := string(document)
	if root, err = yamlfile.Decode([]byte(Written(text)), &spec); err != nil {
		return spec, root, err
	}
	found, err := DiscoveredIn(text)
	if err != nil {
		return spec, root, err
	}
	count := 0
	for i, name := range slices.Sorted(maps.Keys(spec.Pools)) {
		pool, at := spec.Pools[name], root.Key("pools").Key(name)
		if pool.Discovery == nil {
			continue
		}
		if count++; count > maxDiscoveryPools {
			return spec, root, at.Key("discovery").Errorf("at most %d pools can use it", maxDiscoveryPools)
		}
		if err := pool.Discovery.check(at); err != nil {
			return spec, root, err
		}
		pool.takeDiscovered(found[name], i)
		spec.Pools[name] = pool
	}
	return spec, root, nil
}

func (spec *poolSpec) takeDiscovered(found []Found, index int) {
	for _, server := range found {
		spec.Servers = append(spec.Servers, serverSpec{Name: server.Name, Address: server.Address, Weight: 1})
	}
	if spec.undiscovered = len(found) == 0; !spec.undiscovered {
		return
	}
	needed := 1
	if spec.Replication != nil {
		needed = spec.Replication.Factor
	}
	for i := range needed {
		spec.Servers = append(spec.Servers, serverSpec{Address: fmt.Sprintf("undiscovered-%d.invalid:%d", index, i+1), Weight: 1})
	}
}

var domainName = regexp.MustCompile(`^([\w-]{1,63}\.)*[\w-]{1,63}\.?$`)

// check takes the pool's position. It gives a resolver its usual port.
func (d *Discovery) check(pool yamlfile.Position) error {
	for _, other := range []string{"servers", "cluster", "sentinel", "replica_reads"} {
		if pool.Key(other).Present() {
			return pool.Key(other).Errorf("does not go with discovery, where DNS lists the servers")
		}
	}
	at, key, name := pool.Key("discovery"), "srv", d.SRV
	if name == "" {
		key, name = "name", d.Name
	}
	switch {
	case (d.SRV == "") == (d.Name == ""):
		return at.Errorf("set either srv, or name and port")
	case len(name) > 254 || !domainName.MatchString(name):
		return at.Key(key).Errorf("%.80q is not a DNS name", name)
	case d.SRV != "" && d.Port != 0:
		return at.Key("port").Errorf("goes with name; SRV records have their own ports")
	case d.Name != "" && d.Port == 0:
		return at.Key("port").Errorf("a value is required with name")
	case d.Resolver == "":
		return nil
	}
	if ip, err := netip.ParseAddr(d.Resolver); err == nil {
		d.Resolver = netip.AddrPortFrom(ip, 53).String()
	}
	if resolver, err := netip.ParseAddrPort(d.Resolver); err != nil || resolver.Port() == 0 {
		return at.Key("resolver").Errorf("must be an IP address, with or without a port, not %.80q", d.Resolver)
	}
	return nil
}
