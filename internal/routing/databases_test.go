package routing_test

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

func withDatabases(main string, others ...string) (*routing.Table, error) {
	document := "pools:\n  main: {protocol: redis, " + main + "}\n"
	for _, other := range others {
		document += "  " + other + "\n"
	}
	return routing.Parse([]byte(document))
}

const onX = "servers: [{name: s, address: 'x:1'}]"

func TestDatabasesThatCannotWorkAreRefused(t *testing.T) {
	t.Parallel()
	const small = "b: {protocol: redis, databases: 2, servers: [{address: 'y:1'}]}"
	for want, pools := range map[string][]string{
		"a Redis Cluster has only database 0":                 {"databases: 2, cluster: ['x:1']"},
		"memcached has no databases":                          {onX, "b: {protocol: memcached, databases: 2, servers: [{address: 'y:1'}]}"},
		`prefixes lead to pool "b", which needs databases: 3`: {"databases: 3, prefixes: {p: b}, " + onX, small},
		`the mirror leads to pool "b"`:                        {"databases: 3, mirror: {to: b}, " + onX, small},
		`where pool "b" has database 2`:                       {"databases: 3, " + onX, "b: {protocol: redis, database: 2, " + onX + "}"},
		`the name "main/db1"`:                                 {"databases: 2, " + onX, "main/db1: {protocol: redis, servers: [{address: 'y:1'}]}"},
		`there is no pool "main/db1"`:                         {"databases: 2, " + onX, "b: {protocol: redis, prefixes: {p: main/db1}, servers: [{address: 'y:1'}]}"},
		"pinned in every database":                            {"databases: 200, hot_keys: {pinned: [a, b]}, " + onX},
	} {
		if _, err := withDatabases(pools[0], pools[1:]...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", pools, err, want)
		}
	}
}

func TestDatabasesFollowTheirServer(t *testing.T) {
	t.Parallel()
	table, err := withDatabases("database: 8, databases: 3, " + onX)
	if err != nil {
		t.Fatal(err)
	}
	if id := table.Identify(routing.Identities{"redis://x:1/8": "redis://unix:/a#b/8#c"}).Pool("main/db2").ServerID(0); id != "redis://unix:/a#b/10#c" {
		t.Errorf("database 2 is the store %s", id)
	}
	if table, err = withDatabases("databases: 2, sentinel: ['x:1'], servers: [{name: s}]"); err != nil {
		t.Fatal(err)
	}
	if at := table.Resolve(routing.Topology{"main": {{Name: "s", Address: "y:1"}}}).Pool("main/db1").Location(0); at != "redis://y:1/1" {
		t.Errorf("database 1 of a Sentinel master is at %s", at)
	}
}

func TestNoEditRenumbersADatabase(t *testing.T) {
	t.Parallel()
	from, _ := withDatabases("databases: 3, " + onX)
	for settings, refused := range map[string]bool{"database: 1, ": true, "database: 2, reshard: swap, ": true, "database: 3, ": false} {
		to, _ := withDatabases(settings + "databases: 3, " + onX)
		if _, err := diff.Propose(from, to, []string{"main", "main/db1", "main/db2"}); (err != nil) != refused {
			t.Errorf("%s: %v", settings, err)
		}
	}
}
