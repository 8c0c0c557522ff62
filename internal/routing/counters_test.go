package routing

import (
	"strings"
	"testing"
)

func TestSplitCountersRefuseWhatTheyCannotKeepExact(t *testing.T) {
	t.Parallel()
	const views = `split_counters: {prefixes: ["views:"]}`
	for _, c := range []struct{ main, other, cause string }{
		{views, `prefixes: {"views:": main}`, ""},
		{`split_counters: {prefixes: ["views:{"], ways: "4"}, hash_tag: "{}"`, "", ""},
		{`split_counters: {prefixes: []}`, "", "1 to 64 prefixes"},
		{`split_counters: {prefixes: [""]}`, "", "printable text"},
		{`split_counters: {prefixes: ["views:*"]}`, "", "not a pattern"},
		{`split_counters: {prefixes: ["a"], ways: 1}`, "", "ways"},
		{`split_counters: {prefixes: ["views:", "v"]}`, "", "overlaps an earlier"},
		{`split_counters: {prefixes: ["{v}:"]}, hash_tag: "{}"`, "", "whole hash tag"},
		{views + ", failover: {to: next}", "", "does not go with failover"},
		{views + ", replication: {factor: 2}", "", "does not go with replication"},
		{views + `, namespaces: [{pattern: "*:"}]`, "", "in a namespace"},
		{views + `, prefixes: {"v": other}`, "", "set split_counters there"},
		{views, `prefixes: {"views:eu:": main}`, "longer prefix"},
		{views, "mirror: {to: main}", "mirrors to this one"},
		{views, "shared", "has server h:1 too"},
	} {
		other := "servers: [{address: 'h:3'}], " + c.other
		if c.other == "shared" {
			other = "servers: [{address: 'h:1'}]"
		}
		_, err := Parse([]byte("pools: {main: {protocol: memcached, servers: [{address: 'h:1'}, {address: 'h:2'}], " + c.main + "}, other: {protocol: memcached, " + other + "}}"))
		if (err == nil) != (c.cause == "") || err != nil && !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%s beside %s: got %v, want %q", c.main, c.other, err, c.cause)
		}
	}
}
