package mcrouter

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// defaultTimeout is that of mcrouter's --server-timeout, in milliseconds.
const defaultTimeout = 1000

// missingWeight is what WeightedCh3 gives the servers that its list is too short for.
const missingWeight = 0.5

// A sourcePool is one of mcrouter's: a list of servers, which routes use as they like.
type sourcePool struct {
	at          *value
	name        string
	servers     []*sourceServer
	srv         string // in place of servers
	weights     *value
	timeout     time.Duration
	keepsPrefix bool
}

type sourceServer struct {
	at      *value
	pool    *sourcePool
	address string
	secure  bool
}

// pool takes a pool's name, or a pool that is written in place.
func (c *converter) pool(at *value) (*sourcePool, error) {
	name := at
	if at.is(anObject) {
		name = at.get("name")
	}
	if !name.is(aString) {
		return nil, at.errorf("a pool is a name, or an object that has one")
	}
	if at.is(anObject) {
		if err := define(c.poolSources, name.text, at); err != nil {
			return nil, err
		}
	}
	if c.pools[name.text] == nil {
		source, err := c.inherited(name, 0)
		if err != nil {
			return nil, err
		}
		if c.pools[name.text], err = c.readPool(name.text, source); err != nil {
			return nil, err
		}
	}
	return c.pools[name.text], nil
}

// define refuses a second meaning for a name. mcrouter would use whichever it met first.
func define(names map[string]*value, name string, v *value) error {
	if first := names[name]; first != nil && !first.equal(v) {
		return v.errorf("%s is already the name of %s, on line %d", quote(name), first.path, first.line)
	} else if first == nil {
		names[name] = v
	}
	return nil
}

// inherited returns a pool's object, with the keys that it takes from others.
func (c *converter) inherited(name *value, depth int) (*value, error) {
	source := c.poolSources[name.text]
	switch {
	case !name.is(aString):
		return nil, name.expect(aString)
	case source == nil:
		return nil, name.errorf("the file has no pool %s", quote(name.text))
	case depth > maxDepth:
		return nil, name.errorf("pools inherit from each other in a cycle")
	}
	c.used[source] = true
	if err := c.vet(source, "a pool", poolSettings); err != nil || source.get("inherit") == nil {
		return source, err
	}
	parent, err := c.inherited(source.get("inherit"), depth+1)
	if err != nil {
		return nil, err
	}
	merged := *source
	merged.items = slices.Concat(source.items, parent.items) // get finds the first
	return &merged, nil
}

func (c *converter) readPool(name string, at *value) (*sourcePool, error) {
	keeps, keepsErr := at.get("keep_routing_prefix").flag()
	timeout, timeoutErr := at.get("server_timeout").numberOr(defaultTimeout, 1, 1000000)
	defaults, defaultsErr := poolTransport(at)
	list := at.get("servers")
	if err := cmp.Or(keepsErr, timeoutErr, defaultsErr, list.expect(anArray)); err != nil {
		return nil, err
	}
	if n := len(list.list()); n == 0 || n > placement.MaxServers {
		return nil, cmp.Or(list, at).errorf("a pool must have 1 to %d servers, not %d", placement.MaxServers, n)
	}
	p := &sourcePool{at: at, name: name, weights: at.get("weights"), keepsPrefix: keeps, timeout: time.Duration(timeout) * time.Millisecond}
	listed := map[string]bool{}
	for _, item := range list.items {
		if !item.is(aString) {
			return nil, item.errorf("a server must be an address; a route in its place cannot be converted")
		}
		s := &sourceServer{at: item, pool: p}
		address, t, err := parseServer(item.text, defaults)
		if srv, isSRV := strings.CutPrefix(item.text, "dnssrv:"); isSRV && len(list.items) == 1 && srv != "" {
			p.srv, address, t = srv, item.text, defaults
		} else if err != nil {
			return nil, item.errorf("%v", err)
		}
		if s.address, s.secure = address, t.security == "ssl"; listed[address] {
			return nil, item.errorf("%s is listed twice, and a pool here has one position for each server", quote(address))
		} else if why := t.objection(); why != "" {
			return nil, item.errorf("%s", why)
		}
		listed[address], p.servers = true, append(p.servers, s)
	}
	return p, nil
}

// A transport is how mcrouter talks to a server, in the words of a server's address.
type transport struct{ protocol, security, compression string }

func poolTransport(at *value) (transport, error) {
	ssl, sslErr := at.get("use_ssl").flag()
	compressed, compressedErr := at.get("enable_compression").flag()
	t := transport{security: "plain", compression: "notcompressed"}
	if ssl {
		t.security = "ssl"
	}
	if compressed {
		t.compression = "compressed"
	}
	protocol, protocolErr := at.get("protocol").textOr("ascii")
	security, securityErr := at.get("security_mech").textOr(t.security)
	t.protocol, t.security = strings.ToLower(protocol), security
	return t, cmp.Or(sslErr, compressedErr, protocolErr, securityErr)
}

func (t transport) objection() string {
	switch {
	case t.protocol != "ascii":
		return "the protocol " + quote(t.protocol) + " cannot be converted; the proxy speaks only ascii to servers"
	case t.security != "plain" && t.security != "ssl":
		return "the security " + quote(t.security) + " cannot be converted; only plain and ssl can"
	case t.compression != "notcompressed":
		return "the compression " + quote(t.compression) + " cannot be converted"
	}
	return ""
}

// parseServer reads host:port, [IPv6]:port or unix:/path, and then the parts of a transport.
func parseServer(text string, t transport) (string, transport, error) {
	if strings.HasPrefix(text, "dnssrv:") {
		return "", t, errors.New("dnssrv: needs a name, and must be the pool's only server")
	}
	host, rest, _ := strings.Cut(text, ":")
	if bracketed, isV6 := strings.CutPrefix(text, "["); isV6 {
		host, rest, _ = strings.Cut(bracketed, "]:")
	}
	parts := strings.Split(rest, ":")
	address := "unix:" + parts[0]
	port, err := strconv.ParseUint(parts[0], 10, 16)
	if len(parts) > 4 || host != "unix" && err != nil {
		return "", t, errors.New("a server is host:port, [IPv6]:port or unix:/path, and then perhaps :protocol:security")
	} else if host != "unix" {
		address = net.JoinHostPort(host, strconv.FormatUint(port, 10))
	}
	parts = append(parts, "", "", "")
	t = transport{cmp.Or(parts[1], t.protocol), cmp.Or(parts[2], t.security), cmp.Or(parts[3], t.compression)}
	return address, t, routing.CheckDialAddress(address)
}

// A shardSet is servers among which a hash shares out the keys. It may be one server.
type shardSet struct {
	servers   []*sourceServer
	algorithm placement.Algorithm
	salt      string
	weights   []float64 // for Ch3; nil if all are 1
}

func (s *shardSet) pool() *sourcePool { return s.servers[0].pool }

func (s *shardSet) single() bool { return len(s.servers) == 1 && s.pool().srv == "" }

func (s *shardSet) String() string {
	if p := s.pool(); s.single() && len(p.servers) > 1 {
		return "server " + s.servers[0].address + " of pool " + quote(p.name)
	}
	return "pool " + quote(s.pool().name)
}

// shards returns the same pointer whenever keys have the same places.
func (c *converter) shards(s *shardSet) *shardSet {
	if s.single() {
		s.algorithm, s.salt, s.weights = placement.Ch3, "", nil
	}
	var id strings.Builder
	fmt.Fprint(&id, s.algorithm, strconv.Quote(s.salt), s.weights)
	for _, server := range s.servers {
		id.WriteString(strconv.Quote(server.address) + strconv.FormatBool(server.secure) + strconv.FormatBool(server.pool.keepsPrefix))
	}
	c.shardSets[id.String()] = cmp.Or(c.shardSets[id.String()], s)
	return c.shardSets[id.String()]
}

// hashed shares out keys as a route's hash says: a function's name, an object with hash_func
// and salt, or nil. weights are those of the servers' pool.
func (c *converter) hashed(what string, servers []*sourceServer, hash, weights *value) (*shardSet, error) {
	function := hash
	if hash.is(anObject) {
		function = hash.get("hash_func")
	}
	usual := "Ch3"
	if weights.is(anArray) && len(weights.items) == len(servers) { // or mcrouter ignores them
		usual = "WeightedCh3"
	} else if weights != nil {
		c.note(weights, "dropped; it does not have one weight for each server, so mcrouter ignores it too")
		weights = nil
	}
	name, nameErr := function.textOr(usual)
	salt, saltErr := hash.get("salt").textOr("")
	if err := cmp.Or(nameErr, saltErr); err != nil {
		return nil, err
	}
	weights = cmp.Or(hash.get("weights"), weights)
	s := &shardSet{servers: servers, algorithm: placement.Algorithm(strings.ToLower(name)), salt: salt}
	var err error
	switch {
	case s.single():
	case s.algorithm == "weightedch3" && weights == nil:
		err = function.errorf("%s hashes by WeightedCh3, and has no weights", what)
	case s.algorithm == "weightedch3":
		s.algorithm = placement.Ch3
		s.weights, err = readWeights(weights, len(servers))
	case !s.algorithm.FromMcrouter():
		err = function.errorf("%s hashes by %s, and only Ch3, WeightedCh3 and Crc32 can be converted", what, quote(name))
	case weights != nil:
		c.note(weights, "dropped; the route hashes by %s, so mcrouter ignores it too", name)
	}
	return c.shards(s), err
}

func readWeights(list *value, servers int) ([]float64, error) {
	weights := slices.Repeat([]float64{missingWeight}, servers)
	for i, item := range list.items[:min(servers, len(list.items))] {
		weight, err := strconv.ParseFloat(item.text, 64)
		if weights[i] = weight; err != nil || !item.is(aNumber) || weight < 0 || weight > 1 {
			return nil, item.errorf("a weight must be a number from 0 to 1")
		}
	}
	if slices.Min(weights) == 1 {
		weights = nil
	}
	return weights, list.expect(anArray)
}

// listed returns the servers as a routing document has them.
func (s *shardSet) listed() (servers []server) {
	for i, from := range s.servers {
		if servers = append(servers, server{Address: from.address}); s.weights != nil {
			servers[i].Ch3Weight = &s.weights[i]
		}
	}
	return servers
}
