package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A sentinelBed has the masters "one", with a replica, and "two".
type sentinelBed struct {
	primary, replica, sentinel *testbed.Server
	proxy                      *testbed.Proxy
	key, other                 string // of "one" and of "two"
}

func startReplica(t *testing.T, primary string) *testbed.Server {
	host, port, _ := net.SplitHostPort(primary)
	testbed.DialRedis(t, primary).Want("OK", "CONFIG", "SET", "repl-diskless-sync-delay", "0")
	replica := testbed.Redis(t, "--replicaof", host, port)
	awaitReplication(t, replica.Addr)
	return replica
}

func startSentinel(t *testing.T, config string) *testbed.Server {
	addr, path := testbed.FreeAddr(t), filepath.Join(t.TempDir(), "sentinel.conf")
	host, port, _ := net.SplitHostPort(addr)
	if err := os.WriteFile(path, fmt.Appendf(nil, "bind %s\nport %s\n%s", host, port, config), 0o600); err != nil {
		t.Fatal(err)
	}
	return testbed.Start(t, localserver.Spec{Program: "redis-server", Args: []string{path, "--sentinel"}, Addr: addr})
}

func startSentinelBed(t *testing.T, settings ...string) *sentinelBed {
	b, second := &sentinelBed{primary: testbed.Redis(t)}, testbed.Redis(t)
	b.replica = startReplica(t, b.primary.Addr)
	var config string
	for name, server := range map[string]*testbed.Server{"one": b.primary, "two": second} {
		host, port, _ := net.SplitHostPort(server.Addr)
		config += fmt.Sprintf("sentinel monitor %[1]s %[2]s %[3]s 1\nsentinel down-after-milliseconds %[1]s 2000\nsentinel failover-timeout %[1]s 5000\n", name, host, port)
	}
	b.sentinel = startSentinel(t, config)
	sentinel := testbed.DialRedis(t, b.sentinel.Addr)
	testbed.Eventually(t, "the sentinel to find the replica", func() bool { return len(sentinel.Do("SENTINEL", "REPLICAS", "one").Items) == 1 })

	pool := testbed.RedisPool("main").With(fmt.Sprintf("sentinel: [%q, %q]", testbed.FreeAddr(t), b.sentinel.Addr), "servers: [{name: one}, {name: two}]")
	b.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool.With(settings...))})
	client, direct := testbed.DialRedis(t, b.proxy.Addr("main")), testbed.DialRedis(t, b.primary.Addr)
	for i := 0; b.key == "" || b.other == ""; i++ {
		key := fmt.Sprint("k", i)
		client.Want("OK", "SET", key, "untouched")
		if direct.Do("EXISTS", key).Text == "1" {
			b.key = key
		} else {
			b.other = key
		}
	}
	direct.Want("OK", "SET", b.key, "kept")
	direct.Want("1", "WAIT", "1", "0")
	return b
}

func TestSentinelFailoverIsFollowed(t *testing.T) {
	t.Parallel()
	b := startSentinelBed(t)
	b.primary.Kill()
	awaitPromotion(t, b.proxy, b.replica.Addr, b.key, b.other)
}

func TestSentinelSwitchLeavesALivePrimary(t *testing.T) {
	t.Parallel()
	b := startSentinelBed(t)
	sentinel := testbed.DialRedis(t, b.sentinel.Addr)
	testbed.Eventually(t, "the failover to start", func() bool { return !sentinel.Do("SENTINEL", "FAILOVER", "one").IsError() })
	testbed.Eventually(t, "the promotion", func() bool { return isPrimary(b.replica.Addr) })
	client, promoted := testbed.DialRedis(t, b.proxy.Addr("main")), testbed.DialRedis(t, b.replica.Addr)
	promoted.Want("OK", "SET", b.key, "new")
	testbed.Eventually(t, "reads to come from the new primary", func() bool { return client.Do("GET", b.key).Text == "new" })
	client.Want("OK", "SET", b.key, "newer")
	promoted.Want("newer", "GET", b.key)
}

func TestSentinelPoolChecksRoles(t *testing.T) {
	t.Parallel()
	b := startSentinelBed(t, "replica_reads: {mode: prefer_replica}")
	client := testbed.DialRedis(t, b.proxy.Addr("main"))
	awaitReadsFrom(t, client, b.key, b.replica.Addr)

	// The sentinel's word is now out of date, and the old primary would take writes.
	b.sentinel.Pause()
	old := testbed.DialRedis(t, b.primary.Addr)
	host, port, _ := net.SplitHostPort(testbed.FreeAddr(t))
	old.Want("OK", "CONFIG", "SET", "replica-read-only", "no")
	old.Want("OK", "REPLICAOF", host, port)
	testbed.Eventually(t, "writes to stop", func() bool { return client.Do("SET", b.key, "lost").IsError() })
	client.Want("untouched", "GET", b.other)
}

// A splitBed is a master as a partition leaves it: two servers say that they are
// its primary, each with a sentinel. The key "side" tells them apart.
type splitBed struct {
	*testing.T
	old, current    *testbed.Server
	stale, informed *testbed.Server // their sentinels
	pool            testbed.Pool
	proxy           *testbed.Proxy
	client          *testbed.RedisConn
}

func startSplitBed(t *testing.T) *splitBed {
	t.Parallel()
	side := func(name string, epoch int) (server, sentinel *testbed.Server) {
		server = testbed.Redis(t)
		testbed.DialRedis(t, server.Addr).Want("OK", "SET", "side", name)
		host, port, _ := net.SplitHostPort(server.Addr)
		return server, startSentinel(t, fmt.Sprintf("sentinel monitor one %s %s 2\nsentinel config-epoch one %d\n", host, port, epoch))
	}
	b := &splitBed{T: t}
	b.old, b.stale = side("old", 1)
	b.current, b.informed = side("current", 2)
	b.pool = testbed.RedisPool("main").With(fmt.Sprintf("sentinel: [%q, %q]", b.stale.Addr, b.informed.Addr), "servers: [{name: one}]")
	b.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(b.pool)})
	b.client = testbed.DialRedis(t, b.proxy.Addr("main"))
	b.awaitSide("current")
	return b
}

func (b *splitBed) awaitSide(name string) {
	b.Helper()
	testbed.Eventually(b, "reads from the "+name+" primary", func() bool { return b.client.Do("GET", "side").Text == name })
}

// awaitRounds waits until the proxy has asked the stale sentinel a few more times.
func (b *splitBed) awaitRounds() {
	sentinel, own := testbed.DialRedis(b, b.stale.Addr), 0
	asked := func() int {
		all, _ := strconv.Atoi(sentinel.Info("total_commands_processed"))
		own++
		return all - own
	}
	before := asked()
	testbed.Eventually(b, "the proxy to ask again", func() bool { return asked() >= before+4 })
}

func TestSentinelWithAnOlderEpochIsNotBelieved(t *testing.T) {
	b := startSplitBed(t)
	b.informed.Kill()
	b.awaitRounds()
	b.client.Want("current", "GET", "side")

	b.current.Kill()
	b.awaitRounds()
	wantLast(t, b.client, "(error) …", "GET side")

	b.current.Restart()
	host, port, _ := net.SplitHostPort(testbed.FreeAddr(t))
	testbed.DialRedis(t, b.current.Addr).Want("OK", "REPLICAOF", host, port)
	b.awaitSide("old")
}

func TestSentinelsThatAllStartAfreshAreBelieved(t *testing.T) {
	b := startSplitBed(t)
	host, port, _ := net.SplitHostPort(b.old.Addr)
	wantLast(t, testbed.DialRedis(t, b.informed.Addr), "OK", "SENTINEL REMOVE one", "SENTINEL MONITOR one "+host+" "+port+" 2")
	b.awaitSide("old")
}

func TestSentinelPoolRemembersThroughAnEdit(t *testing.T) {
	b := startSplitBed(t)
	b.informed.Kill()
	b.proxy.SetRouting(testbed.Routing(b.pool.With("replica_reads: {mode: prefer_replica}")))
	b.client.Want("current", "GET", "side")
	b.stale.Kill()
	b.proxy.SetRouting(testbed.Routing(b.pool))
	b.client.Want("current", "GET", "side")
}

// startLoneMaster returns a server and a sentinel that knows it as "one".
func startLoneMaster(t *testing.T) (server, sentinel *testbed.Server) {
	server = testbed.Redis(t)
	host, port, _ := net.SplitHostPort(server.Addr)
	return server, startSentinel(t, fmt.Sprintf("sentinel monitor one %s %s 1\n", host, port))
}

func TestSentinelPoolWithAnUnknownName(t *testing.T) {
	t.Parallel()
	server, sentinel := startLoneMaster(t)
	pool := testbed.RedisPool("main").With(fmt.Sprintf("sentinel: [%q, %q]", testbed.FreeAddr(t), sentinel.Addr), "servers: [{name: one}, {name: two}]")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
	client, key := testbed.DialRedis(t, proxy.Addr("main")), "k"
	for !client.Do("GET", key).IsError() {
		key += "k"
	}
	for _, command := range []string{"GET %s", "BLPOP %s 1", "SUBSCRIBE %s", "WATCH %s"} {
		wantLast(t, client, `(error) …"two" has no known primary…`, fmt.Sprintf(command, key))
	}
	proxy.AwaitLogged("No such master with that name")

	direct, last, since := testbed.DialRedis(t, server.Addr), 0, time.Now()
	testbed.Eventually(t, "the healthy master to be asked less often", func() bool {
		client.Do("GET", key)
		// The sentinel asks too, but only every 10 s. This INFO counts itself.
		count, _ := strconv.Atoi(strings.TrimPrefix(strings.Split(direct.Info("cmdstat_info"), ",")[0], "calls="))
		if count != last+1 {
			since = time.Now()
		}
		last = count
		return time.Since(since) > 600*time.Millisecond
	})

	host, port, _ := net.SplitHostPort(testbed.Redis(t).Addr)
	testbed.DialRedis(t, sentinel.Addr).Want("OK", "SENTINEL", "MONITOR", "two", host, port, "1")
	testbed.Eventually(t, "the name to work", func() bool { return !client.Do("GET", key).IsError() })
}

func TestSentinelThatRefusesItsEventsIsLoggedOnce(t *testing.T) {
	t.Parallel()
	_, sentinel := startLoneMaster(t)
	direct := testbed.DialRedis(t, sentinel.Addr)
	direct.Want("OK", "ACL", "SETUSER", "proxy", "on", ">"+accessPassword, "resetchannels", "+sentinel", "+psubscribe")
	pool := testbed.RedisPool("main").With(fmt.Sprintf("sentinel: [%q]", sentinel.Addr), "servers: [{name: one}]",
		"sentinel_access: {auth: {username: proxy, password_env: PW}}")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Env: []string{"PW=" + accessPassword}})
	testbed.Eventually(t, "a second refusal", func() bool {
		refusals := direct.Do("ACL", "LOG").Items
		return len(refusals) > 0 && refusals[0].Items[1].Text != "1" // its count
	})
	direct.Want("OK", "ACL", "SETUSER", "proxy", "&*")
	testbed.Eventually(t, "the subscription", func() bool { return strings.Contains(direct.Do("CLIENT", "LIST").Text, "psub=1") })
	if count := strings.Count(proxy.Log(), "NOPERM"); count != 1 {
		t.Errorf("the refusal was logged %d times", count)
	}
}
