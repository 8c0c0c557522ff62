package e2e

import (
	"net"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// To a new TLS connection, a full Redis and a balancer with nothing behind it look alike.
func TestFailoverTellsAFullTLSServerFromADeadOne(t *testing.T) {
	t.Parallel()
	cert, secureAddr := newCert(t), testbed.FreeAddr(t)
	_, port, _ := net.SplitHostPort(secureAddr)
	server := testbed.Redis(t, "--tls-port", port, "--tls-cert-file", cert.cert, "--tls-key-file", cert.key, "--tls-ca-cert-file", cert.cert)
	balancer, direct := testbed.StartRelay(t, secureAddr), testbed.DialRedis(t, server.Addr)
	p := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", balancer.Addr).With(cert.trusting(cert, ""), "failover: {to: gutter}"),
			testbed.RedisPool("gutter", testbed.Redis(t).Addr)),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main"}},
	})

	// The probe's connection pings ten times as often as an event loop's.
	watcher, pings, probe := testbed.DialRedis(t, server.Addr), map[string]int{}, ""
	watcher.Do("MONITOR")
	for pings[probe] < 3 {
		probe = strings.TrimSuffix(strings.Fields(watcher.Reply().Text)[2], "]")
		pings[probe]++
	}
	direct.Do("CONFIG", "SET", "maxclients", "1")
	direct.Do("CLIENT", "KILL", probe)
	began := time.Now()
	testbed.Eventually(t, "probes to be turned away for longer than a breaker waits", func() bool {
		if p.Metric("cacheproxy_server_breaker_trips_total", "pool=main") > 0 {
			t.Fatal("the breaker of a full server opened")
		}
		rejected, _ := strconv.Atoi(direct.Info("rejected_connections"))
		return rejected >= 5 && time.Since(began) > 2500*time.Millisecond
	})

	balancer.Cut()
	p.AwaitMetric(1, "cacheproxy_server_state", "pool=main", "state=diverted")
}
