package mcrouter

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

var usual = Options{Listen: "127.0.0.1:5000", Admin: "127.0.0.1:9150"}

// file puts the rest of a file on its third line.
func file(rest string) string {
	return `{ // no test dials these
"pools": {"A": {"servers": ["a:1", "a:2", "a:3",]}, "B": {"servers": ["b:1", "b:2"]}, /* */ "C": {"servers": ["c:1"]}},
` + rest + `,} // the end`
}

func routed(route string) string { return file(`"route": ` + route) }

func selector(policies, otherwise string) string {
	return routed(`{"type": "OperationSelectorRoute", "operation_policies": {` + policies + `}, "default_policy": ` + otherwise + `}`)
}

func onePool(keys string) string { return `{"route": "PoolRoute|P", "pools": {"P": {` + keys + `}}}` }

const (
	toBoth = `{"type": "AllSyncRoute", "children": ["PoolRoute|A", "PoolRoute|B"]}`
	warmB  = `{"type": "WarmUpRoute", "cold": "PoolRoute|B", "warm": "PoolRoute|A"}`
)

// load reads a conversion as the proxy would.
func load(t *testing.T, c *importer.Conversion) (home *routing.Pool) {
	t.Helper()
	table, tableErr := routing.Parse(c.Files[0].Content)
	process, processErr := config.Parse(c.Files[1].Content, "/")
	if err := errors.Join(tableErr, processErr); err != nil {
		t.Fatal(err)
	} else if err := process.CheckPools(table); err != nil {
		t.Fatal(err)
	}
	return table.Pool(process.Listeners[0].Pool)
}

func describe(p *routing.Pool) string {
	text := p.Name + ": " + string(p.Algorithm) + strings.TrimSuffix("+"+p.Salt, "+")
	for _, s := range p.Servers {
		text += " " + strings.TrimSuffix(s.Address+"@"+s.Zone, "@")
	}
	if p.Replication != nil {
		text += fmt.Sprint(" x", p.Replication.Factor)
	}
	if p.Failover != nil {
		text += fmt.Sprintf(" else for %v %s", p.Failover.TTL, p.Failover.Pool.Name)
		if p.Failover.Pool != p {
			text += " (" + describe(p.Failover.Pool) + ")"
		}
	}
	return text
}

// conversions has a file, the pool that clients enter by, and a part of the report.
var conversions = [][3]string{
	{routed(`"PoolRoute|A"`), "A: ch3 a:1 a:2 a:3", "line 2: pools.B: left out"},
	{routed(`"HashRoute|Pool|A"`), "A: ch3 a:1 a:2 a:3", ""},
	{routed(`{"type": "HashRoute", "children": ["Pool|B", "Pool|C"], "salt": "s"}`), "B: ch3+s b:1 b:2 c:1", ""},
	{routed(`{"type": "PoolRoute", "pool": "A", "hash": {"hash_func": "Crc32", "salt": "07"}, "asynclog": true}`), "A: crc32+07 a:1 a:2 a:3", "line 3: route.asynclog: no equivalent"},
	{routed(`{"type": "PoolRoute", "pool": {"name": "next", "inherit": "B"}}`), "next-2: ch3 b:1 b:2", ""},
	{onePool(`"hash": "Crc32", "servers": ["[::1]:07:ascii", "unix:/m.sock:ascii:plain"]`), "P: ch3 [::1]:7 unix:/m.sock", "mcrouter ignores it too"},
	{onePool(`"use_ssl": true, "servers": ["a:1"]`), "P: ch3 a:1", "ACTION line 1: pools.P: the servers use ssl"},
	{file(`"named_handles": {"x": "y", "y": "PoolRoute|B", "z": "NullRoute"}, "route": "x"`), "B: ch3 b:1 b:2", "named_handles.z: left out"},
	{file(`"named_handles": [{"name": "x", "type": "PoolRoute", "pool": "B"}], "routes": {"/r/c/": "x", "/r/d/": "x"}`), "B: ch3 b:1 b:2", "/r/c/ /r/d/"},

	// Failover
	{routed(`{"type": "FailoverWithExptimeRoute", "normal": "PoolRoute|A", "failover": "PoolRoute|B"}`), "A: ch3 a:1 a:2 a:3 else for 1m0s B (B: ch3 b:1 b:2)", "start absent"},
	{routed(`{"type": "FailoverRoute", "children": ["PoolRoute|A", "Pool|B", "Pool|C"]}`), "A: ch3 a:1 a:2 a:3 else for 10s B (B: ch3 b:1 b:2)", `ACTION line 3: route: failover has one level, so pool "C" is left out`},
	{routed(`{"type": "SaltedFailoverRoute", "pool": "A"}`), "A: ch3 a:1 a:2 a:3 else for 10s A", ""},
	{routed(`"FailoverRoute|Pool|A"`), "A: ch3 a:1 else for 10s A-stand-ins (A-stand-ins: ch3 a:2 a:3)", ""},
	{selector(`"delete": `+toBoth, `{"type": "FailoverRoute", "children": ["PoolRoute|A", "PoolRoute|B"]}`), "A: ch3 a:1 a:2 a:3 else for 10s B (B: ch3 b:1 b:2)", `delete also went to pool "B"`},
	{routed(`{"type": "MissFailoverRoute", "children": ["PoolRoute|A", "PoolRoute|B"]}`), "A: ch3 a:1 a:2 a:3", `falls back on pool "B", which gets no sets`},

	// Replicas
	{selector(`"get": "RandomRoute|Pool|A"`, `"AllAsyncRoute|Pool|A"`), "A: ch3 a:1 a:2 a:3 x3", "stop every mcrouter first"},
	{selector(`"get": "FailoverRoute|Pool|B"`, `"AllMajorityRoute|Pool|B"`), "B: ch3 b:1@B b:2@B-2 x2", "The first has the primaries"},
	{selector(`"get": "LatestRoute|Pool|B", "set": "AllSyncRoute|Pool|B", "delete": "AllSyncRoute|Pool|B"`, `{"type": "PoolRoute", "pool": "B", "hash": "Crc32"}`),
		"B: crc32 b:1 b:2 x2", "cas, incr, decr, touch reached only some"},
	{selector(`"get": {"type": "MissFailoverRoute", "children": ["PoolRoute|B", "PoolRoute|A"]}`, toBoth), "B+A: ch3 b:1@B b:2@B a:1@A a:2@A a:3@A x2", ""},
	{selector(`"get": "PoolRoute|A"`, toBoth), "A+B: ch3 a:1@A a:2@A a:3@A b:1@B b:2@B x2", `pool "B" got sets but no gets`},
	{routed(`{"type": "AllSyncRoute", "children": ["PoolRoute|A", {"type": "PoolRoute", "pool": "B", "hash": {"salt": "s"}}]}`),
		"A+B: ch3 a:1@A a:2@A a:3@A b:1@B b:2@B x2", `ACTION line 3: route: pool "B" has another hash or salt`},
	{routed(`{"type": "OperationSelectorRoute", "operation_policies": {"get": "PoolRoute|B", "set": "PoolRoute|B", "lease-get": "PoolRoute|B"}}`), "B: ch3 b:1 b:2", "delete, add, replace"},

	// Warm-ups
	{routed(warmB), "B: ch3 b:1 b:2", `set does not reach its warm side, pool "A"`},
	{selector(`"get": `+warmB, toBoth), "A: ch3 a:1 a:2 a:3", "no key starts cold"},
	{selector(`"set": `+toBoth+`, "delete": `+toBoth, warmB), "B: ch3 b:1 b:2", "add does not reach its warm side"},
}

func TestConversions(t *testing.T) {
	for _, test := range conversions {
		c, err := Convert([]byte(test[0]), usual)
		if err != nil {
			t.Errorf("%s: %v", test[0], err)
			continue
		}
		home := load(t, c)
		report := strings.Join(c.Notes, "\n") + strings.Join(append([]string{""}, c.Steps...), "\nACTION ")
		if got := describe(home); got != test[1] || !strings.Contains(report, test[2]) {
			t.Errorf("%s\ngot  %s\nwant %s\nand %q in:\n%s", test[0], got, test[1], test[2], report)
		}
	}
}

func TestPoolSettingsCarryOver(t *testing.T) {
	c, err := Convert([]byte(onePool(`"server_timeout": 250, "weights": [1, 0, 0.25], "servers": ["a:1:ascii:ssl", "a:2:ascii:ssl", "a:3:ascii:ssl"]`)), usual)
	if err != nil {
		t.Fatal(err)
	}
	home := load(t, c)
	if shares := fmt.Sprintf("%.1f", home.Layout().Shares); home.Timeout.String() != "250ms" || !home.Access.Secure || shares != "[0.8 0.0 0.2]" {
		t.Errorf("got shares %s from:\n%s", shares, c.Files[0].Content)
	}
}

func TestServersFromDNSBecomeDiscovery(t *testing.T) {
	c, err := Convert([]byte(onePool(`"servers": ["dnssrv:_cache._tcp.example.invalid"]`)), usual)
	if err != nil {
		t.Fatal(err)
	}
	srv, process := load(t, c).Discovery.SRV, string(c.Files[1].Content)
	if srv != "_cache._tcp.example.invalid" || !strings.Contains(process, "etcd:") || !strings.Contains(strings.Join(c.Steps, ""), "starts cold") {
		t.Errorf("got %q, with the steps %q and:\n%s", srv, c.Steps, process)
	}
}

func TestPrefixesLeadWhereMcroutersDo(t *testing.T) {
	source := file(`"routes": [{"aliases": ["/east/web/"], "route": {"type": "PrefixSelectorRoute", "wildcard": "PoolRoute|A",
		"policies": {"a:": "PoolRoute|A", "b:": "PoolRoute|B", "b:back:": "PoolRoute|A", "b:c:": "PoolRoute|C"}}},
		{"aliases": ["/west/web/"], "route": "PoolRoute|C"}]`)
	if _, err := Convert([]byte(source), usual); err == nil || !strings.Contains(err.Error(), "line 5: routes[1].aliases[0]: /west/web/ cannot be converted: its PoolRoute") {
		t.Fatalf("two regions gave %v", err)
	}
	for keeps, stripped := range map[string][]string{"": {"/east/*/", "/east/web/"}, `"keep_routing_prefix": true,`: nil} {
		options := usual
		options.RoutePrefix = "/east/web/"
		c, err := Convert([]byte(strings.ReplaceAll(source, `"servers"`, keeps+`"servers"`)), options)
		if err != nil {
			t.Fatal(err)
		}
		home := load(t, c)
		for key, want := range map[string]string{"x": "a:1", "a:1": "a:1", "b:1": "b:1", "b:back:1": "a:1", "b:c:1": "c:1"} {
			for _, key := range []string{key, "/east/web/" + key} {
				if got := home.Route([]byte(key)).Servers[0].Address; got != want {
					t.Errorf("%s goes to the pool of %s, want %s", key, got, want)
				}
			}
		}
		if got := slices.Sorted(maps.Keys(home.RoutingPrefixes)); !slices.Equal(got, stripped) || !strings.Contains(c.Steps[0], "/west/web/ is left out") {
			t.Errorf("%v are taken off, and the steps are %q", got, c.Steps)
		}
	}
}

var refusals = [][2]string{
	{"", "not valid JSON"},
	{"{\n\"route\" 1}", "line 2: not valid JSON"},
	{"[]", "must be an object"},
	{strings.Repeat("[", 200) + strings.Repeat("]", 200), "nested more than"},
	{file(`"route": "PoolRoute|A", "route": "PoolRoute|B"`), "line 3: route: is given twice"},
	{file(`"rout": "PoolRoute|A"`), `line 3: rout: the file has a key that the import does not know; the nearest that it does is "route"`},
	{file(`"macros": {}`), "line 3: macros: macros are not expanded"},
	{routed(`"@shard(A)"`), "preprocessed_config"},
	{routed(`{"type": "PoolRoute", "pool": "A", "hash": {"salt": "%salt%"}}`), "line 3: route.hash.salt: "},
	{routed(`{"type": "PoolRoute", "pool": "A", "hash": {"seed": 1}}`), "route.hash.seed: the hash of PoolRoute has a key"},
	{routed(`{"type": "PoolRoute", "pool": "A", "hash": "ConstShard"}`), `route.hash: PoolRoute hashes by "ConstShard"`},
	{routed(`{"type": "PoolRoute", "name": "main", "pool": "A", "shadows": []}`), `route.shadows: PoolRoute "main" cannot be converted`},
	{routed(`"PoolRoute|D"`), `no pool "D"`},
	{routed(`"Pool|A"`), "gives 3 routes"},
	{routed(`"RandomRoute|Pool|A"`), "RandomRoute cannot be converted: it sends a set to a server of its own choice"},
	{routed(`{"type": "HashRoute", "children": ["PoolRoute|A", "PoolRoute|B"]}`), "hashes over other routes"},
	{routed(`{"type": "AllSyncRoute", "children": ["PoolRoute|A", {"type": "KeySplitRoute"}]}`), "line 3: route.children[1]: KeySplitRoute cannot be converted"},
	{routed(`{"type": "AllSyncRoute", "children": ["PoolRoute|A", "Pool|A"]}`), "a:1 is in two of its children"},
	{routed(`{"type": "PrefixSelectorRoute", "policies": {"tmp:": "NullRoute"}, "wildcard": "PoolRoute|A"}`), `route.policies."tmp:": NullRoute cannot be converted`},
	{routed(`{"type": "PrefixSelectorRoute", "policies": {"p": "AllSyncRoute|Pool|A"}, "wildcard": "PoolRoute|A"}`), "route.wildcard: PoolRoute cannot be converted: in routing.yaml"},
	{selector(`"get": "PoolRoute|B"`, `"PoolRoute|A"`), `route.operation_policies.get: PoolRoute cannot be converted: get goes to pool "B", but the keys are on pool "A"`},
	{selector(`"get": "RandomRoute|Pool|A"`, `"PoolRoute|A"`), "RandomRoute cannot be converted: get goes to server a:1"},
	{selector(`"get": {"type": "PoolRoute", "pool": "A", "hash": "Crc32"}`, `"PoolRoute|A"`), "get goes to"},
	{selector(`"delete": `+toBoth, `"PoolRoute|A"`), `delete goes to pool "B"`},
	{selector(`"delete": "PoolRoute|A"`, toBoth), `sets reach pool "B" and deletes may not`},
	{selector(`"fetch": "PoolRoute|A"`, `"PoolRoute|A"`), "operation_policies.fetch: OperationSelectorRoute names an operation"},
	{routed(`{"type": "OperationSelectorRoute", "operation_policies": {"get": "PoolRoute|A"}}`), "set has no route"},
	{file(`"named_handles": {"x": "AllSyncRoute|x"}, "route": "x"`), "in a cycle"},
	{routed(`[{"name": "x", "type": "PoolRoute", "pool": "A"}, {"name": "x", "type": "PoolRoute", "pool": "B"}]`), `"x" is already the name of route[0]`},
	{onePool(`"inherit": "P"`), "in a cycle"},
	{onePool(`"servers": ["a:1"], "colour": 1`), "pools.P.colour: a pool has a key"},
	{onePool(`"servers": ["a:1", "a:1"]`), "servers[1]: \"a:1\" is listed twice"},
	{onePool(`"servers": ["a"]`), "servers[0]: a server is host:port"},
	{onePool(`"servers": ["a:1:caret"]`), `the protocol "caret"`},
	{onePool(`"servers": ["a:1", "a:2:ascii:ssl"]`), "only one of a:1 and a:2 uses ssl"},
	{onePool(`"servers": ["a:1", "a:2"], "weights": [1, 2]`), "weights[1]: a weight must be"},
	{onePool(`"servers": ["localhost:5000"]`), "the proxy would listen on this server's address"},
}

func TestRefusalsNameThePlace(t *testing.T) {
	for _, test := range refusals {
		var fault *yamlfile.Error
		if _, err := Convert([]byte(test[0]), usual); !errors.As(err, &fault) || !strings.Contains(err.Error(), test[1]) {
			t.Errorf("%s\ngot  %v\nwant %s", test[0], err, test[1])
		}
	}
}

func TestRoutesThatMultiplyAreRefused(t *testing.T) {
	handles := `"h0": "Pool|A"`
	for i := range 40 {
		handles += fmt.Sprintf(`, "h%d": ["h%d", "h%d"]`, i+1, i, i)
	}
	if _, err := Convert([]byte(file(`"named_handles": {`+handles+`}, "route": "AllSyncRoute|h40"`)), usual); err == nil || !strings.Contains(err.Error(), "more than 4096 routes") {
		t.Errorf("got %v", err)
	}
}

// FuzzConvert wants files that load, or else an error with a place.
func FuzzConvert(f *testing.F) {
	for _, test := range conversions {
		f.Add(test[0])
	}
	for _, test := range refusals {
		f.Add(test[0])
	}
	f.Fuzz(convertsOrNamesThePlace)
}

func convertsOrNamesThePlace(t *testing.T, source string) {
	var fault *yamlfile.Error
	if c, err := Convert([]byte(source), usual); err == nil {
		load(t, c)
	} else if !errors.As(err, &fault) || fault.Line < 1 {
		t.Fatalf("%s: %v", source, err)
	}
}

// FuzzRoutes does the same for trees of routes, which changes to a file's bytes seldom make.
func FuzzRoutes(f *testing.F) {
	f.Add([]byte{12, 11, 0, 1, 7, 0, 1, 9, 3, 4, 2})
	shapes := []string{
		`"PoolRoute|A"`, `"PoolRoute|B"`, `"PoolRoute|C"`, `"AllSyncRoute|Pool|B"`, `"LatestRoute|Pool|B"`, `"FailoverRoute|Pool|A"`,
		`{"type": "HashRoute", "children": [?, ?]}`, `{"type": "AllSyncRoute", "children": [?, ?]}`, `{"type": "RandomRoute", "children": [?, ?]}`,
		`{"type": "FailoverRoute", "children": [?, ?]}`, `{"type": "MissFailoverRoute", "children": [?, ?]}`, `{"type": "WarmUpRoute", "cold": ?, "warm": ?}`,
		`{"type": "OperationSelectorRoute", "operation_policies": {"get": ?, "delete": ?}, "default_policy": ?}`,
		`{"type": "OperationSelectorRoute", "operation_policies": {"set": ?}}`, `{"type": "OperationSelectorRoute", "operation_policies": {"get": ?}}`,
		`{"type": "FailoverWithExptimeRoute", "normal": ?, "failover": ?}`, `{"type": "PrefixSelectorRoute", "policies": {"a": ?, "ab": ?}, "wildcard": ?}`,
	}
	f.Fuzz(func(t *testing.T, choices []byte) {
		route := "?"
		for _, choice := range choices[:min(len(choices), 40)] {
			route = strings.Replace(route, "?", shapes[int(choice)%len(shapes)], 1)
		}
		convertsOrNamesThePlace(t, routed(strings.ReplaceAll(route, "?", shapes[0])))
	})
}
