package mcrouter

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// defaultExptime is FailoverWithExptimeRoute's, in seconds.
const defaultExptime = 60

// maxReach bounds the memory for a small file whose routes each name many others.
const maxReach = 1 << 18

// findNames registers the routes that have a name, which any other may use.
func (c *converter) findNames(v *value) error {
	if name := v.get("name"); name.is(aString) && v.get("type").is(aString) && v.key != "pool" && v.key != "policies" {
		if err := define(c.handles, name.text, v); err != nil {
			return err
		}
	}
	for _, item := range v.list() {
		if err := c.findNames(item); err != nil {
			return err
		}
	}
	return nil
}

// route is routes for a place that takes exactly one.
func (c *converter) route(v *value) (*route, error) {
	routes, err := c.routes(v)
	if err != nil {
		return nil, err
	} else if len(routes) != 1 {
		return nil, v.errorf("this gives %d routes, and one is needed. PoolRoute|NAME hashes over a pool, and Pool|NAME lists its servers", len(routes))
	}
	return routes[0], nil
}

// routes reads a route in any spelling. A list gives several, and so does a Pool.
func (c *converter) routes(v *value) (routes []*route, err error) {
	if v == nil {
		return nil, nil
	} else if known, isKnown := c.known[v]; isKnown {
		return known, nil
	}
	if c.depth++; c.depth > maxDepth {
		return nil, v.errorf("routes are nested more than %d deep, or name each other in a cycle", maxDepth)
	}
	switch c.used[v] = true; v.kind {
	case anArray:
		routes, err = c.flatten(v)
	case anObject:
		if !v.get("type").is(aString) {
			return nil, v.errorf("a route needs a type")
		}
		routes, err = c.typed(v.get("type").text, v, v)
	case aString:
		routes, err = c.abbreviated(v)
	default:
		err = v.errorf("a route must be an object, a list or a string")
	}
	if c.depth--; err != nil {
		return nil, err
	}
	for _, r := range routes {
		c.reach += len(r[opGet].sure) + len(r[opGet].maybe) + len(r[opGet].standIns)
	}
	if c.reach > maxReach {
		return nil, v.errorf("the routes are too large: they lead to pools and servers in over %d ways", maxReach)
	}
	c.known[v] = routes
	return routes, nil
}

func (c *converter) flatten(list *value) (routes []*route, err error) {
	for _, item := range list.items {
		more, err := c.routes(item)
		if err != nil {
			return nil, err
		}
		if routes = append(routes, more...); len(routes) > placement.MaxServers {
			return nil, list.errorf("has more than %d routes", placement.MaxServers)
		}
	}
	return routes, nil
}

// abbreviated reads a name, or a type and its argument with a bar between.
func (c *converter) abbreviated(v *value) ([]*route, error) {
	if named := c.handles[v.text]; named != nil || v.text == "" {
		return c.routes(named)
	}
	kind, rest, _ := strings.Cut(v.text, "|")
	return c.typed(kind, v, &value{kind: aString, text: rest, line: v.line, path: v.path})
}

// typed takes a route's object as its argument, or else the rest of its abbreviation.
func (c *converter) typed(kind string, at, argument *value) ([]*route, error) {
	what := kind
	if name := at.get("name"); name.is(aString) {
		what += " " + quote(name.text)
	}
	s, convertible := routeSettings[kind]
	switch {
	case kind == "Pool":
		return c.eachServer(at, argument)
	case refusedRoutes[kind] != "":
		return nil, at.errorf("%s cannot be converted: %s", what, refusedRoutes[kind])
	case !convertible && plainKey.MatchString(kind) && strings.HasSuffix(kind, "Route"):
		return nil, at.errorf("%s cannot be converted: the import knows no equivalent", what)
	case !convertible:
		return nil, at.errorf("%s is neither a named handle nor a type of route that the import knows", quote(kind))
	case argument.is(anObject):
		if err := c.vet(argument, what, s, "type", "name"); err != nil {
			return nil, err
		}
	}
	r, err := c.build(kind, what, at, argument)
	return []*route{r}, err
}

func (c *converter) build(kind, what string, at, argument *value) (*route, error) {
	switch kind {
	case "PoolRoute", "SaltedFailoverRoute":
		return c.poolRoute(kind, what, at, argument)
	case "OperationSelectorRoute", "PrefixPolicyRoute":
		return c.selector(what, argument)
	case "WarmUpRoute":
		return c.warmUp(what, argument)
	case "FailoverWithExptimeRoute":
		return c.failoverWithExptime(what, argument)
	}
	list := argument
	if argument.is(anObject) {
		list = argument.get("children")
	}
	children, err := c.routes(list)
	if err != nil {
		return nil, err
	} else if len(children) == 0 {
		return nil, at.errorf("%s cannot be converted: it has no children, and requests cannot be thrown away", what)
	}
	roles := toAll
	switch kind {
	case "HashRoute":
		return c.hashRoute(what, at, children)
	case "RandomRoute", "LatestRoute":
		roles = toAny
	case "MissFailoverRoute":
		roles = untilFound
	case "FailoverRoute":
		roles = untilAnswered
	}
	return combine(at, what, children, roles), nil
}

func (c *converter) eachServer(at, name *value) (routes []*route, err error) {
	p, err := c.pool(name)
	if err != nil {
		return nil, err
	} else if p.srv != "" {
		return nil, at.errorf("pool %s takes its servers from DNS, so only a PoolRoute over it can be converted", quote(p.name))
	}
	for i := range p.servers {
		routes = append(routes, routeTo(c.shards(&shardSet{servers: p.servers[i : i+1]}), at, "Pool"))
	}
	return routes, nil
}

func (c *converter) poolRoute(kind, what string, at, argument *value) (*route, error) {
	name, hash := argument, argument.get("hash")
	if argument.is(anObject) {
		if name = argument.get("pool"); name == nil {
			return nil, at.errorf("%s needs a pool", what)
		}
	}
	p, err := c.pool(name)
	if err == nil && hash.is(anObject) {
		err = c.vet(hash, "the hash of "+what, hashSettings)
	}
	if err != nil {
		return nil, err
	}
	shards, err := c.hashed(what, p.servers, hash, p.weights)
	if err != nil || kind == "PoolRoute" {
		return routeTo(shards, at, what), err
	}
	servers, err := c.eachServer(at, name)
	return combine(at, what, append([]*route{routeTo(shards, at, what)}, servers...), untilAnswered), err
}

func (c *converter) hashRoute(what string, at *value, children []*route) (*route, error) {
	if len(children) == 1 {
		return children[0], nil
	}
	var servers []*sourceServer
	for _, child := range children {
		if servers = append(servers, child.server()); child.server() == nil {
			return nil, at.errorf("%s cannot be converted: it hashes over other routes, and a pool here hashes over single servers", what)
		}
	}
	var hash *value
	if at.is(anObject) {
		hash = at
	}
	shards, err := c.hashed(what, servers, hash, nil)
	return routeTo(shards, at, what), err
}

func (c *converter) selector(what string, at *value) (*route, error) {
	if !at.is(anObject) {
		return c.route(at)
	}
	var r route
	for op := range r {
		r[op] = flow{at: at, kind: what}
	}
	if usual := at.get("default_policy"); usual != nil {
		child, err := c.route(usual)
		if err != nil {
			return nil, err
		}
		r = *child
	}
	policies := at.get("operation_policies")
	if err := policies.expect(anObject); err != nil {
		return nil, err
	}
	for _, policy := range policies.list() {
		child, err := c.route(policy)
		if err != nil {
			return nil, err
		}
		switch op := slices.IndexFunc(operations[:], func(o operation) bool { return o.name == policy.key }); {
		case op >= 0:
			r[op] = child[op]
		case otherOperations[policy.key] != "":
			c.note(policy, "no equivalent; %s", otherOperations[policy.key])
		default:
			return nil, policy.errorf("%s names an operation that the import does not know", what)
		}
	}
	return &r, nil
}

// required reads a route that an object must have.
func (c *converter) required(what string, at *value, key string) (*route, error) {
	if at.get(key) == nil {
		return nil, at.errorf("%s needs the key %s", what, key)
	}
	return c.route(at.get(key))
}

func (c *converter) warmUp(what string, at *value) (*route, error) {
	cold, coldErr := c.required(what, at, "cold")
	warm, warmErr := c.required(what, at, "warm")
	if err := cmp.Or(coldErr, warmErr); err != nil {
		return nil, err
	}
	first, then := cold[opGet], warm[opGet]
	if first.warmUp != nil || then.warmUp != nil {
		return nil, at.errorf("%s cannot be converted: it holds another WarmUpRoute", what)
	}
	r := combine(at, what, []*route{cold, warm}, untilFound)
	r[opGet].warmUp = &warmUp{at, distinct(first.sure, first.maybe), distinct(then.sure, then.maybe)}
	return r, nil
}

func (c *converter) failoverWithExptime(what string, at *value) (*route, error) {
	normal, normalErr := c.required(what, at, "normal")
	standIns, standInsErr := c.routes(at.get("failover"))
	seconds, secondsErr := at.get("failover_exptime").numberOr(defaultExptime, 0, math.MaxInt32)
	if err := cmp.Or(normalErr, standInsErr, secondsErr); err != nil || len(standIns) == 0 {
		return normal, err
	}
	r := combine(at, what, append([]*route{normal}, standIns...), untilAnswered)
	for op := range r {
		if r[op].failover == at {
			r[op].standInTTL = time.Duration(seconds) * time.Second
		}
	}
	return r, nil
}
