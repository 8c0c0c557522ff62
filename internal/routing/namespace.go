package routing

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const (
	maxNamespaces = 64
	// MaxKeptPrefix is how much of a memcached key stays readable if its stored name
	// has to be shortened. So no longer prefix may decide its pool.
	MaxKeptPrefix = 128
)

// A Namespace is a rule by which the delete of one key invalidates all that start with it.
type Namespace struct {
	Pattern Pattern       `yaml:"pattern" required:"true"`
	MaxTTL  time.Duration `yaml:"max_ttl" default:"24h" min:"1s" max:"720h"`
}

// Namespaces are a pool's, and no key matches two of them.
type Namespaces []Namespace

// Of returns the name of the namespace that key is in, and its rule, or else nils.
func (all Namespaces) Of(key []byte) (name []byte, rule *Namespace) {
	for i := range all {
		if n := all[i].Pattern.Match(key); n > 0 {
			return key[:n:n], &all[i]
		}
	}
	return nil, nil
}

// Has reports whether one of them has that pattern.
func (all Namespaces) Has(pattern Pattern) bool {
	return slices.ContainsFunc(all, func(n Namespace) bool { return n.Pattern == pattern })
}

// NamespaceOf returns the name of the namespace of a key that is sent to the pool, or nil.
func (p *Pool) NamespaceOf(key []byte) []byte {
	p = p.Route(key)
	name, _ := p.Namespaces.Of(p.Unprefixed(key))
	return name
}

// ReachesNamespaces reports whether any key that is sent to the pool can be in one.
func (p *Pool) ReachesNamespaces() bool {
	return slices.ContainsFunc(p.Reach(), func(reached *Pool) bool { return len(reached.Namespaces) > 0 })
}

// HasNamespaces reports whether any pool has one.
func (t *Table) HasNamespaces() bool {
	return slices.ContainsFunc(t.Pools, func(p *Pool) bool { return len(p.Namespaces) > 0 })
}

// AppendVersionKey appends the name of the key that holds a namespace's version.
func (p *Pool) AppendVersionKey(dst, name []byte) []byte {
	return p.AppendStoredName(dst, name, protocol.VersionRecord)
}

// AppendStoredName appends the name that a key has under one version of its namespace.
func (p *Pool) AppendStoredName(dst, key []byte, version string) []byte {
	return placement.AppendVersioned(dst, p.StoredBase(key), version)
}

// linkNamespaces runs once every pool has its prefixes. A pool takes over the namespaces
// whose keys another sends it, so that they hold whichever listener a key comes through.
func (t *Table) linkNamespaces(specs map[string]poolSpec, pools yamlfile.Position) error {
	for _, pool := range t.Pools {
		if err := pool.setNamespaces(specs[pool.Name].Namespaces, pools.Key(pool.Name).Key("namespaces")); err != nil {
			return err
		}
	}
	for _, pool := range t.Pools {
		for _, rule := range specs[pool.Name].Namespaces {
			if err := pool.handDown(rule, pools); err != nil {
				return err
			}
		}
	}
	if !t.HasNamespaces() {
		return nil
	}
	for _, pool := range t.Pools {
		if err := pool.checkNamespacedKeys(pools.Key(pool.Name)); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pool) setNamespaces(rules []Namespace, list yamlfile.Position) error {
	for i, rule := range rules {
		at := list.Index(i).Key("pattern")
		if err := rule.Pattern.check(); err != nil {
			return at.Errorf("%v", err)
		}
		if err := p.addNamespace(rule, at); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pool) addNamespace(rule Namespace, at yamlfile.Position) error {
	if len(p.Namespaces) == maxNamespaces {
		return at.Errorf("pool %q would have more than %d namespace patterns", p.Name, maxNamespaces)
	}
	for _, other := range p.Namespaces {
		if rule.Pattern.overlaps(other.Pattern) {
			return at.Errorf("a key of pool %q could match both %q and %q, and namespaces cannot nest or overlap", p.Name, other.Pattern, rule.Pattern)
		}
	}
	p.Namespaces = append(p.Namespaces, rule)
	return nil
}

func (p *Pool) sortedPrefixes() []string {
	if p.prefixes == nil {
		return nil
	}
	return slices.Sorted(maps.Keys(p.prefixes.pools))
}

// handDown leaves a pool that has the pattern already to hand it on itself.
func (p *Pool) handDown(rule Namespace, pools yamlfile.Position) error {
	for _, prefix := range p.sortedPrefixes() {
		target := p.prefixes.pools[prefix]
		if !rule.Pattern.Meets(prefix) || target.Namespaces.Has(rule.Pattern) {
			continue
		}
		if err := target.addNamespace(rule, pools.Key(p.Name).Key("prefixes").Key(prefix)); err != nil {
			return err
		}
		if err := target.handDown(rule, pools); err != nil {
			return err
		}
	}
	return nil
}

// checkNamespacedKeys looks at the other settings that name keys.
func (p *Pool) checkNamespacedKeys(at yamlfile.Position) error {
	for i, key := range p.HotKeys.Pinned {
		if name, _ := p.Namespaces.Of([]byte(key)); name != nil {
			return at.Key("hot_keys").Key("pinned").Index(i).Errorf("a key in a namespace cannot be pinned, since its stored name changes; it is still copied once it is hot")
		}
	}
	reach := p.Reach()
	for _, prefix := range p.sortedPrefixes() {
		for _, reached := range reach {
			for _, rule := range reached.Namespaces {
				switch at := at.Key("prefixes").Key(prefix); {
				case rule.Pattern.Divides(prefix):
					return at.Errorf("would divide a namespace of %q between pools", rule.Pattern)
				case p.Protocol == protocol.Memcached && rule.Pattern.Meets(prefix) && (len(prefix) > MaxKeptPrefix || strings.ContainsAny(prefix, notText)):
					return at.Errorf("a prefix of keys in the namespaces %q may have at most %d bytes, and no space", rule.Pattern, MaxKeptPrefix)
				}
			}
		}
	}
	return nil
}

// checkSharedNamespaces keeps one key from having two names on one server. It runs once
// the table has all its databases.
func (t *Table) checkSharedNamespaces(pools yamlfile.Position) error {
	if !t.HasNamespaces() {
		return nil
	}
	users := map[Location][]Place{}
	for _, place := range t.Places() {
		for _, other := range users[place.Location()] {
			for _, pair := range [][2]*Pool{{place.Pool, other.Pool}, {other.Pool, place.Pool}} {
				for _, rule := range pair[0].Namespaces {
					if place.SameServer(other) && !pair[1].Namespaces.Has(rule.Pattern) {
						return pools.Key(pair[1].Declared()).Errorf("shares server %s with pool %q, so it needs the namespace %q too, or each would miss the other's writes",
							place.Address(), pair[0].Declared(), rule.Pattern)
					}
				}
			}
		}
		users[place.Location()] = append(users[place.Location()], place)
	}
	return nil
}
