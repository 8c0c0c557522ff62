package routing

import (
	"fmt"
	"strings"
	"testing"
)

func TestAdditionsNameWhatTheFirstReleaseCannotRead(t *testing.T) {
	t.Parallel()
	const servers = "servers: [{address: 'h:1'}, {address: 'h:2'}]"
	for pool, want := range map[string]string{
		"protocol: redis, placement: Ketama, hash: crc32, stampede: {lease: 1s}, " + servers:        "",
		"protocol: redis, auth: {password_env: P}, tls: {ca_file: ca}, placement: null, " + servers: "",
		"protocol: redis, prefixes: {zone: other}, " + servers:                                      "",
		"protocol: redis, stampede: {fence: 1s}, databases: 1, " + servers:                          "databases, stampede.fence",
		"protocol: redis, namespaces: null, " + servers:                                             "namespaces",
		"protocol: redis, <<: {when_full: evict}, " + servers:                                       "when_full",
		"protocol: redis, discovery: {srv: cache.test}":                                             "discovery",
		"protocol: memcached, placement: CH3, salt: s, " + servers:                                  "placement: ch3, salt",
		"protocol: memcached, auth: {username: u, password_env: P}, " + servers:                     "auth for memcached",
		"protocol: memcached, replication: {factor: 1}, servers: [{address: 'h:1', zone: a}]":       "replication, servers.zone",
	} {
		table, err := Parse(fmt.Appendf(nil, "pools: {main: {%s}, other: {protocol: redis, servers: [{address: 'h:9'}]}}", pool))
		if err != nil {
			t.Errorf("%s: %v", pool, err)
		} else if got := strings.Join(table.Identify(Identities{"redis://h:9/0": "x"}).Additions(), ", "); got != want {
			t.Errorf("%s: got %q, want %q", pool, got, want)
		}
	}
}

// A new value of an old key is found only if the old ones are listed.
func TestEveryChoiceOfTheFirstReleaseIsListed(t *testing.T) {
	t.Parallel()
	pool := Schema().Properties["pools"].Entries[".*"]
	for section, keys := range firstKeys {
		schema, path := pool, ""
		if section != "" {
			if schema, path = pool.Properties[section], section+"."; schema.Items != nil {
				schema = schema.Items
			}
		}
		for key := range strings.FieldsSeq(keys) {
			if property := schema.Properties[key]; property == nil || (property.Enum != nil) != (firstChoices[path+key] != "") {
				t.Errorf("%s%s has the schema %+v", path, key, property)
			}
		}
	}
}
