package failover

import (
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A server's databases fail together, so one outage covers them all, under the identity
// of the first. The keys that it remembers say which database they are in.

// numberedPrefix starts no client's key.
const numberedPrefix = protocol.ReservedPrefix + "db:"

// numbered returns what is remembered for a key of a database.
func numbered(database int, key []byte) []byte {
	if database == 0 {
		return key
	}
	return slices.Concat([]byte(numberedPrefix+strconv.Itoa(database)+":"), key)
}

// byDatabase undoes numbered.
func byDatabase(remembered []string) map[int][]string {
	keys := map[int][]string{}
	for _, key := range remembered {
		database := 0
		if rest, found := strings.CutPrefix(key, numberedPrefix); found {
			var digits string
			digits, key, _ = strings.Cut(rest, ":")
			database, _ = strconv.Atoi(digits)
		}
		keys[database] = append(keys[database], key)
	}
	return keys
}

// serversOf returns the declared pools' places for a store.
func serversOf(table *routing.Table, store routing.ServerID) []routing.Place {
	return slices.DeleteFunc(table.DeclaredPlaces(), func(p routing.Place) bool { return p.ID() != store })
}

// databasesOf returns how many an outage covers.
func databasesOf(o *plan.Outage, table *routing.Table) (most int) {
	for _, name := range o.Names() {
		if place, found := name.In(table); found {
			most = max(most, place.Pool.Number)
		}
	}
	return most + 1
}

// dropsDatabases reports whether an edit keeps a server that is out, and no longer has
// each of its databases under the same number. Those would go uncleaned.
func dropsDatabases(outages []plan.Outage, from, to *routing.Table) bool {
	if len(outages) == 0 || !from.HasDatabases() && !to.HasDatabases() {
		return false
	}
	numbers, stores := map[routing.Location]int{}, map[routing.ServerID]int{}
	for _, place := range to.Places() {
		first := place.Pool.FirstID(place.Server)
		numbers[place.Location()], stores[first] = place.Pool.Number, max(stores[first], place.Pool.Databases)
	}
	return slices.ContainsFunc(outages, func(o plan.Outage) bool {
		was, found := o.Name().In(from)
		if !found {
			return false
		}
		kept := stores[was.ID()]
		if is, named := o.Name().In(to); named {
			kept = max(kept, is.Pool.Databases)
		}
		return numbers[was.Location()] > 0 || kept > 0 && kept < databasesOf(&o, from)
	})
}
