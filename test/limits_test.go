package e2e

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	mebibyte       = 1 << 20
	tooManyClients = "-ERR max number of clients reached\r\n"
)

// limitedProxy has one loop, so that all its clients share a backend connection.
func limitedProxy(t *testing.T, settings string) (*testbed.Proxy, *testbed.Server) {
	t.Helper()
	redis := testbed.Redis(t)
	return testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", redis.Addr)),
		Threads: 1,
		Extra:   settings,
	}), redis
}

func TestClientThatReadsNothingHoldsBoundedMemory(t *testing.T) {
	t.Parallel()
	const copies = 2048 // of a 1 MiB value
	for name, test := range map[string]struct{ request, endsWith, reason string }{
		"many GETs": {
			strings.Repeat(testbed.Command("GET", "big"), copies),
			"cacheproxy_client_connections_dropped_total", "reason=stalled",
		},
		"one MGET": {
			testbed.Command(append([]string{"MGET"}, slices.Repeat([]string{"big"}, copies)...)...),
			"cacheproxy_errors_total", "reason=too_large",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy, redis := limitedProxy(t, "limits: {stall_timeout: 500ms}")
			other := testbed.DialRedis(t, proxy.Addr("main"))
			other.Want("OK", "MSET", "big", strings.Repeat("x", mebibyte), "small", "v")
			// Unlike RSS, this never falls and leaves out the race detector's memory.
			const peak = "go_memstats_sys_bytes"
			before := proxy.Metric(peak)

			testbed.Dial(t, proxy.Addr("main")).Send(test.request)
			testbed.Eventually(t, "the proxy to give up on the client", func() bool {
				other.Want("v", "GET", "small")
				return proxy.Metric(test.endsWith, test.reason) > 0
			})
			other.Want("v", "GET", "small")
			grown := (proxy.Metric(peak) - before) / mebibyte
			t.Logf("the process grew by %.0f MiB", grown)
			if before == 0 || grown >= 256 {
				t.Errorf("%s grew by %.0f MiB from %.0f, want under 256", peak, grown, before)
			}
			// Redis answers nobody while it builds a reply. 2 GB takes it seconds,
			// which fails other clients' requests at the default timeout.
			built, err := strconv.Atoi(testbed.DialRedis(t, redis.Addr).Info("used_memory_peak"))
			if err != nil || built >= 512*mebibyte {
				t.Errorf("the backend held %d MiB at once (error: %v), want under 512", built/mebibyte, err)
			}
			proxy.AwaitMetric(0, "cacheproxy_buffer_bytes")
		})
	}
}

func TestClientMayWriteALongPipelineBeforeReading(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "")
	const requests = 20_000
	value := strings.Repeat("x", 1000)
	reply := "$1000\r\n" + value + "\r\n"
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "SET", "k", value)
	for _, request := range []string{testbed.Command("ECHO", value), testbed.Command("GETSET", "k", value)} {
		c.Send(strings.Repeat(request, requests))
		c.Expect(strings.Repeat(reply, requests))
	}
}

func TestSlowReaderGetsMoreThanItsBufferHolds(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {client_buffer: 1MiB, stall_timeout: 1m}")
	const requests = 2000
	value := strings.Repeat("x", 10_000)
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "SET", "k", value)

	c.Send(strings.Repeat(testbed.Command("GET", "k"), requests))
	testbed.Eventually(t, "the client's buffer to fill", func() bool { return proxy.Metric("cacheproxy_buffer_bytes") >= mebibyte })
	c.Expect(strings.Repeat("$10000\r\n"+value+"\r\n", requests))
}

func TestProcessBudgetClosesTheClientsThatHoldTheMost(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {process_buffer: 8MiB, stall_timeout: 1m}")
	modest := testbed.DialRedis(t, proxy.Addr("main"))
	modest.Want("OK", "MSET", "big", strings.Repeat("x", 100_000), "small", "v")

	const hoarders = 3
	for range hoarders {
		testbed.Dial(t, proxy.Addr("main")).Send(strings.Repeat(testbed.Command("GET", "big"), 400))
	}
	proxy.AwaitMetric(hoarders, "cacheproxy_client_connections_dropped_total", "reason=memory")
	modest.Want("v", "GET", "small")
}

func TestOversizedRequestIsRefusedBeforeItsBodyArrives(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {max_value_size: 1KiB, max_arguments: 10, max_request_size: 4KiB}")
	largest := strings.Repeat("x", 1024)
	within := testbed.DialRedis(t, proxy.Addr("main"))
	within.Want("OK", "SET", "k", largest)
	within.Want("9", strings.Fields("EXISTS k k k k k k k k k")...)

	for name, start := range map[string]string{
		"value":     "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1025\r\n",
		"arguments": "*11\r\n",
		"request":   "*9\r\n$4\r\nMSET\r\n" + strings.Repeat("$1024\r\n"+largest+"\r\n", 4) + "$1024\r\n",
		"nesting":   "*2\r\n*1\r\n",
	} {
		c := testbed.DialRedis(t, proxy.Addr("main"))
		c.Send("PING\r\n" + start)
		c.Expect("+PONG\r\n")
		if reply := c.Reply(); !reply.IsError() {
			t.Errorf("%s: got %q, want an error", name, reply)
		}
	}
	within.Want(largest, "GET", "k")
}

func TestOversizedMemcachedSetRemovesTheOldValue(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.MemcachedPool("pages", testbed.Memcached(t).Addr)),
		Extra:   "limits: {max_item_size: 1KiB}",
	})
	c := testbed.DialMemcached(t, proxy.Addr("pages"))
	c.Set("k", strings.Repeat("x", 1024))
	c.Send("set k 0 0 1025\r\n" + strings.Repeat("y", 1025) + "\r\nget k\r\n")
	c.Expect("SERVER_ERROR object too large for cache\r\nEND\r\n")
	requireMetrics(t, proxy, map[string]float64{"requests_total": 3, "errors_total reason=rejected": 1})
}

func TestOversizedRedisRequestCountsOnce(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {max_value_size: 1KiB}")
	c := testbed.DialRedis(t, proxy.Addr("main"))
	requireErrorReply(t, c.Do("SET", "k", strings.Repeat("x", 1025)), "max_value_size")
	c.Want("PONG", "PING")
	requireMetrics(t, proxy, map[string]float64{"requests_total": 2, "errors_total reason=rejected": 1})
}

func TestMaxClients(t *testing.T) {
	t.Parallel()
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", testbed.Redis(t).Addr), testbed.MemcachedPool("pages", testbed.FreeAddr(t))),
		Extra:   "limits: {max_clients: 2}",
	})
	first, second := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
	first.Want("OK", "SET", "k", "v")
	second.Want("v", "GET", "k")

	for pool, refusal := range map[string]string{"main": tooManyClients, "pages": "ERROR Too many open connections\r\n"} {
		surplus := testbed.Dial(t, proxy.Addr(pool))
		surplus.Expect(refusal)
		surplus.ExpectClosed()
	}
	proxy.AwaitMetric(2, "cacheproxy_client_connections_refused_total")

	_ = first.Close()
	proxy.AwaitMetric(1, "cacheproxy_client_connections")
	testbed.DialRedis(t, proxy.Addr("main")).Want("v", "GET", "k")
}

func TestSIGTERMFinishesAcceptedRequests(t *testing.T) {
	t.Parallel()
	proxy, redis := limitedProxy(t, "drain_timeout: 1m")
	idle, busy := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
	idle.Want("PONG", "PING")

	const requests = 1000 // more than the proxy sends ahead for one client
	redis.Pause()
	busy.Send(strings.Repeat(testbed.Command("INCR", "n"), requests))
	testbed.Eventually(t, "requests to be in flight", func() bool { return proxy.Metric("cacheproxy_server_requests_total") > 0 })
	proxy.Signal(syscall.SIGTERM)

	idle.ExpectClosed()
	if code, _ := proxy.Get("/readyz"); code != http.StatusServiceUnavailable {
		t.Errorf("/readyz while draining: status %d", code)
	}
	if code, _ := proxy.Get("/healthz"); code != http.StatusOK {
		t.Errorf("/healthz while draining: status %d", code)
	}
	if conn, err := net.Dial("tcp", proxy.Addr("main")); err == nil {
		_ = conn.Close()
		t.Error("a draining proxy accepted a client")
	}

	redis.Resume()
	for i := 1; i <= requests; i++ {
		busy.Expect(fmt.Sprintf(":%d\r\n", i))
	}
	busy.ExpectClosed()
	_ = busy.Close()
	_ = idle.Close()
	if err := proxy.Wait(testbed.Patience); err != nil {
		t.Errorf("after draining: %v", err)
	}
}

func TestSIGTERMDoesNotWaitPastTheDrainTimeout(t *testing.T) {
	t.Parallel()
	proxy, redis := limitedProxy(t, "drain_timeout: 100ms")
	redis.Pause()
	c := testbed.Dial(t, proxy.Addr("main"))
	c.Send(testbed.Command("GET", "k"))
	proxy.AwaitMetric(1, "cacheproxy_server_requests_total")

	proxy.Signal(syscall.SIGTERM)
	// The request itself would time out only after Patience.
	if err := proxy.Wait(testbed.Patience - 10*time.Second); err != nil {
		t.Errorf("after the drain timeout: %v", err)
	}
}
