package e2e

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/localserver"
	"github.com/cacheproxy/cacheproxy/internal/testbed"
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

func startSentinelBed(t *testing.T, settings ...string) *sentinelBed {
	b, second := &sentinelBed{primary: testbed.Redis(t)}, testbed.Redis(t)
	b.replica = startReplica(t, b.primary.Addr)
	addr := testbed.FreeAddr(t)
	host, port, _ := net.SplitHostPort(addr)
	config := fmt.Sprintf("bind %s\nport %s\n", host, port)
	for name, server := range map[string]*testbed.Server{"one": b.primary, "two": second} {
		host, port, _ := net.SplitHostPort(server.Addr)
		config += fmt.Sprintf("sentinel monitor %[1]s %[2]s %[3]s 1\nsentinel down-after-milliseconds %[1]s 2000\nsentinel failover-timeout %[1]s 5000\n", name, host, port)
	}
	path := filepath.Join(t.TempDir(), "sentinel.conf")
	if err := os.WriteFile(path, []byte(config), 0o600); err != nil {
		t.Fatal(err)
	}
	b.sentinel = testbed.Start(t, localserver.Spec{Program: "redis-server", Args: []string{path, "--sentinel"}, Addr: addr})
	sentinel := testbed.DialRedis(t, addr)
	testbed.Eventually(t, "the sentinel to find the replica", func() bool { return len(sentinel.Do("SENTINEL", "REPLICAS", "one").Items) == 1 })

	pool := testbed.RedisPool("main").With(fmt.Sprintf("sentinel: [%q, %q]", testbed.FreeAddr(t), addr), "servers: [{name: one}, {name: two}]")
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
