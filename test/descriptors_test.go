package e2e

import (
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const fewDescriptors = 64

func proxyShortOfDescriptors(t *testing.T) (*testbed.Proxy, *testbed.Server) {
	t.Parallel()
	redis := testbed.Redis(t)
	routing := testbed.Routing(testbed.RedisPool("main", redis.Addr))
	return testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing, OpenFiles: fewDescriptors}), redis
}

// crowd connects more clients than there are descriptors, and returns those that
// were admitted. The rest must be told why not.
func crowd(t *testing.T, proxy *testbed.Proxy) (admitted []*testbed.RedisConn) {
	t.Helper()
	for range fewDescriptors + 36 {
		c := testbed.DialRedis(t, proxy.Addr("main"))
		if reply := c.Do("PING"); reply.IsError() {
			requireErrorReply(t, reply, "max number of clients reached")
			c.ExpectClosed()
		} else {
			admitted = append(admitted, c)
		}
	}
	return admitted
}

func disperse(proxy *testbed.Proxy, clients []*testbed.RedisConn) {
	for _, c := range clients {
		_ = c.Close()
	}
	proxy.AwaitMetric(0, "cacheproxy_client_connections")
}

func TestClientsCannotTakeTheDescriptorsThatBackendsNeed(t *testing.T) {
	proxy, redis := proxyShortOfDescriptors(t)
	admitted := crowd(t, proxy)
	if len(admitted) < 16 || len(admitted) >= fewDescriptors {
		t.Fatalf("%d clients were admitted with %d descriptors", len(admitted), fewDescriptors)
	}
	redis.Restart()
	for _, c := range admitted {
		retryUntilServed(t, c, "OK", "SET", "k", "v")
	}
	requireErrorReply(t, admitted[0].Do("BLPOP", "jobs", "0"), "too many connections")
	proxy.AwaitMetric(float64(len(admitted)), "cacheproxy_client_connections")

	disperse(proxy, admitted)
	if again := crowd(t, proxy); len(again) != len(admitted) {
		t.Errorf("%d clients were admitted at first, and %d after they left", len(admitted), len(again))
	}
}

func TestBlockingCommandsGiveTheirDescriptorsBack(t *testing.T) {
	proxy, redis := proxyShortOfDescriptors(t)
	admitted := crowd(t, proxy)
	disperse(proxy, admitted)

	var consumers []*testbed.RedisConn
	direct := testbed.DialRedis(t, redis.Addr)
	for range len(admitted) / 2 {
		c := testbed.DialRedis(t, proxy.Addr("main"))
		c.Send(testbed.Command("BLPOP", "jobs", "0"))
		consumers = append(consumers, c)
	}
	awaitBlocked(t, redis, len(consumers))
	for range consumers {
		direct.Do("RPUSH", "jobs", "job")
	}
	for _, c := range consumers {
		c.Expect(testbed.Command("jobs", "job"))
	}
	disperse(proxy, consumers)

	proxy.AwaitMetric(0, "cacheproxy_private_connections")
	if again := crowd(t, proxy); len(again) != len(admitted) {
		t.Errorf("%d clients were admitted at first, and %d after the consumers left", len(admitted), len(again))
	}
}

// The limit on clients does not cover the admin port, so that can take the rest.
func TestRunningOutOfDescriptorsIsSurvived(t *testing.T) {
	proxy, _ := proxyShortOfDescriptors(t)
	earlier := testbed.DialRedis(t, proxy.Addr("main"))
	earlier.Want("OK", "SET", "k", "v")
	before, began := proxy.Metric("process_cpu_seconds_total"), time.Now()

	var hogs []*testbed.Conn
	for range fewDescriptors {
		hogs = append(hogs, testbed.Dial(t, proxy.Admin))
	}
	proxy.AwaitLogged("too many open files")
	newcomer := testbed.DialRedis(t, proxy.Addr("main"))
	newcomer.Send(testbed.Command("GET", "k"))
	proxy.AwaitLogged("cannot accept a client")
	time.Sleep(time.Second) // in which a loop that spins would show
	earlier.Want("v", "GET", "k")

	for _, hog := range hogs {
		_ = hog.Close()
	}
	newcomer.Expect("$1\r\nv\r\n")
	// A loaded machine can only lower this share.
	if used := proxy.Metric("process_cpu_seconds_total") - before; used > time.Since(began).Seconds()/3 {
		t.Errorf("the proxy used %.2f s of CPU in %v with nothing to do", used, time.Since(began))
	}
}
