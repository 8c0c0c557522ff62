package e2e

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// requireMetrics checks values keyed by "name label=value ...", without the
// name's cacheproxy_ prefix.
func requireMetrics(t *testing.T, proxy *testbed.Proxy, want map[string]float64) {
	t.Helper()
	for series, value := range want {
		fields := strings.Fields(series)
		if got := proxy.Metric("cacheproxy_"+fields[0], fields[1:]...); got != value {
			t.Errorf("%s is %v, want %v", series, got, value)
		}
	}
}

func TestMetricsCountExactly(t *testing.T) {
	t.Parallel()
	redis, paused := testbed.Redis(t), testbed.Redis(t)
	proxy := proxyOver(t,
		testbed.RedisPool("main", redis.Addr),
		testbed.RedisPool("slow", paused.Addr).With(shortTimeout),
		testbed.MemcachedPool("pages", testbed.Memcached(t).Addr),
	)

	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "SET", "k", "v")
	for range 8 {
		c.Want("v", "GET", "k")
	}
	for range 4 {
		c.Want("(nil)", "GET", "none")
	}
	c.Want("[v (nil) v]", "MGET", "k", "none", "k")
	for range 3 {
		requireErrorReply(t, c.Do("HGET", "k", "field"), "WRONGTYPE")
	}
	c.Want("PONG", "PING")
	requireErrorReply(t, c.Do("NOPE"), "unknown command")

	pages := testbed.DialMemcached(t, proxy.Addr("pages"))
	pages.Set("k", "v")
	pages.Do("get k a b")
	pages.Do("gets c")

	proxy.AwaitMetric(2, "cacheproxy_server_connections", "pool=slow")
	paused.Pause()
	slow := testbed.DialRedis(t, proxy.Addr("slow"))
	slow.Send(testbed.Command("GET", "a") + testbed.Command("GET", "b"))
	requireErrorReply(t, slow.Reply(), "timed out")
	requireErrorReply(t, slow.Reply(), "timed out")

	requireMetrics(t, proxy, map[string]float64{
		"requests_total pool=main":                               19,
		"hits_total pool=main":                                   10,
		"misses_total pool=main":                                 5,
		"errors_total pool=main":                                 4,
		"errors_total pool=main reason=reply":                    3,
		"errors_total pool=main reason=rejected":                 1,
		"request_duration_seconds pool=main":                     17,
		"server_requests_total pool=main server=s0":              18, // one asks about NOPE
		"server_hits_total pool=main server=s0":                  10,
		"server_misses_total pool=main server=s0":                5,
		"server_errors_total pool=main server=s0":                3,
		"server_latency_seconds pool=main server=s0":             18,
		"requests_total pool=pages":                              3,
		"hits_total pool=pages":                                  1,
		"misses_total pool=pages":                                3,
		"errors_total pool=pages":                                0,
		"requests_total pool=slow":                               2,
		"misses_total pool=slow":                                 0,
		"errors_total pool=slow reason=timeout":                  2,
		"server_errors_total pool=slow server=s0 reason=timeout": 2,
		"client_connections":                                     3,
		"client_connections_total":                               3,
	})
}

func TestClientBytesNeverBecomeLabels(t *testing.T) {
	t.Parallel()
	proxy := proxyOver(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	countSeries := func() int {
		_, page := proxy.Get("/metrics")
		if strings.Contains(strings.ToLower(page), "fromclient") {
			t.Error("/metrics holds a client's bytes")
		}
		return strings.Count(page, "\ncacheproxy_")
	}
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("(nil)", "GET", "k")
	before := countSeries()

	const commands = 10_000
	var pipeline strings.Builder
	for i := range commands {
		pipeline.WriteString(testbed.Command("fromclient" + strconv.Itoa(i)))
	}
	c.Send(pipeline.String())
	for range commands {
		requireErrorReply(t, c.Reply(), "unknown command")
	}
	c.Want("(nil)", "GET", "fromclient\xff\xfe")

	if after := countSeries(); after != before || before == 0 {
		t.Errorf("the series went from %d to %d", before, after)
	}
	requireMetrics(t, proxy, map[string]float64{"errors_total reason=rejected": commands})
}

func TestRemovedServerLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	kept, removed := testbed.Redis(t), testbed.Redis(t)
	one := testbed.Routing(testbed.RedisPool("main", kept.Addr))
	two := testbed.Routing(testbed.RedisPool("main", kept.Addr, removed.Addr))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: one})
	c, direct := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, removed.Addr)
	c.Want("(nil)", "GET", "k")
	goroutines := proxy.Metric("go_goroutines")

	for range 5 {
		proxy.SetRouting(two)
		for i := range 20 {
			c.Want("OK", "SET", fmt.Sprint("key", i), "v")
		}
		if proxy.Metric("cacheproxy_server_requests_total", "server=s1") == 0 {
			t.Fatal("the added server has no requests")
		}
		proxy.SetRouting(one)
	}

	testbed.Eventually(t, "the server's series, connections and goroutines to go", func() bool {
		_, page := proxy.Get("/metrics")
		return !strings.Contains(page, `server="s1"`) && direct.Info("connected_clients") == "1" &&
			proxy.Metric("go_goroutines") <= goroutines+2
	})
	requireMetrics(t, proxy, map[string]float64{"requests_total pool=main": 101, "server_misses_total server=s0": 1})
}

func TestAdminShowsHealthAndRoutingRevision(t *testing.T) {
	t.Parallel()
	etcd := testbed.Etcd(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, Unready: true})
	if code, _ := proxy.Get("/readyz"); code != http.StatusServiceUnavailable {
		t.Errorf("/readyz with no routing table: status %d", code)
	}

	revision := etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", testbed.FreeAddr(t))))
	proxy.AwaitRevision(revision)
	proxy.AwaitMetric(float64(revision), "cacheproxy_routing_revision")
	testbed.Eventually(t, "/readyz to give 200", func() bool {
		code, _ := proxy.Get("/readyz")
		return code == http.StatusOK
	})
}

func TestSkewCountsAServerOnceForBothVersionsOfRESP(t *testing.T) {
	t.Parallel()
	proxy := proxyOver(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	wantRawReplies(t, dialVersion(t, proxy.Addr("main"), 3).do("GET a", "GET b"), "_ _")
	requireMetrics(t, proxy, map[string]float64{"load_skew pool=main": 1})
}
