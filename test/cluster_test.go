package e2e

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/rediscluster"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A redisCluster has three primaries, and perhaps more nodes with no slots.
type redisCluster struct {
	*testing.T
	nodes []*testbed.Server
}

func startCluster(t *testing.T, size int, args ...string) *redisCluster {
	c := &redisCluster{T: t}
	var nodes []rediscluster.Node
	for range size {
		node := rediscluster.Node{Addr: testbed.FreeAddr(t), BusAddr: testbed.FreeAddr(t)}
		nodes = append(nodes, node)
		c.nodes = append(c.nodes, testbed.Start(t, node.Spec(append([]string{"--repl-diskless-sync-delay", "0"}, args...)...)))
	}
	if err := rediscluster.Form(nodes, 3); err != nil {
		t.Fatal(err)
	}
	return c
}

// pool lists a seed that is down first.
func (c *redisCluster) pool(settings ...string) testbed.Pool {
	return testbed.RedisPool("main").With(fmt.Sprintf("cluster: [%q, %q]", testbed.FreeAddr(c), c.nodes[1].Addr)).With(settings...)
}

func (c *redisCluster) proxy(settings ...string) *testbed.Proxy {
	return testbed.StartProxy(c, testbed.ProxyConfig{
		Routing:   testbed.Routing(c.pool(settings...)),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "allow: [keys, flush, split_transactions]"}},
	})
}

func (c *redisCluster) node(i int) *testbed.RedisConn { return testbed.DialRedis(c, c.nodes[i].Addr) }
func (c *redisCluster) id(i int) string               { return c.node(i).Do("CLUSTER", "MYID").Text }

// replicate makes the fourth node a replica of the first.
func (c *redisCluster) replicate() {
	const replica, primary = 3, 0
	testbed.Eventually(c, "the replica to know its primary", func() bool {
		return !c.node(replica).Do("CLUSTER", "REPLICATE", c.id(primary)).IsError()
	})
	for i := range c.nodes {
		conn, id := c.node(i), c.id(primary)
		testbed.Eventually(c, "every node to hear of the replica", func() bool { return len(conn.Do("CLUSTER", "REPLICAS", id).Items) > 0 })
	}
	awaitReplication(c.T, c.nodes[replica].Addr)
}

func awaitReplication(t *testing.T, replica string) {
	conn := testbed.DialRedis(t, replica)
	testbed.Eventually(t, "the replica to link", func() bool { return conn.Info("master_link_status") == "up" })
}

// keyOn returns a key of one of the three first primaries.
func keyOn(primary int, prefix string) string {
	for i := 0; ; i++ {
		if key := prefix + strconv.Itoa(i); placement.Slot([]byte(key))*3/placement.SlotCount == primary {
			return key
		}
	}
}

// A migration moves one key's slot step by step.
type migration struct {
	*redisCluster
	slot     string
	from, to int
}

func (c *redisCluster) beginMigration(key string, from, to int) migration {
	m := migration{c, strconv.Itoa(placement.Slot([]byte(key))), from, to}
	c.node(to).Want("OK", "CLUSTER", "SETSLOT", m.slot, "IMPORTING", c.id(from))
	c.node(from).Want("OK", "CLUSTER", "SETSLOT", m.slot, "MIGRATING", c.id(to))
	return m
}

func (m migration) move(key string) {
	host, port, _ := strings.Cut(m.nodes[m.to].Addr, ":")
	if reply := m.node(m.from).Do("MIGRATE", host, port, key, "0", "30000"); reply.IsError() {
		m.Fatal(reply)
	}
}

func (m migration) finish() {
	for _, key := range m.node(m.from).Do("CLUSTER", "GETKEYSINSLOT", m.slot, "1000").Items {
		m.move(key.Text)
	}
	for _, i := range []int{m.to, m.from} {
		m.node(i).Want("OK", "CLUSTER", "SETSLOT", m.slot, "NODE", m.id(m.to))
	}
}

func TestClusterCountersAreExactThroughAReshard(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	proxy := c.proxy()
	client := testbed.DialRedis(t, proxy.Addr("main"))
	var keys []string
	var increments strings.Builder
	for i := range 1000 {
		keys = append(keys, fmt.Sprint("counter:", i))
		increments.WriteString(testbed.Command("INCR", keys[i]) + testbed.Command("GET", keys[i]))
	}
	resharded := make(chan error, 1)
	reshard := exec.CommandContext(t.Context(), "redis-cli", "--cluster", "reshard", c.nodes[0].Addr, "--cluster-yes",
		"--cluster-from", c.id(0), "--cluster-to", c.id(2), "--cluster-slots", "1000")
	go func() {
		out, err := reshard.CombinedOutput()
		if err != nil {
			err = fmt.Errorf("%w: %s", err, out[max(0, len(out)-500):])
		}
		resharded <- err
	}()
	for round, last := 1, false; !last; round++ {
		last = len(resharded) > 0
		total := strconv.Itoa(round)
		client.Send(increments.String())
		client.Expect(strings.Repeat(fmt.Sprintf(":%s\r\n$%d\r\n%s\r\n", total, len(total), total), len(keys)))
		client.Want(fmt.Sprint(slices.Repeat([]string{total}, len(keys))), append([]string{"MGET"}, keys...)...)
		time.Sleep(50 * time.Millisecond) // leaves the reshard some CPU
	}
	if err := <-resharded; err != nil {
		t.Fatal(err)
	}
	if proxy.Metric("cacheproxy_cluster_redirects_total") == 0 {
		t.Error("no request met the reshard")
	}
}

func TestClusterKeepsOrderWhileASlotIsHalfMoved(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 4, "--cluster-announce-hostname", "localhost", "--cluster-preferred-endpoint-type", "hostname")
	proxy := c.proxy()
	client := testbed.DialRedis(t, proxy.Addr("main"))
	tag := "{" + keyOn(0, "t") + "}"
	a, b := tag+"a", tag+"b"
	client.Want("OK", "MSET", a, "1", b, "1")

	m := c.beginMigration(a, 0, 3) // to a primary that has no slot yet
	m.move(a)
	client.Want("2", "INCR", a)
	before := proxy.Metric("cacheproxy_cluster_redirects_total")
	client.Send(testbed.Command("MSET", a, "10", b, "10") + testbed.Command("INCR", b) + testbed.Command("MGET", a, b))
	testbed.Eventually(t, "MSET to be tried again", func() bool { return proxy.Metric("cacheproxy_cluster_redirects_total") > before+2 })
	m.finish()
	client.Expect("+OK\r\n:11\r\n*2\r\n$2\r\n10\r\n$2\r\n11\r\n")
}

func TestClusterIgnoresARedirectThatAScriptMadeUp(t *testing.T) {
	t.Parallel()
	c, elsewhere := startCluster(t, 3), testbed.Redis(t)
	client := testbed.DialRedis(t, c.proxy("timeout: 300ms").Addr("main"))
	direct := testbed.DialRedis(t, elsewhere.Addr)
	before := direct.Info("total_connections_received")
	if reply := client.Do("EVAL", "return redis.error_reply('MOVED 1 "+elsewhere.Addr+"')", "1", "k"); !reply.IsError() {
		t.Errorf("got %s", reply)
	}
	if direct.Info("total_connections_received") != before {
		t.Error("the proxy connected to a server outside the cluster")
	}
}

// isPrimary asks on a new connection, as Sentinel closes the old ones.
func isPrimary(addr string) bool {
	const primaryRole = "*3" // a replica's answer has five parts
	return localserver.Answers(addr, "ROLE\r\n", primaryRole)() == nil
}

// awaitPromotion reads other without error until the replica has taken over and
// key can be written again.
func awaitPromotion(t *testing.T, proxy *testbed.Proxy, replica, key, other string) {
	client := testbed.DialRedis(t, proxy.Addr("main"))
	testbed.Eventually(t, "the promotion", func() bool {
		client.Want("untouched", "GET", other)
		return isPrimary(replica)
	})
	promoted := time.Now()
	testbed.Eventually(t, "writes to resume", func() bool {
		client.Want("untouched", "GET", other)
		return !client.Do("APPEND", key, "!").IsError()
	})
	t.Logf("writes resumed %s after the promotion", time.Since(promoted))
	testbed.DialRedis(t, replica).Want("kept!", "GET", key)
}

func TestClusterFollowsAFailover(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 4, "--cluster-node-timeout", "2000", "--cluster-replica-validity-factor", "0")
	c.replicate()
	proxy := c.proxy()
	key, other := keyOn(0, "k"), keyOn(1, "k")
	testbed.DialRedis(t, proxy.Addr("main")).Want("OK", "MSET", key, "kept", other, "untouched")
	replica := c.node(3)
	testbed.Eventually(t, "the key to replicate", func() bool { return len(replica.Keys()) == 1 })
	c.nodes[0].Kill()
	awaitPromotion(t, proxy, c.nodes[3].Addr, key, other)
}

func TestClusterSpreadsAViralKeyWhileItsSlotMoves(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	b := &historyBed{T: t, etcd: testbed.Etcd(t), pool: c.pool(), load: history.NewLoad(t, protocol.Redis, 1)}
	b.setHotKeys("mode: copy, min_rate: 5")
	b.load.Start(viralTraffic, b.join(neverExpires), b.join(neverExpires))
	b.awaitCopiesInUse()
	from := placement.Slot([]byte("viral")) * 3 / placement.SlotCount
	for i := range c.nodes {
		conn := c.node(i)
		testbed.Eventually(t, "a copy on every other primary", func() bool { return i == from || len(conn.Do("KEYS", "*__cacheproxy:copy:*").Items) > 0 })
	}
	m := c.beginMigration("viral", from, (from+1)%3)
	m.move("viral")
	b.awaitCopiesInUse()
	m.finish()
	b.awaitCopiesInUse()

	b.load.Verify()
	for _, p := range b.proxies {
		if err := b.load.Err(p.Addr("main")); err != nil {
			t.Error(err)
		}
	}
}

func TestClusterReplicaAnswersReads(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 4)
	c.replicate()
	client := testbed.DialRedis(t, c.proxy("replica_reads: {mode: prefer_replica}").Addr("main"))
	key := keyOn(0, "k")
	client.Want("OK", "SET", key, "v")
	awaitReadsFrom(t, client, key, c.nodes[3].Addr)
}

func TestClusterReplicaIsLeftOutWhileASlotMigrates(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 4)
	c.replicate()
	client := testbed.DialRedis(t, c.proxy("replica_reads: {mode: prefer_replica, max_lag: 1s}").Addr("main"))
	moved, kept := keyOn(0, "moved"), keyOn(0, "kept")
	client.Want("OK", "MSET", moved, "v", kept, "v")
	awaitReadsFrom(t, client, moved, c.nodes[3].Addr)

	m := c.beginMigration(moved, 0, 2)
	m.move(moved)
	awaitReadsFrom(t, client, moved, c.nodes[2].Addr)
	client.Want("v", "GET", moved)
	m.finish()
	awaitReadsFrom(t, client, kept, c.nodes[3].Addr)
}

func TestClusterOutlivesItsSeedsThroughAnEdit(t *testing.T) {
	t.Parallel()
	c, key := startCluster(t, 4), keyOn(0, "k")
	seed := testbed.StartRelay(t, c.nodes[0].Addr)
	pool := testbed.RedisPool("main").With(fmt.Sprintf("cluster: [%q]", seed.Addr))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
	client := testbed.DialRedis(t, proxy.Addr("main"))
	client.Want("OK", "SET", key, "v")

	seed.Cut()
	proxy.SetRouting(testbed.Routing(pool.With("replica_reads: {mode: prefer_replica}")))
	client.Want("v", "GET", key)
	c.replicate()
	awaitReadsFrom(t, client, key, c.nodes[3].Addr)
}

// Nothing else wakes an idle fleet of one.
func TestCopiesFollowASlotOnARoutingFile(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	proxy := c.proxy("hot_keys: {mode: copy, pinned: [hot]}")
	owner := placement.Slot([]byte("hot")) * 3 / placement.SlotCount
	for range 3 {
		former := owner
		owner = (owner + 1) % 3
		c.beginMigration("hot", former, owner).finish()
		want := slices.Sorted(slices.Values([]string{c.nodes[former].Addr, c.nodes[(owner+1)%3].Addr}))
		testbed.Eventually(t, "copies on the other two primaries", func() bool {
			var keys []struct{ Servers []string }
			_, body := proxy.Get("/v1/hotkeys")
			return json.Unmarshal([]byte(body), &keys) == nil && len(keys) == 1 && slices.Equal(slices.Sorted(slices.Values(keys[0].Servers)), want)
		})
	}
}
