package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestMirrorGetsItsShareOfWrites(t *testing.T) {
	t.Parallel()
	const keys = 1000
	shadow := testbed.Redis(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr).With("mirror: {to: shadow, share: 25%, commands: writes}"),
		testbed.RedisPool("shadow", shadow.Addr),
	)})
	client, direct := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, shadow.Addr)
	mset := []string{"MSET"}
	for i := range keys {
		mset = append(mset, fmt.Sprint("k", i), "1")
	}
	client.Want("OK", mset...)
	mirrored := int(proxy.Metric("cacheproxy_mirror_requests_total"))
	if mirrored < 200 || mirrored > 300 {
		t.Fatalf("a quarter of %d keys came to %d", keys, mirrored)
	}
	for i := range keys {
		client.Send(testbed.Command("INCR", fmt.Sprint("k", i)) + testbed.Command("GET", fmt.Sprint("k", i)))
	}
	client.Expect(strings.Repeat(":2\r\n$1\r\n2\r\n", keys))
	proxy.AwaitMetric(float64(2*mirrored), "cacheproxy_mirror_requests_total")
	testbed.Eventually(t, "the keys to arrive", func() bool { return len(direct.Keys()) == mirrored })
	for _, key := range direct.Keys() {
		testbed.Eventually(t, "the same keys to get every write", func() bool { return direct.Do("GET", key).Text == "2" })
	}
}

func TestMirrorThatHangsOrDiesCostsClientsNothing(t *testing.T) {
	t.Parallel()
	shadow := testbed.Memcached(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.MemcachedPool("main", testbed.Memcached(t).Addr).With("mirror: {to: shadow}"),
		testbed.MemcachedPool("shadow", shadow.Addr),
	)})
	client, direct := testbed.DialMemcached(t, proxy.Addr("main")), testbed.DialMemcached(t, shadow.Addr)
	client.Set("k", "v")
	testbed.Eventually(t, "the mirror to warm", func() bool { value, _ := direct.Get("k"); return value == "v" })

	const reads = 5000
	read := func() {
		client.Send(strings.Repeat("get k none\r\n", reads))
		client.Expect(strings.Repeat("VALUE k 0 1\r\nv\r\nEND\r\n", reads))
	}
	shadow.Pause()
	read()
	if sent, dropped := proxy.Metric("cacheproxy_mirror_requests_total"), proxy.Metric("cacheproxy_mirror_dropped_total"); sent > 4100 || sent+dropped != 2*reads+1 {
		t.Errorf("%v were sent and %v dropped", sent, dropped)
	}
	shadow.Kill()
	read()
	proxy.AwaitMetric(0, "cacheproxy_errors_total", "pool=main")
}

func TestMirrorGetsTransactionsOfSeveralSteps(t *testing.T) {
	t.Parallel()
	shadow := testbed.Redis(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr, testbed.Redis(t).Addr).With("placement: slots", "mirror: {to: shadow}"),
			testbed.RedisPool("shadow", shadow.Addr),
		),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "allow: [split_transactions]"}},
	})
	client, direct := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, shadow.Addr)
	wantLast(t, client, "(nil)", "BLPOP list 0.01")
	wantLast(t, client, "[1]", "WATCH watched", "MULTI", "INCR watched", "EXEC")
	wantLast(t, client, "[1 1]", "MULTI", "INCR a", "INCR b", "EXEC")
	wantLast(t, client, "[2 0]", "MULTI", "INCR a", "PUBLISH news m", "EXEC")
	if sent := proxy.Metric("cacheproxy_mirror_requests_total"); sent != 3 {
		t.Fatalf("%v requests were mirrored, want 3", sent)
	}
	testbed.Eventually(t, "the writes to arrive", func() bool { return direct.Do("MGET", "a", "b", "watched").String() == "[2 1 (nil)]" })
}
