//go:build monitoring

package monitoring

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const stateBadge = "#summary .badge"

func redisServers(t *testing.T, count int) (servers []*testbed.Server, addrs []string) {
	for range count {
		server := testbed.Redis(t)
		servers, addrs = append(servers, server), append(addrs, server.Addr)
	}
	return servers, addrs
}

func TestPageShowsAViralKeyAsText(t *testing.T) {
	const key = `<img src=x onerror="window.ran=true"></code><b>&amp;`
	_, addrs := redisServers(t, 3)
	document := testbed.Routing(testbed.RedisPool("main", addrs...).With("hot_keys: {min_rate: 50}"))
	etcd := testbed.Etcd(t)
	etcd.PutRouting(document)
	leader := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr})
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr})
	b := startBrowser(t)
	b.open(proxy.Admin)
	b.await(stateBadge, "Settled")
	b.await(".hot", "No hot keys")
	b.await(".ring", "idle")
	if members := b.texts(".members tbody tr"); len(members) != 2 || !slices.ContainsFunc(members, func(row string) bool {
		return strings.Contains(row, "leader"+leader.Admin)
	}) {
		t.Errorf("the members are %q, and the leader is at %s", members, leader.Admin)
	}

	testbed.DialRedis(t, proxy.Addr("main")).Want("OK", "SET", key, "value")
	long := strings.Repeat("long", 60)
	requests := strings.Repeat(testbed.Command("GET", key), 100)
	for _, other := range []string{"binary\xff\xfe", "turned\u202eround\x1b", long} {
		requests += strings.Repeat(testbed.Command("GET", other), 30)
	}
	stop := repeat(t, proxy.Addr("main"), requests)
	for _, want := range []string{key, `"binary\xff\xfe"`, `turned\u{202e}round\u{1b}`, long} {
		b.await(".keys code", want)
	}
	b.await(".top .hottest code", key)
	b.await(".top .prefixes code", "<img src=x")
	b.await(".top .heading", "2 proxies")
	b.await(".ledger", "merged with another read")
	if evaluate[bool](b, `window.ran || document.querySelector("main img, main b") !== null`) {
		t.Error("the key became markup")
	}

	table, err := routing.Parse([]byte(document))
	must(t, err)
	owner := table.Pools[0].Place([]byte(key))
	b.await(".keys tbody tr:first-child .owner", fmt.Sprint("s", owner))
	for _, other := range []int{(owner + 1) % 3, (owner + 2) % 3} {
		b.await(".keys tbody tr:first-child .copies", fmt.Sprint("s", other))
	}
	for server := range 3 {
		b.await(".ring .requests title", fmt.Sprintf("s%d: ", server))
	}
	if marks := len(b.texts(".ring .keys title")); marks != placement.LayoutMarks {
		t.Errorf("the ring has %d marks", marks)
	}
	b.inspect("viral")

	stop()
	testbed.Eventually(t, "no requests on any server", func() bool { return strings.Join(b.texts(".servers td.requests"), "|") == "0|0|0" })
	proxy.Kill()
	b.await(stateBadge, "No answer")
	proxy.Restart()
	b.await(stateBadge, "Settled")
}

func TestPageFollowsTroubleAndChange(t *testing.T) {
	servers, addrs := redisServers(t, 4)
	pool := func(addrs ...string) testbed.Pool {
		return testbed.RedisPool("main", addrs...).With("placement: slots", "failover: {to: next, max_keys: 1}", "reshard_rate: 1", "timeout: 2s")
	}
	etcd := testbed.Etcd(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Unready: true})
	b := startBrowser(t)
	b.open(proxy.Admin)
	b.await(stateBadge, "Not ready")

	proxy.AwaitRevision(etcd.PutRouting(testbed.Routing(pool(addrs[:3]...))))
	b.await(stateBadge, "Settled")
	store(t, proxy.Addr("main"), 40) // at one a second, few enough for the reshard to switch
	repeat(t, proxy.Addr("main"), forKeys(30, "GET"))

	servers[1].Kill()
	b.await(".failover [aria-current]", "diverted")
	b.await(".servers td.name", "s1diverted")
	b.await(".fate", "s1: Its keys are served by the pool's other servers")
	servers[1].Restart()
	b.await(stateBadge, "Settled")

	etcd.PutRouting(testbed.Routing(pool(addrs...)))
	b.await(".reshard [aria-current]", "copying")
	b.await(".reshard", "of 3 servers swept")
	b.inspect("reshard")
	// The page lists the servers in force, so the new one appears only at the switch.
	b.await(".servers td.name", "s3")

	etcd.Kill()
	b.await(stateBadge, "Detached")
}

func TestPageShowsAHeldServerAndARejectedEdit(t *testing.T) {
	servers, addrs := redisServers(t, 2)
	pool := testbed.RedisPool("main", addrs...).With("placement: rendezvous", "failover: {to: next, max_keys: 1}")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
	b := startBrowser(t)
	b.open(proxy.Admin)
	repeat(t, proxy.Addr("main"), forKeys(30, "SET", "value"))
	servers[0].Kill()
	b.await(".failover [aria-current]", "held")
	b.await(".failover", "lost track")

	proxy.WriteRouting(testbed.Routing(pool.With("<b>timeuot</b>: 1s")))
	b.await(".notice", "<b>timeuot</b>")
	b.inspect("held")
}

func TestPageFoldsALargePool(t *testing.T) {
	var addrs []string
	for range 20 {
		addrs = append(addrs, testbed.FreeAddr(t))
	}
	// Every JavaScript object has a property of the pool's name.
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.MemcachedPool("constructor", addrs...).With("placement: ketama"))})
	b := startBrowser(t)
	b.open(proxy.Admin)
	b.await("button", "Show all 20")
	before := len(b.texts(".servers tbody tr"))
	b.call("Runtime.evaluate", object{"expression": `document.querySelector("button").click()`})
	if after := len(b.texts(".servers tbody tr")); before != 16 || after != 20 {
		t.Errorf("%d servers, then %d", before, after)
	}
	b.inspect("large")
}

func TestPageFollowsAReplicaOutAndBack(t *testing.T) {
	servers := []*testbed.Server{testbed.Memcached(t), testbed.Memcached(t)}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: fmt.Sprintf(`pools: {pages: {protocol: memcached, replication: {factor: 2}, reshard_rate: 10, servers: [
  {name: a1, address: %q, zone: eu-west-1a}, {name: b1, address: %q, zone: eu-west-1b}]}}`, servers[0].Addr, servers[1].Addr),
		Extra: "zone: eu-west-1a",
	})
	b := startBrowser(t)
	b.open(proxy.Admin)
	b.await(stateBadge, "Settled")
	b.await(".pool .heading", "factor 2")
	c := testbed.DialMemcached(t, proxy.Addr("pages"))
	for i := range 100 {
		c.Set(fmt.Sprint("item:", i), "value")
	}
	repeat(t, proxy.Addr("pages"), "get item:1 item:2\r\n")

	servers[0].Kill()
	b.await(stateBadge, "Short of replicas")
	b.await(".servers td.name", "a1zone eu-west-1aout")
	b.await(".fate", "a1: Its keys are read and written on their other replicas")
	b.await(".replicas", "100% of keys are short of replicas")
	servers[0].Restart()
	b.await(".replicas [aria-current]", "refilling")
	b.await(".replicas .refill", "copied")
	b.inspect("refill")
	b.await(stateBadge, "Settled")
}
