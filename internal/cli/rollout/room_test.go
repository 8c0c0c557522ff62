package rollout

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestPlanWarnsOfADestinationWithoutRoom(t *testing.T) {
	t.Parallel()
	value := strings.Repeat("v", 100_000)
	redis, memcached := testbed.Redis(t).Addr, testbed.Memcached(t).Addr
	toRedis, toMemcached := testbed.DialRedis(t, redis), testbed.DialMemcached(t, memcached)
	for i := range 80 {
		toRedis.Want("OK", "SET", fmt.Sprint(i), value)
		toMemcached.Set(fmt.Sprint(i), value)
	}
	lru := testbed.Redis(t, "--maxmemory", "7mb", "--maxmemory-policy", "allkeys-lru").Addr
	strict, small := testbed.Redis(t, "--maxmemory", "3mb").Addr, testbed.Memcached(t, "-m", "7").Addr
	alias, silent := testbed.StartRelay(t, memcached), testbed.StartRelay(t, small)
	silent.Stall()
	server := func(name, addr string) string { return fmt.Sprintf("{name: %s, address: %q},", name, addr) }
	const evict = "when_full: evict,"
	for _, test := range []struct{ speaks, setting, servers, want string }{
		{"redis", "", server("a", redis) + server("b", lru), ""},
		{"redis", "", server("b", lru), "free under allkeys-lru; raise its maxmemory, or set when_full: evict"},
		{"redis", "", server("a", lru), "has no room"},
		{"redis", evict, server("b", lru), ""},
		{"redis", evict, server("b", strict), "free under noeviction"},
		{"redis", "reshard: swap,", server("b", strict), ""},
		{"memcached", "", server("a", memcached) + server("b", small), ""},
		{"memcached", "", server("b", small), "7.0 MiB free; give it more memory, or set when_full: evict"},
		{"memcached", "", server("a", alias.Addr), ""},
		{"memcached", "", server("b", silent.Addr), "room is unknown for 1 of the servers"},
	} {
		draft := func(servers string) Draft {
			return Draft{Text: "pools: {main: {protocol: " + test.speaks + ", " + test.setting + " servers: [" + servers + "]}}"}
		}
		old := server("a", map[string]string{"redis": redis, "memcached": memcached}[test.speaks])
		preview, err := CompareFiles(draft(old), draft(test.servers))
		if err != nil {
			t.Fatal(err)
		}
		preview.CheckRoom(t.Context())
		if got := preview.String(); !strings.Contains(got, test.want) || test.want == "" && strings.Contains(got, "room") {
			t.Errorf("got\n%s\nwant %q", got, test.want)
		}
	}
}
