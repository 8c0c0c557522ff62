package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func adminJSON[T any](t *testing.T, proxy *testbed.Proxy, path string) (value T) {
	t.Helper()
	if _, body := proxy.Get(path); json.Unmarshal([]byte(body), &value) != nil {
		t.Fatalf("%s gives %s", path, body)
	}
	return value
}

// untilSighted repeats some traffic until a pool's report has all the prefixes, and returns their rows.
func untilSighted(t *testing.T, proxy *testbed.Proxy, pool string, send func(), prefixes ...string) map[string]top.Prefix {
	t.Helper()
	rows := map[string]top.Prefix{}
	testbed.Eventually(t, fmt.Sprint("the prefixes ", prefixes), func() bool {
		send()
		for _, row := range adminJSON[top.Report](t, proxy, "/v1/top?pool="+pool).Prefixes {
			rows[row.Prefix] = row
		}
		return !slices.ContainsFunc(prefixes, func(prefix string) bool { return rows[prefix].Hits+rows[prefix].Misses == 0 })
	})
	return rows
}

func wantHitRatios(t *testing.T, rows map[string]top.Prefix, ratios map[string]float64) {
	t.Helper()
	for prefix, want := range ratios {
		if got := *rows[prefix].HitRatio; got != want {
			t.Errorf("%s has a hit ratio of %v, want %v", prefix, got, want)
		}
	}
}

func TestTopSeesEveryKindOfPool(t *testing.T) {
	t.Parallel()
	a, b := testbed.Memcached(t).Addr, testbed.Memcached(t).Addr
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr).With("databases: 2", "hot_keys: {mode: off}", `namespaces: [{pattern: "user:*:"}]`),
		testbed.MemcachedPool("pages", a, b).With("replication: {factor: 2}"),
	)})

	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "SELECT", "1")
	c.Want("OK", "MSET", "user:1:name", "Ada", "empty:1", "", "big:1", strings.Repeat("x", 50_000), "empty:2", "")
	rows := untilSighted(t, proxy, "main", func() { c.Do("MGET", "gone:1", "user:1:name", "empty:1", "gone:2", "empty:2", "gone:3") }, "user:*:name", "empty:*", "gone:*")
	wantHitRatios(t, rows, map[string]float64{"user:*:name": 1, "empty:*": 1, "gone:*": 0})
	for prefix, row := range rows {
		if row.Database != 1 || row.Pool != "main" || strings.Contains(prefix, "cacheproxy") {
			t.Errorf("there is a row %+v", row)
		}
	}
	if biggest := adminJSON[top.Report](t, proxy, "/v1/top").Values[0]; biggest.Key != "big:1" || biggest.Bytes/100 != 500 {
		t.Errorf("the biggest value is %+v", biggest)
	}
	if hits := proxy.Metric("cacheproxy_prefix_hits_total", "pool=main", "prefix=user:*:"); hits == 0 || hits != proxy.Metric("cacheproxy_prefix_hits_total") {
		t.Errorf("the named prefix has %v hits, and no other may have any", hits)
	}
	testbed.Eventually(t, "a transaction's key", func() bool {
		c.Do("MULTI")
		c.Do("INCR", "turns:1")
		c.Do("EXEC")
		return slices.ContainsFunc(adminJSON[top.Report](t, proxy, "/v1/top").Prefixes, func(p top.Prefix) bool { return p.Prefix == "turns:*" && p.Writes > 0 })
	})

	text, binary := testbed.DialMemcached(t, proxy.Addr("pages")), testbed.DialBinary(t, proxy.Addr("pages"))
	for _, key := range []string{"text:1", "meta:1", "quiet:1", "with space:1"} {
		binary.Set(key, "value")
	}
	ratios := map[string]float64{"text:*": 1, "lost:*": 0, "meta:*": 1, "nometa:*": 0, "quiet:*": 1, "noquiet:*": 0, "with space:*": 1}
	wantHitRatios(t, untilSighted(t, proxy, "pages", func() {
		text.Do("get lost:1 text:1 lost:2")
		text.Do("mg meta:1 v")
		text.Do("mg nometa:1 v")
		binary.Burst(testbed.Packet{Opcode: testbed.OpGetKQ, Key: "noquiet:1"}, testbed.Packet{Opcode: testbed.OpGetKQ, Key: "quiet:1"})
		binary.WantValue("with space:1", "value")
	}, slices.Collect(maps.Keys(ratios))...), ratios)
}

func TestTopEstimatesAKnownMix(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(
		testbed.RedisPool("main", testbed.Redis(t).Addr).With(`prefixes: {"user:": other, "feed:": other}`), testbed.RedisPool("other", testbed.Redis(t).Addr),
	)})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	// Of each 100 keys, 60 are users', of which 45 hit, and 10 are feeds of 1,000 bytes.
	batch, values := []string{"MGET"}, []string{"MSET"}
	for i := range 100 {
		switch key := fmt.Sprintf("user:%d:profile", i); {
		case i < 45:
			batch, values = append(batch, key), append(values, key, "x")
		case i < 60:
			batch = append(batch, key)
		case i < 70:
			batch, values = append(batch, fmt.Sprint("feed:", i)), append(values, fmt.Sprint("feed:", i), strings.Repeat("x", 1000))
		default:
			batch = append(batch, fmt.Sprint("other:", i))
		}
	}
	c.Want("OK", values...)
	var rounds float64
	rows := map[string]top.Prefix{}
	testbed.Eventually(t, "enough samples", func() bool {
		for range 5 {
			c.Do(batch...)
			rounds++
		}
		for _, row := range adminJSON[top.Report](t, proxy, "/v1/top").Prefixes {
			rows[row.Prefix] = row
		}
		return rows["user:*:profile"].Samples >= 700
	})
	users, feeds := rows["user:*:profile"], rows["feed:*"]
	// Each tolerance is about five standard deviations.
	for what, figures := range map[string][3]float64{
		"the users' share":     {users.Requests / (users.Requests + feeds.Requests + rows["other:*"].Requests), 0.6, 0.1},
		"the users' hit ratio": {*users.HitRatio, 0.75, 0.11},
		"the size of a feed":   {feeds.Received / feeds.Hits, 1009, 5},
		"counted over sent":    {proxy.Metric("cacheproxy_prefix_requests_total", "pool=other", "prefix=user:") / (60*rounds + 45), 1, 0.25},
	} {
		if t.Logf("%s: %.3f", what, figures[0]); math.Abs(figures[0]-figures[1]) > figures[2] {
			t.Errorf("%s is %v, want %v", what, figures[0], figures[1])
		}
	}
	if users.Pool != "other" || users.Latency <= 0 {
		t.Errorf("the users' row is %+v", users)
	}

	// Chance would miss one write among so many requests.
	c.Want("OK", "SET", "report:1", strings.Repeat("x", 9000))
	if biggest := adminJSON[top.Report](t, proxy, "/v1/top").Values[0]; biggest.Key != "report:1" {
		t.Errorf("the biggest value is %+v", biggest)
	}
}

func TestTopCommandAddsUpAFleet(t *testing.T) {
	t.Parallel()
	etcd := testbed.Etcd(t)
	etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr).With(`namespaces: [{pattern: "secret:*:"}]`)))
	login := fmt.Sprintf("admin_login: {password_file: %q}", tempDocument(t, "sesame"))
	open, locked := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr}), testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Extra: login})
	hiding := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Extra: "hide_keys: true"})
	const hostile = "a\x1b[2Jb"
	for proxy, key := range map[*testbed.Proxy]string{open: hostile, locked: hostile, hiding: "secret:1:x"} {
		c := testbed.DialRedis(t, proxy.Addr("main"))
		c.Want("OK", "CLIENT", "SETNAME", map[bool]string{false: "billing", true: "secret-client"}[proxy == hiding])
		c.Want("OK", "SET", key, strings.Repeat("x", 100))
	}

	all := printedJSON[top.Report](runCLI(t, "", "top", "--config", locked.ProcessFile, "--json").want(0))
	if all.Proxies != 3 || all.Hiding != 1 || len(all.Keys) != 2 || len(all.Clients) != 2 ||
		!slices.ContainsFunc(all.Keys, func(k top.Key) bool { return k.Key == hostile && k.Samples == 2 }) {
		t.Errorf("with the login: %+v", all)
	}
	runCLI(t, "", "top", "--etcd", etcd.Addr).want(0, "3 proxies", `"a\x1b[2Jb"`, "billing at 127.0.0.1", "hidden by 2 of 3", "hidden:")
	runCLI(t, "", "top", "--admin", open.Admin, "--pool", "mian").want(1, `no pool "mian"`)
	runCLI(t, "", "top", "--admin", open.Admin, "--sort", "size").want(2, "--sort takes")

	if fleet := adminJSON[top.Report](t, open, "/v1/top?fleet=true"); fleet.Proxies != 3 || fleet.Hiding != 2 {
		t.Errorf("the fleet, by an admin port: %+v", fleet)
	}
	for _, proxy := range []*testbed.Proxy{locked, hiding} {
		for _, path := range []string{"/v1/top", "/v1/top?fleet=true"} {
			_, body := proxy.Get(path)
			if slices.ContainsFunc([]string{"secret", "billing", "[2J", "127.0.0.1", "variety"}, func(name string) bool { return strings.Contains(body, name) }) ||
				!strings.Contains(body, "hidden:") {
				t.Errorf("%s gives %s", path, body)
			}
		}
	}
	for proxy, want := range map[*testbed.Proxy]bool{open: true, hiding: false} {
		if _, body := proxy.Get("/metrics"); strings.Contains(body, "secret:") != want {
			t.Errorf("whether the metrics name the prefix should be %v", want)
		}
	}
	hiding.Kill()
	runCLI(t, "", "top", "--admin", open.Admin+","+hiding.Admin).want(0, "1 proxy", "Left out: 1 of 2")
}

func TestPageAddsUp(t *testing.T) {
	t.Parallel()
	type snapshot struct {
		Loads map[string]admin.PoolLoad
		Terms []admin.Term
		Fates map[string]map[string]string
	}
	first, second := testbed.Redis(t), testbed.Redis(t)
	etcd := testbed.Etcd(t)
	revision := etcd.PutRouting(testbed.Routing(
		testbed.RedisPool("main", first.Addr, second.Addr),
		testbed.RedisPool("merged", testbed.Redis(t).Addr, testbed.Redis(t).Addr).With("hot_keys: {pinned: [viral]}"),
		testbed.RedisPool("near", testbed.Redis(t).Addr).With("hot_keys: {pinned: [viral]}", "near_cache: {ttl: 1s}"),
	))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Listeners: []testbed.Listener{
		{Protocol: "redis", Pool: "main"}, {Protocol: "redis", Pool: "merged"}, {Protocol: "redis", Pool: "near"},
	}})
	proxy.AwaitRevision(revision)
	for pool, metric := range map[string]string{"main": "extra_parts_total", "merged": "hotkey_coalesced_reads_total", "near": "near_cache_hits_total"} {
		c := testbed.DialRedis(t, proxy.Addr(pool))
		c.Want("OK", "SET", "viral", "1")
		testbed.Eventually(t, metric, func() bool {
			c.Send(strings.Repeat(testbed.Command("GET", "viral"), 20) + testbed.Command("PING") + testbed.Command("MGET", "a", "b", "c", "d", "e", "f"))
			for range 22 {
				c.Reply()
			}
			return proxy.Metric("cacheproxy_"+metric, "pool="+pool) > 0
		})
	}
	page := adminJSON[snapshot](t, proxy, "/snapshot")
	for name, pool := range page.Loads {
		var sum float64
		for _, server := range pool.Servers {
			sum += server.Requests
		}
		for _, term := range page.Terms {
			sum += float64(term.Sign) * pool.Counted[term.Metric]
		}
		// The steps of their own that copies take, and the near cache to learn a TTL.
		ownSteps := 2 * proxy.Metric("cacheproxy_hotkey_copy_fills_total", "pool="+name)
		ownSteps += proxy.Metric("cacheproxy_hotkey_invalidations_total", "pool="+name) + proxy.Metric("cacheproxy_near_cache_misses_total", "pool="+name)
		if sum < pool.Requests || sum > pool.Requests+ownSteps || sum == 0 {
			t.Errorf("pool %s has %v requests, and its terms come to %v: %v", name, pool.Requests, sum, pool.Counted)
		}
	}
	if len(page.Loads) != 3 || len(page.Fates) != 0 {
		t.Errorf("%d pools, with the fates %v", len(page.Loads), page.Fates)
	}
	second.Kill()
	testbed.Eventually(t, "a sentence on the dead server", func() bool {
		return strings.Contains(adminJSON[snapshot](t, proxy, "/snapshot").Fates["main"]["s1"], "no failover, so requests for its keys fail")
	})
}
