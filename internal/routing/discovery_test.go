package routing

import (
	"strings"
	"testing"
)

func TestDiscoveredServersFollowAnyDocument(t *testing.T) {
	t.Parallel()
	found := Discovered{"p": {{Name: `n"}: #`, Address: "[::1]:1"}, {Name: "m", Address: "127.0.0.1:2"}}, "gone": {{Name: "x", Address: "x:1"}}}
	for _, written := range []string{
		"pools:\n  p: {protocol: memcached, replication: {factor: 2}, discovery: {srv: a.test}}",
		"\uFEFF---\r\npools:\r\n  p: {protocol: redis, databases: 2, discovery: {name: a.test., port: '1', resolver: '::1'}}\r\n...\r\n",
		`{"pools": {"p": {"protocol": "redis", "discovery": {"srv": "a.test"}}}}`,
	} {
		if table, err := Parse([]byte(written)); err != nil || !table.Pool("p").Undiscovered() {
			t.Fatalf("%q before any answer: %v", written, err)
		}
		text := WithDiscovered(written, found)
		if Written(text) != written || WithDiscovered(text, found) != text || strings.Contains(text, "gone") {
			t.Errorf("%q became %q", written, text)
		}
		table, err := Parse([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		if p := table.Pool("p"); p.Undiscovered() || len(p.Servers) != 2 || p.Servers[0].Name != found["p"][0].Name {
			t.Errorf("%q has the servers %v", text, p.Servers)
		}
	}
}

func TestDiscoveryFaults(t *testing.T) {
	t.Parallel()
	for settings, want := range map[string]string{
		"discovery: {}":                                    "set either srv, or name and port",
		"discovery: {srv: a, name: b}":                     "set either srv, or name and port",
		"discovery: {name: a}":                             "port: a value is required",
		"discovery: {srv: a, port: 1}":                     "goes with name",
		"discovery: {srv: 'a b'}":                          "is not a DNS name",
		"discovery: {srv: a, resolver: 'dns:53'}":          "must be an IP address",
		"discovery: {srv: a}, servers: [{address: 'a:1'}]": "does not go with discovery",
		"discovery: {srv: a}, cluster: ['a:1']":            "does not go with discovery",
	} {
		if _, err := Parse([]byte("pools: {p: {protocol: redis, " + settings + "}}")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", settings, err, want)
		}
	}
}
