package e2e

import (
	"strconv"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestAPoolMovesToAnotherDatabaseUnderWrites(t *testing.T) {
	t.Parallel()
	const keys = 10_000
	server := testbed.Redis(t)
	document := func(database string) string {
		return testbed.Routing(testbed.RedisPool("main", server.Addr).With("database: "+database, "reshard: move", "reshard_rate: 1000000"))
	}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: document("0"), Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main"}}})
	c, direct := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, server.Addr)
	direct.Want("(nil)", "EVAL", "for i = 1, ARGV[1] do redis.call('SET', 'k' .. i, 0) end", "0", strconv.Itoa(keys))

	before, counts, writes := proxy.Status().RoutingRevision, map[string]int{}, 0
	proxy.WriteRouting(document("1"))
	proxy.Signal(syscall.SIGHUP)
	testbed.Eventually(t, "the keys to move", func() bool {
		for range 100 {
			writes++
			key := "k" + strconv.Itoa(1+writes*37%2000)
			counts[key]++
			c.Want(strconv.Itoa(counts[key]), "INCR", key)
		}
		status := proxy.Status()
		return status.RoutingRevision != before && status.Settled
	})
	for key, count := range counts {
		c.Want(strconv.Itoa(count), "GET", key)
	}
	c.Want(strconv.Itoa(keys), "DBSIZE")
	direct.Want("[]", "KEYS", "k*")
	// Every change to the server counts here, so a sweep that chased its own would show.
	if changes, _ := strconv.Atoi(direct.Info("rdb_changes_since_last_save")); changes > 4*(keys+writes) {
		t.Errorf("%d changes for %d keys and %d writes", changes, keys, writes)
	}
}
