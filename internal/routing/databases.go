package routing

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A pool with several databases is as many pools of the table, alike in all but their
// names and the database that they use on the servers. So whatever keeps two pools'
// keys apart keeps two databases' apart. The first is the declared pool. It alone
// stands for the servers, in stamps, probes, outages and all that an operator sees.

const databaseInfix = "/db"

// DatabaseName names the pool that is one of a declared pool's databases.
func DatabaseName(declared string, number int) string {
	if number == 0 {
		return declared
	}
	return declared + databaseInfix + strconv.Itoa(number)
}

// DroppedDatabase reports whether a name is that of a database beyond a pool's last.
func (t *Table) DroppedDatabase(name string) (declared *Pool, number int, dropped bool) {
	at := strings.LastIndex(name, databaseInfix)
	if at < 0 || t.Pool(name) != nil {
		return nil, 0, false
	}
	number, _ = strconv.Atoi(name[at+len(databaseInfix):])
	declared = t.Pool(name[:at])
	return declared, number, declared != nil && declared.Protocol == protocol.Redis && number > 0 && DatabaseName(declared.Name, number) == name
}

// Databases returns all of those of a pool's declared pool, by their numbers.
func (t *Table) Databases(p *Pool) []*Pool {
	pools := []*Pool{t.Pool(p.Declared())}
	for number := 1; number < p.Databases; number++ {
		pools = append(pools, t.Pool(DatabaseName(p.Declared(), number)))
	}
	return pools
}

// Declared returns the name that the document has for the pool.
func (p *Pool) Declared() string { return cmp.Or(p.declared, p.Name) }

// DeclaredName is Pool.Declared by name. t may be nil, or lack the pool.
func (t *Table) DeclaredName(name string) string {
	if t != nil {
		if p := t.Pool(name); p != nil {
			return p.Declared()
		}
	}
	return name
}

// DeclaredPools returns the document's pools, without their further databases.
func (t *Table) DeclaredPools() []*Pool {
	return slices.DeleteFunc(slices.Clone(t.Pools), func(p *Pool) bool { return p.Number > 0 })
}

// DeclaredPlaces returns each server of those. t may be nil.
func (t *Table) DeclaredPlaces() []Place {
	return slices.DeleteFunc(t.Places(), func(p Place) bool { return p.Pool.Number > 0 })
}

// HasDatabases reports whether any pool has more than one.
func (t *Table) HasDatabases() bool {
	return slices.ContainsFunc(t.Pools, func(p *Pool) bool { return p.Number > 0 })
}

// FirstDatabase returns the servers' number for what clients know as database 0.
func (p *Pool) FirstDatabase() int { return p.Access.Database - p.Number }

// further returns the identity of the store so many databases after this one. Only
// the first is ever stamped, so the others follow it from address to address.
func (id ServerID) further(number int) ServerID {
	slash := strings.LastIndexByte(string(id), '/') + 1
	digits, _, _ := strings.Cut(string(id[slash:]), "#")
	database, _ := strconv.Atoi(digits)
	return id[:slash] + ServerID(strconv.Itoa(database+number)) + id[slash+len(digits):]
}

// addDatabases runs last, on a table of declared pools.
func (t *Table) addDatabases(pools yamlfile.Position) error {
	declared := slices.Clone(t.Pools)
	for _, pool := range declared {
		if pool.Databases == 1 {
			continue
		}
		if err := t.checkDatabases(pool, pools.Key(pool.Name).Key("databases")); err != nil {
			return err
		}
	}
	all := declared
	for _, pool := range declared {
		for number := 1; number < pool.Databases; number++ {
			further := *pool
			further.Name, further.declared, further.Number = DatabaseName(pool.Name, number), pool.Name, number
			further.Access.Database += number
			switch at := pools.Key(pool.Name).Key("databases"); {
			case t.Pool(further.Name) != nil:
				return at.Errorf("database %d goes by the name %q, which a pool has; rename that pool", number, further.Name)
			case len(all) == maxPools:
				return at.Errorf("there may be %d pools, and each database counts as one", maxPools)
			}
			all = append(all, &further)
		}
	}
	t.Pools = slices.SortedFunc(slices.Values(all), func(a, b *Pool) int { return strings.Compare(a.Name, b.Name) })
	for i, pool := range t.Pools {
		pool.Index = i
	}
	for _, pool := range all[len(declared):] {
		// Stand-ins need no databases, as a diverted key's name says which it is from.
		pool.prefixes = pool.prefixes.mapped(func(to *Pool) *Pool { return t.Pool(DatabaseName(to.Name, pool.Number)) })
		if pool.Mirror != nil {
			mirror := *pool.Mirror
			mirror.To, pool.Mirror = DatabaseName(mirror.To, pool.Number), &mirror
		}
	}
	return nil
}

// checkDatabases is for a pool with several.
func (t *Table) checkDatabases(pool *Pool, at yamlfile.Position) error {
	switch pinned := len(pool.HotKeys.Pinned); {
	case pool.Protocol != protocol.Redis:
		return at.Errorf("memcached has no databases")
	case pool.IsCluster():
		return at.Errorf("does not go with cluster, since a Redis Cluster has only database 0")
	case pinned*pool.Databases > maxPinned:
		return at.Errorf("a key is pinned in every database, and %d keys in %d databases are over the limit of %d", pinned, pool.Databases, maxPinned)
	}
	peers := map[string]string{}
	for _, reached := range pool.Reach() {
		peers[reached.Name] = "prefixes lead"
	}
	if pool.Mirror != nil {
		peers[pool.Mirror.To] = "the mirror leads"
	}
	for _, name := range slices.Sorted(maps.Keys(peers)) {
		if has := t.Pool(name).Databases; has < pool.Databases {
			return at.Errorf("%s to pool %q, which needs databases: %d too, and has %d", peers[name], name, pool.Databases, has)
		}
	}
	return t.checkOverlap(pool, at)
}

// checkOverlap gives each database of a server one number, whichever pool leads there.
func (t *Table) checkOverlap(pool *Pool, at yamlfile.Position) error {
	first, indexes := pool.Access.Database, map[string]int{}
	for i, server := range pool.Servers {
		indexes[server.Address] = i
	}
	for _, other := range t.Pools {
		theirs := other.Access.Database
		if theirs <= first || theirs >= first+pool.Databases {
			continue
		}
		for j, server := range other.Servers {
			if i, shared := indexes[server.Address]; shared && (Place{pool, i}).SameServer(Place{other, j}) {
				return at.Errorf("the pool would use databases %d to %d of %s, where pool %q has database %d",
					first, first+pool.Databases-1, server.Address, other.Name, theirs)
			}
		}
	}
	return nil
}
