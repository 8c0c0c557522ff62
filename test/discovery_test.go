package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/rollout"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// pods has a server for each host name.
type pods map[string]*testbed.Server

func (p pods) zone() testbed.Zone {
	zone := testbed.Zone{Hosts: map[string][]string{}}
	for name, server := range p {
		address, host := netip.MustParseAddrPort(server.Addr), name+".test."
		zone.Service = append(zone.Service, net.SRV{Target: host, Port: address.Port()})
		zone.Hosts[host] = []string{address.Addr().String()}
	}
	return zone
}

func TestDiscoveryFollowsDNS(t *testing.T) {
	t.Parallel()
	etcd, dns := testbed.Etcd(t), testbed.DNS(t)
	a, b, c, d := testbed.Redis(t), testbed.Redis(t), testbed.Redis(t), testbed.Redis(t)
	document := fmt.Sprintf("pools:\n  main:\n    protocol: redis\n    timeout: 10s\n    discovery: {srv: _redis._tcp.test., resolver: %q, interval: 20ms}\n", dns.Addr)
	cli := func(stdin string, args ...string) cliRun {
		t.Helper()
		return runCLI(t, stdin, append(args, "--etcd", etcd.Addr)...)
	}
	written := etcd.PutRouting(document)
	first := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Threads: 1, Unready: true})
	proxy := first
	says := func(text string) {
		t.Helper()
		testbed.Eventually(t, "status to say "+text, func() bool {
			_, body := proxy.Get("/v1/status")
			return strings.Contains(body, text)
		})
	}
	has := func(want pods) bool {
		_, body := proxy.Get("/v1/status")
		body = strings.Join(strings.Fields(body), "")
		for name, server := range want {
			if !strings.Contains(body, fmt.Sprintf(`"name":"%s.test","address":%q`, name, server.Addr)) {
				return false
			}
		}
		return strings.Count(body, `"weight"`) == len(want) && strings.Contains(body, `"settled":true`)
	}
	settles := func(want pods) {
		t.Helper()
		testbed.Eventually(t, "the pool to follow DNS", func() bool { return has(want) })
	}
	follows := func(want pods) {
		t.Helper()
		dns.Serve(want.zone())
		settles(want)
	}

	t.Log("the first document waits for an answer")
	says("has no servers from DNS yet")
	says("no such record")
	follows(pods{"a": a, "b": b})
	proxy = testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Threads: 1})
	client := testbed.DialRedis(t, proxy.Addr("main"))
	const keys = 60
	each := func(do func(key string)) {
		for i := range keys {
			do(fmt.Sprint("k", i))
		}
	}
	warm := func(key string) { client.Want("v", "GET", key) }
	each(func(key string) { client.Want("OK", "SET", key, "v") })

	t.Log("a new server gets its keys")
	three := pods{"a": a, "b": b, "c": c}
	follows(three)
	each(warm)
	onC := testbed.DialRedis(t, c.Addr).Keys()
	if history := printedJSON[rollout.History](cli("", "history", "--json")); len(onC) == 0 || len(history) != 2 || !strings.Contains(history[0].Text, c.Addr) {
		t.Fatalf("the new server has %d keys, and the history is %v", len(onC), history)
	}

	t.Log("nothing moves for a bad answer, or the same file")
	revision := proxy.Status().RoutingRevision
	partial := three.zone()
	partial.Failing = "c.test."
	for problem, zones := range map[string][]testbed.Zone{
		"no such record": {{}}, "server misbehaving": {partial}, "keeps changing": {three.zone(), pods{"a": a, "b": b}.zone()},
	} {
		dns.Serve(zones...)
		says(problem)
		dns.AwaitLookups(t, 5)
	}
	first.AwaitMetric(1, "cacheproxy_discovery_failing", "pool=main")
	cli(document, "apply", "-", "--wait", "--if-revision", fmt.Sprint(written)).want(0, "Already stored")
	if now := proxy.Status().RoutingRevision; now != revision {
		t.Fatalf("the revision went from %d to %d", revision, now)
	}

	t.Log("edits keep what was found, even while DNS fails")
	dns.Serve(testbed.Zone{})
	proxy.AwaitRevision(etcd.PutRouting(document + "    reshard_rate: 9999\n"))
	cli("", "rollback", "--wait").want(0, "-    reshard_rate")
	settles(three)

	t.Log("under a new leader, a pod at a new address keeps its keys")
	first.Stop()
	follows(pods{"a": a, "b": b, "c": d})
	each(warm)
	if onD := testbed.DialRedis(t, d.Addr).Keys(); !slices.Equal(slices.Sorted(slices.Values(onD)), slices.Sorted(slices.Values(onC))) {
		t.Fatalf("the pod had %v, and has %v", onC, onD)
	}

	t.Log("two pods swap addresses")
	follows(pods{"a": b, "b": a, "c": d})
	each(warm)

	t.Log("a dead server is given up, and its old values stay gone")
	d.Pause()
	follows(pods{"a": b, "b": a})
	each(func(key string) { client.Want("OK", "SET", key, "v") })
	client.Want("1", "DEL", onC[0])
	d.Resume()
	follows(pods{"a": b, "b": a, "c": d})
	client.Want("0", "EXISTS", onC[0])
	client.Want("OK", "SET", onC[0], "v")

	t.Log("dropping over half waits for an operator")
	dns.Serve(pods{"a": b}.zone())
	proxy.AwaitMetric(1, "cacheproxy_discovery_held", "pool=main")
	says("drops 2 of the 3")
	if dns.AwaitLookups(t, 5); !has(pods{"a": b, "b": a, "c": d}) {
		t.Fatal("the pool did not wait")
	}
	cli("", "accept", "other").want(1, "no answer from DNS waits")
	cli("", "accept", "main").want(0)
	settles(pods{"a": b})
	each(warm)

	t.Log("a rejected change is tried again")
	stray := testbed.DialRedis(t, c.Addr)
	stray.Want("OK", "FLUSHALL")
	each(func(key string) { stray.Want("OK", "SET", key, "foreign") })
	dns.Serve(pods{"a": b, "e": c}.zone())
	testbed.Eventually(t, "a rejection", func() bool { return proxy.Status().RoutingError != "" })
	stray.Want("OK", "FLUSHALL")
	settles(pods{"a": b, "e": c})
	each(warm)
	if history := printedJSON[rollout.History](cli("", "history", "--json")); routing.Written(history[0].Text) != document {
		t.Errorf("the operator's text became %q", history[0].Text)
	}
}

func TestDiscoveryWithoutAFleet(t *testing.T) {
	t.Parallel()
	dns := testbed.DNS(t)
	path := tempDocument(t, fmt.Sprintf("pools: {main: {protocol: redis, discovery: {srv: a.test., resolver: %q}}}", dns.Addr))
	process := tempDocument(t, fmt.Sprintf("routing_file: %s\nadmin: %s\nlisteners: [{protocol: redis, address: %q, pool: main}]", path, testbed.FreeAddr(t), testbed.FreeAddr(t)))
	runCLI(t, "", "check", path).want(0, "servers from DNS at a.test.")
	runCLI(t, "", "locate", "--routing", path, "--pool", "main", "k").want(1, "ask a running fleet")
	runCLI(t, "", "check", "--config", process).want(1, "discovery needs etcd")
	runCLI(t, "", "serve", "--config", process).want(1, "discovery needs etcd")
	if n := dns.SRVQueries.Load(); n != 0 {
		t.Errorf("DNS was asked %d times", n)
	}
}

func TestDiscoveryTakesOverAReplicatedPool(t *testing.T) {
	t.Parallel()
	etcd, dns := testbed.Etcd(t), testbed.DNS(t)
	a, b, c := testbed.Memcached(t), testbed.Memcached(t), testbed.Memcached(t)
	const pool = "pools:\n  main:\n    protocol: memcached\n    timeout: 10s\n    replication: {factor: 2}\n"
	listed := etcd.PutRouting(pool + fmt.Sprintf("    servers: [{address: %q}, {address: %q}]\n", a.Addr, b.Addr))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Threads: 1, Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main"}}})
	client := testbed.Dial(t, proxy.Addr("main"))
	const keys = 30
	for i := range keys {
		client.Send(fmt.Sprintf("set k%d 0 0 1\r\nv\r\n", i))
		client.Expect("STORED\r\n")
	}

	dns.Serve(pods{"a": a}.zone())
	etcd.PutRouting(pool + fmt.Sprintf("    discovery: {srv: _memcache._tcp.test., resolver: %q, interval: 20ms}\n", dns.Addr))
	proxy.AwaitMetric(1, "cacheproxy_discovery_failing", "pool=main")
	if text := proxy.StatusText(); !strings.Contains(text, "does not fit the document") || proxy.Status().RoutingRevision != listed {
		t.Fatalf("with fewer servers than replicas: %s", text)
	}

	dns.Serve(pods{"a": a, "b": b, "c": c}.zone())
	testbed.Eventually(t, "the pool to follow DNS", func() bool {
		status := proxy.Status()
		return status.Settled && status.RoutingRevision > listed
	})
	if text := proxy.StatusText(); !strings.Contains(text, c.Addr) {
		t.Fatalf("the new server is missing: %s", text)
	}
	for i := range keys {
		client.Send(fmt.Sprintf("get k%d\r\n", i))
		client.Expect(fmt.Sprintf("VALUE k%d 0 1\r\nv\r\nEND\r\n", i))
	}
}
