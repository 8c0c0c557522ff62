package routing

import (
	"errors"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

const sample = `pools:
  a: &base
    protocol: redis
    placement: slots
    servers:
      - {name: x, address: "h:1", slots: "0-8191"}
      - {name: y, address: "h:2", slots: "8192-16383"}
    prefixes: {"s:": b, "s:long:": c}
  b: {<<: *base, prefixes: {"s:on": c}}
  c: {<<: *base, prefixes: {}}
  m: {protocol: memcached, servers: [{address: "unix:/m"}]}
`

func TestPrefixesAndAssignedSlots(t *testing.T) {
	pool := mustParse(t, sample).Pool("a")
	for key, want := range map[string]string{"": "a", "s": "a", "s:": "b", "s:long": "b", "s:long:1": "c", "s:on": "c"} {
		if got := pool.Route([]byte(key)).Name; got != want {
			t.Errorf("%q goes to %s, want %s", key, got, want)
		}
	}
	for key, want := range map[string]string{"a{foo}{b}": "y", "a{}{foo}": "x"} {
		if got := holder(pool, []byte(key)); got != want {
			t.Errorf("%q is on %s, want %s", key, got, want)
		}
	}
}

func TestFaultsHaveLineAndCause(t *testing.T) {
	for _, c := range []struct{ old, new, line, cause string }{
		{"placement", "placment", "4", `nearest valid key is "placement"`},
		{"placement: slots", "protocol: redis", "4", "duplicate key"},
		{"placement: slots", "timeout: 400", "4", "with a unit"},
		{"placement: slots", "hash: md5", "4", "only ketama and modula"},
		{"placement: slots", "hash_tag: {}", "4", "put quotes"},
		{"    placement", "\tplacement", "4", "not tabs"},
		{"name: y", "name: \xff", "7", "UTF-8"},
		{"name: y", "name: x", "7", "duplicate server name"},
		{"name: y", "weight: 0", "7", "at least 1"},
		{"h:2", "h", "7", "host:port"},
		{"8192-", "8191-", "7", "already belongs"},
		{"8192-", "8200-", "5", "no server has slots 8192-8199"},
		{`"s:on": c`, `"s:on": a`, "9", "cycle"},
		{`"s:on": c`, `"s:on": m`, "9", "speaks memcached"},
		{`"s:on": c`, `"s:on": z`, "9", "no pool"},
		{"  m:", "---\nm:", "12", "second document"},
		{sample, "# nothing", "1", "empty"},
		{sample, "&a [*a, *a]", "1", "nested"},
	} {
		_, err := Parse([]byte(strings.Replace(sample, c.old, c.new, 1)))
		if err == nil || !strings.HasPrefix(err.Error(), "line "+c.line+":") || !strings.Contains(err.Error(), c.cause) {
			t.Errorf("%q: got %v, want line %s and %q", c.new, err, c.line, c.cause)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, document []byte) {
		table, err := Parse(document)
		if err != nil {
			if fault, ok := errors.AsType[*yamlfile.Error](err); !ok || fault.Line < 1 {
				t.Fatalf("no line in %v", err)
			}
			return
		}
		for _, pool := range table.Pools {
			if holder(pool.Route(document), document) == "" {
				t.Fatal("a server has no name")
			}
		}
	})
}
