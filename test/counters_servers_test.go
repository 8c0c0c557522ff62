package e2e

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// countUntilSplit returns how many increments that took.
func countUntilSplit(p *testbed.Proxy, c *testbed.RedisConn, key string) (n int) {
	p.UntilGrown(partIncrements, 30, func() {
		for range 40 {
			n++
			c.Want(fmt.Sprint(n), "INCR", key) // a lone client's replies are exact
		}
	})
	return n
}

func TestSplitCountersInACluster(t *testing.T) {
	t.Parallel()
	const key = "views:{tagged}"
	cluster := startCluster(t, 3)
	p := cluster.proxy(splitViews, "timeout: 10s")
	c := testbed.DialRedis(t, p.Addr("main"))
	n := countUntilSplit(p, c, key)
	c.Want(fmt.Sprint(n), "GET", key)
	wantParts := func(want int) {
		for i := range cluster.nodes {
			if parts := cluster.node(i).Do("KEYS", "*"+protocol.CounterPart+"*").Items; len(parts) != want {
				t.Errorf("node %d has the parts %v, want %d", i, parts, want)
			}
		}
	}
	wantParts(1)
	p.SetRouting(testbed.Routing(cluster.pool("timeout: 10s")))
	c.Want(fmt.Sprint(n), "GET", key)
	wantParts(0)
}

func TestSplitCountersWhenServersAndProxiesFail(t *testing.T) {
	t.Parallel()
	const key = "views:1"
	servers := []*testbed.Server{testbed.Redis(t), testbed.Redis(t), testbed.Redis(t)}
	pool := testbed.RedisPool("main", servers[0].Addr, servers[1].Addr, servers[2].Addr).With("timeout: 10s", "databases: 2")
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool.With(splitViews))})
	dial := func() *testbed.RedisConn {
		c := testbed.DialRedis(t, p.Addr("main"))
		c.Want("OK", "SELECT", "1")
		return c
	}
	restart := func(settings ...string) {
		p.Kill()
		p.WriteRouting(testbed.Routing(pool.With(settings...)))
		p.Restart()
		testbed.Eventually(t, "the file to be in force", func() bool { s := p.Status(); return s.Settled && s.RoutingError == "" })
	}
	n := countUntilSplit(p, dial(), key)
	restart()
	dial().Want(fmt.Sprint(n), "GET", key)
	restart(splitViews)

	// Full servers still take a delete.
	c := dial()
	c.Want("1", "DEL", key)
	countUntilSplit(p, c, key)
	for _, limit := range []string{"1", "0"} {
		for _, server := range servers {
			testbed.DialRedis(t, server.Addr).Want("OK", "CONFIG", "SET", "maxmemory", limit)
		}
		c.Want(limit, "DEL", key)
	}

	// No read leaves out a part that it cannot reach, and increments go round that.
	countUntilSplit(p, c, key)
	table, _ := routing.Parse([]byte(testbed.Routing(pool)))
	other := servers[(table.Pool("main").Place([]byte(key))+1)%len(servers)]
	other.Kill()
	if reply := c.Do("GET", key); !reply.IsError() {
		t.Errorf("a read gave %s while a part was out of reach", reply)
	}
	testbed.Eventually(t, "increments to go round the server", func() bool {
		return !slices.ContainsFunc([]testbed.Reply{c.Do("INCR", key), c.Do("INCR", key), c.Do("INCR", key)}, testbed.Reply.IsError)
	})
	other.Restart()
	testbed.Eventually(t, "the counter to be gone with its part", func() bool {
		reply := c.Do("GET", key)
		if !reply.Null && !reply.IsError() {
			t.Fatalf("a read gave %s after a part was lost", reply)
		}
		return reply.Null
	})
}
