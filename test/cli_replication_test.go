package e2e

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestCLIChecksAndRebalancesAReplicatedPool(t *testing.T) {
	t.Parallel()
	const before = `pools:
  main:
    protocol: memcached
    placement: slots
    replication: {factor: 2}
    servers:
      - {name: a1, address: a:1, zone: a, slots: 0-8191}
      - {name: b1, address: b:1, zone: b, slots: 8192-16383}
`
	old := tempDocument(t, before)
	runCLI(t, "", "locate", "--routing", old, "--pool", "main", "--replicas", "a").want(0, "a\tb1 (zone b)\ta1 (zone a)\n")
	runCLI(t, "", "locate", "--routing", old, "--pool", "main", "a").want(0, "a\tb1\n")

	balanced := runCLI(t, before+"      - {name: c1, address: c:1, zone: c}\n", "rebalance", "-", "--pool", "main").want(0, "zone: c", "with the replicas")
	process := tempDocument(t, "routing_file: unused\nzone: d\nlisteners: [{protocol: memcached, address: 'unix:unused', pool: main}]")
	runCLI(t, balanced.stdout, "check", "-", "--config", process).
		want(0, "servers 3, factor 2, zones 3", "in only 2 of the zones a, b, c", `zone is not one of pool "main"'s`)
}

func TestCLIFollowsAReplicaOutAndBack(t *testing.T) {
	names := []string{"a1", "b1"}
	b := newZoneBed(t, 2, names, "reshard_rate: 1")
	cli := func(stdin string, args ...string) cliRun {
		t.Helper()
		return runCLI(t, stdin, append(args, "--etcd", b.etcd.Addr)...)
	}
	status := func() (s admin.Status) {
		if err := json.Unmarshal([]byte(b.proxies[0].StatusText()), &s); err != nil {
			t.Fatal(err)
		}
		return s
	}
	key := b.keyOwnedBy("a1", "k")
	b.setAll(0, reshardKeys("k", 100), "v") // more than the test's time can refill

	b.servers["a1"].Kill()
	b.proxies[0].AwaitMetric(1, "cacheproxy_server_state", "server=a1", "zone=a", "state=out")
	cli("", "locate", "--pool", "main", "--replicas", key).want(0, key+"\ta1 (zone a, out)\tb1 (zone b, primary)\n")
	if pool := status().Pools[0]; pool.Replication.Short != 1 || pool.Servers[0].State != "out" || pool.Servers[0].Zone != "a" {
		t.Errorf("got %+v with %+v", pool, pool.Replication)
	}
	unreplicated := b.describe(1, names)
	cli(unreplicated, "plan", "-", "--offline").want(0, "nothing is copied", "this edit waits", "cannot do without it")
	cli(unreplicated, "apply", "-").want(0)

	b.servers["a1"].Restart()
	testbed.Eventually(t, "the refill to make progress", func() bool { s := status(); return s.Refill != nil && s.Refill.Copied > 0 })
	why := fmt.Sprintf(`server "a1" (%s) of pool "main" is being refilled`, b.servers["a1"].Addr)
	cli("", "status", "--check", "--window", "0").want(6, "100.0% of keys are short of replicas", "Refill: ", "a     refilling", "the stored document waits: "+why)
	if got := status().RoutingWaits; !strings.Contains(got, why) {
		t.Errorf("the document waits for %q", got)
	}

	// With no other to go on with, it stays in service.
	b.servers["a1"].Kill()
	b.proxies[0].AwaitMetric(1, "cacheproxy_server_state", "server=a1", "state=out")
	b.servers["b1"].Kill()
	testbed.Eventually(t, "the keys to count as having no server", func() bool {
		const lost = "cacheproxy_replica_lost_keys_ratio"
		return max(b.proxies[0].Metric(lost), b.proxies[1].Metric(lost)) == 1 && status().Pools[0].Replication.Lost == 1
	})
}
