package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// awaitReadsFrom waits until ten reads in a row find key on the server at addr.
func awaitReadsFrom(t *testing.T, client *testbed.RedisConn, key, addr string) {
	t.Helper()
	server := testbed.DialRedis(t, addr)
	testbed.Eventually(t, "reads from "+addr, func() bool {
		server.Want("OK", "CONFIG", "RESETSTAT")
		for range 10 {
			client.Do("GET", key)
		}
		return server.Info("keyspace_hits") == "10"
	})
}

func replicatedProxy(t *testing.T, policy, primary string, replicas ...string) *testbed.RedisConn {
	_, client := startReplicatedProxy(t, policy, primary, replicas...)
	return client
}

func startReplicatedProxy(t *testing.T, policy, primary string, replicas ...string) (*testbed.Proxy, *testbed.RedisConn) {
	pool := testbed.RedisPool("main").With("replica_reads: "+policy,
		fmt.Sprintf(`servers: [{address: %q, replicas: ["%s"]}]`, primary, strings.Join(replicas, `", "`)))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Extra: "zone: east"})
	client := testbed.DialRedis(t, proxy.Addr("main"))
	client.Want("OK", "SET", "k", "v")
	return proxy, client
}

func TestReplicaThatLagsOrIsUnlinkedIsLeftOut(t *testing.T) {
	t.Parallel()
	primary, unrelated := testbed.Redis(t), testbed.Redis(t)
	link := testbed.StartRelay(t, primary.Addr)
	replica := startReplica(t, link.Addr)
	client := replicatedProxy(t, "{mode: prefer_replica, max_lag: 1s}", primary.Addr, unrelated.Addr, replica.Addr)
	awaitReadsFrom(t, client, "k", replica.Addr)

	link.Stall()
	client.Want("OK", "SET", "k", "newer")
	awaitReadsFrom(t, client, "k", primary.Addr)
	link.Heal()
	awaitReadsFrom(t, client, "k", replica.Addr)
	link.Cut()
	awaitReadsFrom(t, client, "k", primary.Addr)
}

func TestReplicaInTheSameZoneComesFirst(t *testing.T) {
	t.Parallel()
	primary := testbed.Redis(t)
	far, near := startReplica(t, primary.Addr), startReplica(t, primary.Addr)
	policy := fmt.Sprintf("{mode: same_zone, zones: {east: [%q], west: [%q, %q]}}", near.Addr, far.Addr, primary.Addr)
	client := replicatedProxy(t, policy, primary.Addr, far.Addr, near.Addr)
	awaitReadsFrom(t, client, "k", near.Addr)
	near.Kill()
	awaitReadsFrom(t, client, "k", primary.Addr)
}

func TestReplicaStandsInForReadsWhileThePrimaryIsDown(t *testing.T) {
	t.Parallel()
	primary := testbed.Redis(t)
	replica := startReplica(t, primary.Addr)
	proxy, client := startReplicatedProxy(t, "{mode: primary, on_primary_down: replica}", primary.Addr, replica.Addr)
	awaitReadsFrom(t, client, "k", primary.Addr)
	testbed.DialRedis(t, primary.Addr).Want("OK", "SET", "k", "v")
	direct := testbed.DialRedis(t, replica.Addr)
	testbed.Eventually(t, "the key to replicate", func() bool { return direct.Do("GET", "k").Text == "v" })
	testbed.Eventually(t, "the proxy to find the replica in step", func() bool {
		return (&fleetBed{T: t}).status(proxy).Pools[0].Servers[0].Replicas[0].State == routing.ReplicaInStep
	})
	primary.Kill()
	awaitReadsFrom(t, client, "k", replica.Addr)
	if reply := client.Do("SET", "k", "w"); !reply.IsError() {
		t.Errorf("a write with no primary got %s", reply)
	}
}

func TestWatchingClientReadsThePrimary(t *testing.T) {
	t.Parallel()
	primary := testbed.Redis(t)
	link := testbed.StartRelay(t, primary.Addr)
	replica := startReplica(t, link.Addr)
	client := replicatedProxy(t, "{mode: prefer_replica, max_lag: 1m}", primary.Addr, replica.Addr)
	awaitReadsFrom(t, client, "k", replica.Addr)

	link.Stall()
	client.Want("OK", "SET", "k", "newer")
	wantLast(t, client, "newer", "WATCH k", "GET k")
	client.Want("[newer (nil)]", "MGET", "k", "other")
	wantLast(t, client, "v", "MULTI", "APPEND k !", "EXEC", "GET k")
}
