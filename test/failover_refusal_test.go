package e2e

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// command returns what a subcommand prints, whether or not it succeeds.
func (b *outageBed) command(name string, args ...string) string {
	ctx, cancel := context.WithTimeout(b.Context(), testbed.Patience)
	defer cancel()
	out, _ := exec.CommandContext(ctx, testbed.Binary(b), append([]string{name, "--etcd", b.etcd.Addr}, args...)...).CombinedOutput()
	return string(out)
}

// awaitCause waits for every proxy to divert the first server's keys for a cause.
func (b *outageBed) awaitCause(cause string) {
	b.Helper()
	for _, p := range b.proxies {
		testbed.Eventually(b, "the status to say "+cause, func() bool {
			_, status := p.Get("/v1/status")
			return strings.Contains(status, cause) && strings.Contains(status, `"state": "diverted"`)
		})
	}
	if status := b.command("status", "--window", "0"); !strings.Contains(status, cause) {
		b.Errorf("the status gives no cause:\n%s", status)
	}
}

// Redis refuses the deletes until it is mended, and memcached the flush for good.
func TestFailoverGoesOnDivertingAServerThatCannotBeCleaned(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		isRedis, settings, cause := b.pool.Protocol == "redis", "", "NOREPLICAS"
		if !isRedis {
			b.servers[0], settings, cause = testbed.Memcached(b, "-F"), "max_keys: 3, on_lost_track: flush", "flush_all not allowed"
			b.pool.Servers[0] = b.servers[0].Addr
		}
		b.startFleet("failover: {to: gutter, ttl: 10m, " + settings + "}")
		keys := b.keysOf(0, 7)
		before, meanwhile, untouched := keys[:5], keys[5], keys[6]
		b.users[0].write("old", keys...)
		var direct *testbed.RedisConn
		if isRedis {
			direct = testbed.DialRedis(b, b.servers[0].Addr)
			direct.Do("CONFIG", "SET", "min-replicas-to-write", "1")
		}
		b.servers[0].Pause()
		b.awaitState("diverted")
		b.users[0].write("new", before...)
		b.servers[0].Resume()

		b.awaitCause(cause)
		b.expect(outageMiss, before...)
		b.users[1].write("new", meanwhile)
		if isRedis {
			if answer := b.command("release", "main", "s0"); !strings.Contains(answer, cause) {
				b.Errorf("a release was answered with %q", answer)
			}
			direct.Do("CONFIG", "RESETSTAT")
			testbed.Eventually(b, "another attempt", func() bool { return direct.Info("total_error_replies") != "0" })
		}
		b.expect("new", meanwhile) // an attempt does not cost the stand-ins their keys

		if isRedis {
			direct.Do("CONFIG", "SET", "min-replicas-to-write", "0")
		} else {
			b.order("release")
			before = before[:3] // the rest were not remembered
		}
		b.awaitState("up")
		b.expect(outageMiss, before...)
		b.expect(outageMiss, meanwhile)
		b.expect("old", untouched)
	})
}

// newOneServerOutageBed has a Redis and its gutter in etcd, and no proxy yet.
func newOneServerOutageBed(t *testing.T) *outageBed {
	server := testbed.Redis(t)
	b := &outageBed{
		T: t, etcd: testbed.Etcd(t), servers: []*testbed.Server{server}, pool: testbed.RedisPool("main", server.Addr),
		gutterPool: testbed.RedisPool("gutter", testbed.Redis(t).Addr),
	}
	b.etcd.PutRouting(b.document("failover: {to: gutter}"))
	return b
}

// divertAndRefuseCleaning writes key while the first server is out, and brings
// that back refusing writes. It returns a connection to it.
func (b *outageBed) divertAndRefuseCleaning(key string) *testbed.RedisConn {
	direct := testbed.DialRedis(b, b.servers[0].Addr)
	direct.Want("OK", "CONFIG", "SET", "min-replicas-to-write", "1")
	b.servers[0].Pause()
	b.awaitState("diverted")
	b.users[0].write("diverted", key)
	b.servers[0].Resume()
	return direct
}

func TestADetachedProxyDoesNotCleanAServerThatOthersHaveReadmitted(t *testing.T) {
	t.Parallel()
	b := newOneServerOutageBed(t)
	relay := testbed.StartRelay(t, b.etcd.Addr)
	b.join(testbed.ProxyConfig{Etcd: relay.Addr, EtcdExtra: expiresSoon})
	direct := b.divertAndRefuseCleaning("k")
	b.awaitCause("NOREPLICAS")

	relay.Cut()
	b.proxies[0].AwaitMetric(1, "cacheproxy_detached")
	direct.Do("CONFIG", "SET", "min-replicas-to-write", "0")
	direct.Want("OK", "SET", "k", "written by the others")
	direct.Do("CONFIG", "RESETSTAT")
	testbed.Eventually(t, "more probes than come between two attempts", func() bool {
		var probes int
		_, _ = fmt.Sscanf(direct.Info("cmdstat_ping"), "calls=%d", &probes)
		return probes > 11
	})
	direct.Want("written by the others", "GET", "k")
}
