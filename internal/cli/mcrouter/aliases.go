package mcrouter

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// defaultPrefix is what mcrouter goes by without -R.
const defaultPrefix = "/././"

// An alias is a routing prefix, and the route of the keys that start with it.
type alias struct {
	prefix    string
	at, route *value
}

// chooseRoute returns the route to convert, and notes the routing prefixes that lead to it alone.
func (c *converter) chooseRoute(root *value) (*value, error) {
	aliases, err := c.readAliases(root)
	if err != nil {
		return nil, err
	}
	chosen := 0
	if wanted := c.options.RoutePrefix; wanted != "" {
		if chosen = slices.IndexFunc(aliases, func(a alias) bool { return a.prefix == wanted }); chosen < 0 {
			return nil, root.get("routes").errorf("no route has the alias %s; the first has %s", wanted, aliases[0].prefix)
		}
	}
	route, whole := aliases[chosen].route, map[string]bool{}
	for _, a := range aliases {
		same := a.route.equal(route)
		if !same && c.options.RoutePrefix == "" {
			return nil, a.at.errorf("%s cannot be converted: its %s is not the route of %s, and the proxy neither routes nor broadcasts between regions. "+
				"To convert one route and leave the others out, pass --route-prefix", a.prefix, typeOf(a.route), aliases[chosen].prefix)
		} else if !same {
			c.step(a.at, "the %s of %s is left out, so keys with that routing prefix are refused, and so are broadcasts that would include it", typeOf(a.route), a.prefix)
		}
		region, cluster, _ := strings.Cut(strings.Trim(a.prefix, "/"), "/")
		for _, prefix := range []string{a.prefix, "/" + region + "/*/", "/*/" + cluster + "/", "/*/*/"} {
			soFar, seen := whole[prefix]
			whole[prefix] = same && (soFar || !seen)
		}
	}
	maps.DeleteFunc(whole, func(_ string, whole bool) bool { return !whole })
	if root.get("routes") == nil && c.options.RoutePrefix == "" {
		c.routingPrefixes = []string{"/*/*/", defaultPrefix}
		c.note(route, "keys that start with a routing prefix other than /*/*/ and %s are refused; if mcrouter runs with -R, pass that as --route-prefix", defaultPrefix)
		return route, nil
	}
	c.routingPrefixes = slices.Sorted(maps.Keys(whole))
	c.note(aliases[chosen].at, "keys take this route with no routing prefix, or with one of %s. Other patterns and fallback clusters are not matched", strings.Join(c.routingPrefixes, " "))
	return route, nil
}

// readAliases returns at least one.
func (c *converter) readAliases(root *value) (aliases []alias, err error) {
	route, routes := root.get("route"), root.get("routes")
	switch {
	case (route == nil) == (routes == nil):
		return nil, root.errorf("the file needs either route or routes")
	case route != nil:
		return []alias{{cmp.Or(c.options.RoutePrefix, defaultPrefix), route, route}}, nil
	}
	for _, entry := range routes.items {
		if routes.is(anObject) {
			aliases = append(aliases, alias{entry.key, entry, entry})
			continue
		}
		names, route := entry.get("aliases"), entry.get("route")
		if err := c.vet(entry, "an entry of routes", aliasSettings); err != nil {
			return nil, err
		} else if !names.is(anArray) || len(names.items) == 0 || route == nil {
			return nil, entry.errorf("needs a list of aliases, and a route")
		}
		for _, name := range names.items {
			aliases = append(aliases, alias{name.text, name, route})
		}
	}
	seen := map[string]bool{}
	for _, a := range aliases {
		if !routePrefix.MatchString(a.prefix) || seen[a.prefix] {
			return nil, a.at.errorf("an alias must be of the form /region/cluster/, and be given once")
		}
		seen[a.prefix] = true
	}
	if len(aliases) == 0 {
		return nil, routes.errorf("must be a list or an object, with at least one route")
	}
	return aliases, nil
}

// typeOf names a route that has not been read.
func typeOf(route *value) string {
	if kind, _, _ := strings.Cut(cmp.Or(route.get("type"), route).text, "|"); plainKey.MatchString(kind) {
		return kind
	}
	return "route"
}
