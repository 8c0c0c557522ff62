package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestAnOutageCoversEveryNameOfItsServer(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		// Keys reach the pool that is renamed by a prefix, as its listener would pin its name.
		document := func(inner string) string {
			named := func(name string, settings ...string) testbed.Pool {
				pool := b.pool.With("timeout: 300ms").With(settings...)
				pool.Name = name
				return pool
			}
			return testbed.Routing(named("main", fmt.Sprintf(`prefixes: {"key:": %s}`, inner)), named(inner, "failover: {to: next, ttl: 10m}"),
				named("twin", "failover: {to: gutter, ttl: 10m}"), named("plain"), b.gutterPool)
		}
		b.etcd = testbed.Etcd(b)
		b.etcd.PutRouting(document("before"))
		config := testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires}
		for _, pool := range []string{"main", "twin", "plain"} {
			config.Listeners = append(config.Listeners, testbed.Listener{Protocol: b.pool.Protocol, Pool: pool})
		}
		p := testbed.StartProxy(b, config)
		b.proxies, b.users = []*testbed.Proxy{p}, []outageUser{b.dial(p.Addr("main")), b.dial(p.Addr("twin"))}
		plain, keys := b.dial(p.Addr("plain")), b.keysOf(0, 3)
		plain.write("old", keys...)

		b.servers[0].Pause()
		b.awaitState("diverted")
		b.users[0].write("older", keys[:2]...)
		b.users[1].write("new", keys[:2]...)
		b.expect("new", keys[:2]...)
		p.AwaitRevision(b.etcd.PutRouting(document("after")))
		b.expect("new", keys[:2]...)

		// The server answers again, but cannot be readmitted.
		b.etcd.Pause()
		b.servers[0].Resume()
		p.AwaitMetric(0, "cacheproxy_server_breaker_open", "pool=plain", "server=s0")
		if got := plain.tryRead(keys[0]); got != outageError {
			b.Errorf("the pool with no failover reads %s", got)
		}
		b.etcd.Resume()
		b.awaitState("up")
		b.users = append(b.users, plain)
		b.expect(outageMiss, keys[:2]...)
		b.expect("old", keys[2])
	})
}

func TestAStandInStoresNoKeyThatItCannotCap(t *testing.T) {
	t.Parallel()
	server, gutter := testbed.Redis(t), testbed.Redis(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.RedisPool("main", server.Addr).With("failover: {to: gutter}"), testbed.RedisPool("gutter", gutter.Addr))})
	direct, c := testbed.DialRedis(t, gutter.Addr), testbed.DialRedis(t, p.Addr("main"))
	server.Kill()
	p.AwaitMetric(1, "cacheproxy_server_state", "pool=main", "state=diverted")
	c.Want("OK", "SET", "text", "v")
	if reply := c.Do("LPUSH", "text", "v"); !reply.IsError() || !strings.HasPrefix(reply.Text, "WRONGTYPE") {
		t.Errorf("a write that fails gives %v", reply)
	}
	direct.Want("OK", "ACL", "SETUSER", "default", "-eval")
	if reply := c.Do("SET", "k", "v"); !reply.IsError() {
		t.Errorf("a write with no cap gives %v", reply)
	}
	if reply := c.Do("GET", "k"); !reply.Null {
		t.Errorf("the stand-in has %v", reply)
	}
}
