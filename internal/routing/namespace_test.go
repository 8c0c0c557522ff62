package routing

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

func randomText(random *rand.Rand, alphabet string, size int) string {
	text := make([]byte, size)
	for i := range text {
		text[i] = alphabet[random.IntN(len(alphabet))]
	}
	return string(text)
}

func TestPatternsOverlapExactlyIfAKeyMatchesBoth(t *testing.T) {
	t.Parallel()
	keys := []string{""}
	for i := 0; len(keys[i]) < 8; i++ {
		keys = append(keys, keys[i]+"a", keys[i]+":")
	}
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		p, q := Pattern(randomText(random, "a:*", 1+random.IntN(4))), Pattern(randomText(random, "a:*", 1+random.IntN(4)))
		if p.check() != nil || q.check() != nil {
			continue
		}
		prefix, both, met := randomText(random, "a:", random.IntN(4)), false, false
		for _, key := range keys {
			matches := p.Match([]byte(key)) > 0
			both, met = both || matches && q.Match([]byte(key)) > 0, met || matches && strings.HasPrefix(key, prefix)
		}
		if p.overlaps(q) != both || p.Meets(prefix) != met {
			t.Fatalf("%q overlaps %q: %v, want %v; meets %q: %v, want %v", p, q, p.overlaps(q), both, prefix, p.Meets(prefix), met)
		}
	}
}

func TestAStoredNameIsPlacedWithItsKey(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(2, 2))
	for _, settings := range []string{"placement: ring", "placement: slots", "placement: jump", `placement: ketama, hash_tag: "::"`, `hash_tag: ""`} {
		table, err := Parse([]byte(`pools: {p: {protocol: redis, ` + settings + `, servers: [{address: "a:1"}, {address: "a:2"}, {address: "a:3"}]}}`))
		if err != nil {
			t.Fatal(err)
		}
		for range 500 {
			pool, key := table.Pools[0], []byte(randomText(random, "abcdefgh{}:\x00", 1+random.IntN(20)))
			stored := pool.AppendStoredName(nil, key, randomText(random, "ABC234", protocol.VersionSize))
			if base, _ := protocol.CutVersion(stored); string(base) != string(key) || pool.Place(stored) != pool.Place(key) || placement.Slot(stored) != placement.Slot(key) {
				t.Fatalf("with %s, %q is not with %q", settings, stored, key)
			}
		}
	}
}

func TestStoredNamesKeepTheirFormat(t *testing.T) {
	t.Parallel()
	const shortened = "user:48c38708847cef944~cacheproxy:34422972d5dab5e6~cacheproxy:namespace-v1ADOC"
	pool := &Pool{Protocol: protocol.Memcached}
	for key, want := range map[string]string{"user:42:": "user:42:~cacheproxy:namespace-v1@ONJ", "user:4 2:": shortened} {
		if got := string(pool.AppendVersionKey(nil, []byte(key))); got != want {
			t.Errorf("the version of %q is under %q, want %q", key, got, want)
		}
	}
}

func TestNamespaceSettings(t *testing.T) {
	t.Parallel()
	parse := func(main, users string) (*Table, error) {
		return Parse(fmt.Appendf(nil, "pools:\n  main: {protocol: memcached, servers: [{address: 'a:1'}], %s}\n  users: {protocol: memcached, %s}", main, users))
	}
	const ns, own = `namespaces: [{pattern: "user:*:"}]`, `servers: [{address: "a:2"}]`
	for _, test := range []struct{ main, users, want string }{
		{`namespaces: [{pattern: "user:*"}]`, own, "a star must be followed"},
		{`namespaces: [{pattern: "a:", max_ttl: 1000h}]`, own, "max_ttl"},
		{`namespaces: [{pattern: "user:*:"}, {pattern: "user:*:posts:"}]`, own, "cannot nest or overlap"},
		{ns + `, prefixes: {"user:": users}`, own + `, namespaces: [{pattern: "user:"}]`, "cannot nest or overlap"},
		{ns + `, prefixes: {"user:1:a": users}`, own, "would divide a namespace"},
		{`prefixes: {"user:1:a": users}`, own + ", " + ns, "would divide a namespace"},
		{ns + `, prefixes: {"user:a b": users}`, own, "no space"},
		{ns + `, hot_keys: {pinned: ["user:1:a"]}`, own, "cannot be pinned"},
		{ns, `servers: [{address: "a:1"}]`, "needs the namespace"},
	} {
		if _, err := parse(test.main, test.users); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s with %s gave %v, want %q", test.main, test.users, err, test.want)
		}
	}
	table, err := parse(`namespaces: [{pattern: "user:*:posts:"}, {pattern: "user:*:likes:"}, {pattern: "page:"}], prefixes: {"user:": users}`, own)
	if err != nil {
		t.Fatal(err)
	}
	if users := table.Pool("users"); len(users.Namespaces) != 2 || string(users.NamespaceOf([]byte("user:1:likes:2"))) != "user:1:likes:" {
		t.Errorf("the prefix's pool has %v", users.Namespaces)
	}
}
