package mcrouter

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const (
	// nextServer is the word in failover.to for a pool's own servers.
	nextServer = "next"
	longestTTL = 24 * time.Hour
)

// pool has the settings that a conversion writes.
type pool struct {
	Protocol        protocol.Name       `yaml:"protocol"`
	Placement       placement.Algorithm `yaml:"placement,omitempty"`
	Salt            string              `yaml:"salt,omitempty"`
	Timeout         string              `yaml:"timeout"`
	TLS             *struct{}           `yaml:"tls,omitempty"`
	RoutingPrefixes []string            `yaml:"routing_prefixes,omitempty,flow"`
	HotKeys         hotKeys             `yaml:"hot_keys,flow"`
	Replication     replication         `yaml:"replication,omitempty,flow"`
	Failover        failover            `yaml:"failover,omitempty,flow"`
	Prefixes        map[string]string   `yaml:"prefixes,omitempty"`
	Discovery       discovery           `yaml:"discovery,omitempty,flow"`
	Servers         []server            `yaml:"servers,omitempty"`
}

type hotKeys struct {
	Mode routing.HotKeyMode `yaml:"mode"`
}

type replication struct {
	Factor int `yaml:"factor"`
}

type failover struct {
	To  string `yaml:"to"`
	TTL string `yaml:"ttl,omitempty"`
}

type discovery struct {
	SRV string `yaml:"srv"`
}

type server struct {
	Address   string   `yaml:"address"`
	Ch3Weight *float64 `yaml:"ch3_weight,omitempty"`
	Zone      string   `yaml:"zone,omitempty"`
}

// convertRoute adds the pool that a route comes to, and returns its name.
func (c *converter) convertRoute(at *value) (string, error) {
	r, err := c.route(at)
	if err != nil {
		return "", err
	} else if name, done := c.converted[r]; done {
		return name, nil
	}
	k, err := c.findCopies(r)
	if err != nil {
		return "", err
	}
	set := r[opSet]
	p, err := c.poolOver(set, k.kept)
	if err != nil {
		return "", err
	}
	if len(k.kept) > 1 {
		err = c.replicate(&p, r, k)
	} else {
		err = c.failOver(&p, r, k)
	}
	if err != nil {
		return "", err
	}
	var names []string
	for _, s := range k.kept {
		names = append(names, s.pool().name)
	}
	c.converted[r] = c.add(strings.Join(distinct(names), "+"), p, set)
	return c.converted[r], nil
}

// poolOver returns a pool with the servers of some shards, which places keys as the first of them does.
func (c *converter) poolOver(origin flow, shards []*shardSet) (pool, error) {
	first := shards[0].servers[0]
	p := pool{Protocol: protocol.Memcached, Placement: shards[0].algorithm, Salt: shards[0].salt, HotKeys: hotKeys{routing.HotKeysDetect}}
	var timeout time.Duration
	for _, s := range shards {
		for _, from := range s.servers {
			switch {
			case from.secure != first.secure:
				return p, origin.at.errorf("%s cannot be converted: only one of %s and %s uses ssl, and a pool's servers all do or all do not", origin.kind, first.address, from.address)
			case from.pool.keepsPrefix != first.pool.keepsPrefix:
				return p, origin.at.errorf("%s cannot be converted: pools %s and %s differ in keep_routing_prefix", origin.kind, quote(first.pool.name), quote(from.pool.name))
			case from.pool.srv != "" && len(shards) > 1:
				return p, origin.at.errorf("%s cannot be converted: pool %s takes its servers from DNS; list them instead", origin.kind, quote(from.pool.name))
			case sameHost(from.address, c.options.Listen), sameHost(from.address, c.options.Admin):
				return p, from.at.errorf("the proxy would listen on this server's address; pass another with --listen or --admin")
			case from.pool.timeout != first.pool.timeout:
				c.note(origin.at, "its pools differ in server_timeout; all get the longest")
			}
			timeout = max(timeout, from.pool.timeout)
		}
		p.Servers = append(p.Servers, s.listed()...)
	}
	if p.Timeout = timeout.String(); first.secure {
		p.TLS = &struct{}{}
		c.step(first.pool.at, "the servers use ssl, and the proxy always checks their certificates; give the pool's tls the files that mcrouter's --pem flags name")
	}
	if first.pool.srv != "" {
		p.Placement, p.Salt, p.Servers, p.Discovery.SRV = "", "", nil, first.pool.srv
		c.step(first.at, "dnssrv becomes discovery, with the default placement. The file does not give the servers' order, so the cache starts cold: "+
			"stop every mcrouter first, and flush the servers whenever you switch either way. To keep it warm, list the servers in mcrouter's order and import again")
		c.step(first.at, "discovery needs etcd: set etcd.endpoints in the process file, and store the routing document with cacheproxy apply")
	}
	if !first.pool.keepsPrefix {
		p.RoutingPrefixes = c.routingPrefixes
	} else {
		c.note(first.pool.at.get("keep_routing_prefix"), "keys are stored with their routing prefixes, as before, so this pool refuses none, whichever it is")
	}
	return p, nil
}

// replicate makes each of the copies a zone, unless each is one server and so needs none.
func (c *converter) replicate(p *pool, r *route, k *copies) error {
	set, get := r[opSet], r[opGet]
	p.Replication.Factor = len(k.kept)
	addresses := map[string]bool{}
	for _, s := range p.Servers {
		if addresses[s.Address] {
			return set.at.errorf("%s cannot be converted: %s is in two of its children, and a server holds one replica of a key", set.kind, s.Address)
		}
		addresses[s.Address] = true
	}
	if sharded := slices.IndexFunc(k.kept, func(s *shardSet) bool { return !s.single() }); sharded >= 0 {
		c.zonePerCopy(p, set, k.kept, k.kept[sharded])
	} else if len(get.sure) == 1 && get.sure[0] == k.kept[0] { // the others may have fallen behind unseen
		c.zonePerCopy(p, set, k.kept, k.kept[0])
	} else {
		c.ownAsHashed(p, r, k)
	}
	c.note(set.at, "%s becomes replication with factor %d: a write is acknowledged once every replica has it, and its primary alone decides add, cas and incr. "+
		"While a replica is down, writes fail until a fleet on etcd takes it out; it is emptied and refilled when it returns", set.kind, len(k.kept))
	c.note(get.at, "%s: a read goes to one replica, and on to the others after a miss or a failure", get.kind)
	for _, s := range get.all() {
		for _, from := range s.servers {
			delete(addresses, from.address)
		}
	}
	if unread := slices.DeleteFunc(slices.Clone(k.kept), func(s *shardSet) bool { return !addresses[s.servers[0].address] }); len(unread) > 0 {
		c.note(get.at, "%s got sets but no gets; now it is a replica like the others, and may be read", list(unread))
	}
	if standIns := k.strangers(set.standIns); len(standIns) > 0 {
		c.step(set.failover, "replicas stand in for each other, so %s is left out; flush it before you go back to mcrouter", list(standIns))
	}
	c.step(set.at, "the keys are replicated, so mcrouter and cacheproxy must never use these servers at the same time: stop every mcrouter first, and put several proxies on etcd. "+
		"The first start copies each key from its primary over its other replicas. Before that, flush any server that has missed writes")
	return nil
}

// zonePerCopy takes the shards whose hash the pool is to have.
func (c *converter) zonePerCopy(p *pool, set flow, kept []*shardSet, model *shardSet) {
	p.Placement, p.Salt = model.algorithm, model.salt
	var zones []string
	servers := p.Servers
	for _, s := range kept {
		zone := unique(s.pool().name, func(name string) bool { return slices.Contains(zones, name) })
		misplaced := !s.single() && (s.algorithm != model.algorithm || s.salt != model.salt)
		for i := range s.servers {
			if servers[i].Zone = zone; misplaced {
				servers[i].Ch3Weight = nil
			}
		}
		zones, servers = append(zones, zone), servers[len(s.servers):]
		if misplaced {
			c.step(set.at, "%s has another hash or salt than %s, and a pool has one of each. So its copies start cold: flush it whenever you switch either way. "+
				"Reads find the keys in the first zone meanwhile, and the proxy copies them over", s, model)
		}
	}
	c.note(set.at, "each child of %s becomes a zone (%s) that places keys as it did. The first has the primaries, and is read unless the process file's zone names another",
		set.kind, strings.Join(zones, ", "))
}

// ownAsHashed is for servers that each have every key. If some operation hashes over them,
// then that server alone may have seen a key's cas or append, so it has to be the primary.
func (c *converter) ownAsHashed(p *pool, r *route, k *copies) {
	for _, f := range r {
		for _, s := range f.sure {
			if len(s.servers) == len(p.Servers) && k.hold(s) {
				p.Placement, p.Salt, p.Servers = s.algorithm, s.salt, s.listed()
				return
			}
		}
	}
}

// failOver gives a pool the stand-ins that sets had.
func (c *converter) failOver(p *pool, r *route, k *copies) error {
	set, own := r[opSet], k.kept[0]
	if len(set.standIns) == 0 {
		return nil
	}
	var others []*sourceServer
	var unused []*shardSet
	first, listed := set.standIns[0].pool(), map[string]bool{}
	for _, s := range own.servers {
		listed[s.address] = true
	}
	for _, s := range set.standIns {
		for _, from := range s.servers {
			if !listed[from.address] && (s == set.standIns[0] || from.pool == first) {
				listed[from.address], others = true, append(others, from)
			} else if !listed[from.address] {
				unused = append(unused, s)
			}
		}
	}
	if len(unused) > 0 {
		c.step(set.failover, "failover has one level, so %s is left out; flush it before you go back to mcrouter", list(distinct(unused)))
	}
	switch {
	case len(others) > 0:
		origin := flow{at: set.failover, kind: set.kind}
		model := &shardSet{servers: others, algorithm: placement.Ch3}
		if slices.Equal(others, set.standIns[0].servers) { // it may be another route's pool too
			model = set.standIns[0]
		}
		standIns, err := c.poolOver(origin, []*shardSet{model})
		if err != nil {
			return err
		}
		name := first.name
		if first == own.pool() {
			name += "-stand-ins"
		}
		p.Failover.To = c.add(name, standIns, origin)
	case own.single():
		c.note(set.failover, "dropped; its one server has no other to stand in for it")
		return nil
	default:
		p.Failover.To = nextServer
	}
	ttl := "10s (failover.ttl)"
	if set.standInTTL > 0 {
		p.Failover.TTL = min(set.standInTTL, longestTTL).String()
		ttl = p.Failover.TTL
	}
	c.note(set.failover, "becomes failover to %s: once a server is found down, all commands for its keys go to stand-ins, where they start absent and live for at most %s. "+
		"The server is cleaned of them before it returns. At most half the pool is out at once, and proxies that share servers need etcd for this", quote(p.Failover.To), ttl)
	return nil
}

// add returns a pool's name in the document, which may have it already.
func (c *converter) add(name string, p pool, origin flow) string {
	for _, known := range c.order {
		if reflect.DeepEqual(c.document.Pools[known], p) {
			return known
		}
	}
	return c.addNew(name, p, origin)
}

func (c *converter) addNew(name string, p pool, origin flow) string {
	name = unique(name, func(name string) bool { return c.origins[name].at != nil || strings.EqualFold(name, nextServer) })
	c.document.Pools[name], c.origins[name], c.order = p, origin, append(c.order, name)
	return name
}

func unique(name string, taken func(string) bool) string {
	name = cmp.Or(strings.TrimSpace(fmt.Sprintf("%.60s", name)), "pool")
	choice := name
	for n := 2; taken(choice); n++ {
		choice = fmt.Sprint(name, "-", n)
	}
	return choice
}

// checkDocument has the routing document's own rules judge it, and reports a fault at the route that it came from.
func (c *converter) checkDocument(root *value) error {
	var fault *yamlfile.Error
	if err := c.document.Check(); !errors.As(err, &fault) {
		return err
	}
	origin := flow{at: root, kind: "the route"}
	for _, name := range c.order {
		for _, spelt := range []string{name, quote(name)} {
			if strings.HasPrefix(fault.Path+".", "pools."+spelt+".") {
				origin = c.origins[name]
			}
		}
	}
	return origin.at.errorf("%s cannot be converted: in %s, %s: %s", origin.kind, importer.RoutingFile, fault.Path, fault.Cause)
}

// sameHost reports whether a server's address plainly leads to a listener of the proxy's own.
func sameHost(server, listener string) bool {
	host, port, err := routing.ParseHostPort(server)
	ownHost, ownPort, ownErr := routing.ParseHostPort(listener)
	local := []string{"localhost", "127.0.0.1", "::1", "0.0.0.0", "::", ""}
	return server == listener || err == nil && ownErr == nil && port == ownPort && slices.Contains(local, host) && slices.Contains(local, ownHost)
}
