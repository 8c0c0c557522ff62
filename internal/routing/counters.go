package routing

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const maxCounterPrefixes = 64

// Counters says which of a pool's counters may be split, and into how many parts.
type Counters struct {
	Prefixes []string `yaml:"prefixes" required:"true"`
	Ways     int      `yaml:"ways" default:"16" min:"2" max:"64"`
}

// PrefixOf returns the prefix that a key has, or "". c may be nil.
func (c *Counters) PrefixOf(key []byte) string {
	for _, prefix := range c.All() {
		if len(key) >= len(prefix) && string(key[:len(prefix)]) == prefix {
			return prefix
		}
	}
	return ""
}

// Covers reports whether a key has one of the prefixes. c may be nil.
func (c *Counters) Covers(key []byte) bool { return c.PrefixOf(key) != "" }

// All returns the prefixes. c may be nil.
func (c *Counters) All() []string {
	if c == nil {
		return nil
	}
	return c.Prefixes
}

// checkCounters runs on the finished table.
func (t *Table) checkCounters(pools yamlfile.Position) error {
	for _, pool := range t.Pools {
		if pool.Counters == nil {
			continue
		}
		at := pools.Key(pool.Declared()).Key("split_counters")
		if err := t.checkCounterServers(pool, at); err != nil {
			return err
		}
		if pool.Number > 0 {
			continue
		}
		if n := len(pool.Counters.Prefixes); n == 0 || n > maxCounterPrefixes {
			return at.Key("prefixes").Errorf("there must be 1 to %d prefixes, not %d", maxCounterPrefixes, n)
		}
		for i := range pool.Counters.Prefixes {
			if err := t.checkCounterPrefix(pool, i, at.Key("prefixes").Index(i)); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkCounterServers refuses whatever would reach a counter or its parts by another way.
func (t *Table) checkCounterServers(pool *Pool, at yamlfile.Position) error {
	switch {
	case pool.Replication != nil:
		return at.Errorf("does not go with replication, since a server that takes over could bring back a part that has been counted; give the counters a pool of their own")
	case pool.Failover != nil:
		return at.Errorf("does not go with failover, since a stand-in has none of a counter's parts; give the counters a pool of their own")
	}
	own := map[Location]Place{}
	for i := range pool.Servers {
		own[Place{pool, i}.Location()] = Place{pool, i}
	}
	for _, other := range t.Pools {
		if other.Mirror != nil && slices.Contains(t.Pool(other.Mirror.To).Reach(), pool) {
			return at.Errorf("pool %q mirrors to this one, and its writes would pass the counters' parts by", other.Declared())
		}
		for i := range other.Servers {
			theirs := Place{other, i}
			if ours, found := own[theirs.Location()]; found && other != pool && ours.SameServer(theirs) {
				return at.Errorf("pool %q has server %s too, and would not find the counters' parts; send its keys here by prefixes instead", other.Declared(), theirs.Address())
			}
		}
	}
	return nil
}

// checkCounterPrefix sees that a part, whose name starts with the prefix, goes to its
// counter's pool and can be on any server there.
func (t *Table) checkCounterPrefix(pool *Pool, index int, at yamlfile.Position) error {
	prefix := pool.Counters.Prefixes[index]
	key, nests := []byte(prefix), func(other string) bool { return strings.HasPrefix(prefix, other) || strings.HasPrefix(other, prefix) }
	switch {
	case prefix == "" || len(prefix) > MaxKeptPrefix || !printable(prefix) || strings.Contains(prefix, " "):
		return at.Errorf("a prefix must be 1 to %d bytes of printable text, with no space", MaxKeptPrefix)
	case strings.HasSuffix(prefix, "*"):
		return at.Errorf("a prefix is not a pattern; leave out the *")
	case protocol.IsReserved(key):
		return at.Errorf("keys that start with %s are reserved for the proxy", protocol.ReservedPrefix)
	case slices.ContainsFunc(pool.Counters.Prefixes[:index], nests):
		return at.Errorf("%q overlaps an earlier prefix; keep the shorter", prefix)
	case len(pool.Tag.Of(key)) < len(key), pool.IsCluster() && len(placement.Tag("{}").Of(key)) < len(key):
		return at.Errorf("%q has a whole hash tag, which would keep all parts on one server; end the prefix before the tag does", prefix)
	case pool.Route(key) != pool:
		return at.Errorf("these keys go to pool %q, so set split_counters there", pool.Route(key).Name)
	}
	for _, rule := range pool.Namespaces {
		if rule.Pattern.Meets(prefix) {
			return at.Errorf("a key could both start with %q and be in a namespace of %q, and a counter in a namespace cannot be split", prefix, rule.Pattern)
		}
	}
	for _, from := range t.Pools {
		for _, longer := range from.sortedPrefixes() {
			if len(longer) > len(prefix) && nests(longer) && slices.Contains(from.Reach(), pool) {
				return at.Errorf("pool %q routes by the longer prefix %q, which could part a counter from its parts; list prefixes that are each routed whole", from.Declared(), longer)
			}
		}
	}
	return nil
}
