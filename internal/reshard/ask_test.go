package reshard

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestCountsAServersKeys(t *testing.T) {
	t.Parallel()
	redis, memcached := testbed.Redis(t), testbed.Memcached(t)
	testbed.DialRedis(t, redis.Addr).Want("OK", "MSET", "a", "1", "b", "2")
	testbed.DialMemcached(t, memcached.Addr).Set("a", "1")
	table, err := routing.Parse([]byte(testbed.Routing(
		testbed.RedisPool("redis", redis.Addr), testbed.MemcachedPool("memcached", memcached.Addr),
		testbed.RedisPool("refusing", testbed.Redis(t, "--rename-command", "DBSIZE", "").Addr))))
	if err != nil {
		t.Fatal(err)
	}
	for pool, want := range map[string]int64{"redis": 2, "memcached": 1, "refusing": 0} {
		testbed.Eventually(t, "the count of "+pool, func() bool {
			keys, known := countKeys(t.Context(), routing.Place{Pool: table.Pool(pool)})
			return keys == want && known == (want > 0)
		})
	}
}
