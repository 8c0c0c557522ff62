package e2e

import (
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	outageMiss  = "(miss)"
	outageError = "(error)"
)

// An outageBed is a pool of three servers, a gutter, and proxies.
type outageBed struct {
	*testing.T
	etcd       *testbed.EtcdServer
	servers    []*testbed.Server
	gutter     *testbed.Server
	pool       testbed.Pool
	proxies    []*testbed.Proxy
	users      []outageUser // one for each proxy
	gutterPool testbed.Pool
}

func eachOutageBed(t *testing.T, test func(b *outageBed)) {
	t.Parallel()
	for _, speaks := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		name := string(speaks)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := &outageBed{T: t, gutter: testbed.Cache(t, speaks), pool: testbed.Pool{Name: "main", Protocol: name}}
			b.gutterPool = testbed.Pool{Name: "gutter", Protocol: name, Servers: []string{b.gutter.Addr}, Settings: []string{"timeout: 300ms"}}
			for i := range 3 {
				b.servers = append(b.servers, testbed.Cache(t, speaks))
				b.pool.Servers = append(b.pool.Servers, b.servers[i].Addr)
			}
			test(b)
		})
	}
}

func (b *outageBed) document(settings ...string) string {
	return testbed.Routing(b.pool.With("timeout: 300ms").With(settings...), b.gutterPool)
}

func (b *outageBed) startFleet(settings ...string) {
	b.etcd = testbed.Etcd(b)
	b.etcd.PutRouting(b.document(settings...))
	b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
	b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
}

func (b *outageBed) join(config testbed.ProxyConfig) {
	config.Listeners = []testbed.Listener{{Protocol: b.pool.Protocol, Pool: "main"}}
	p := testbed.StartProxy(b, config)
	b.proxies, b.users = append(b.proxies, p), append(b.users, b.dial(p.Addr("main")))
}

func (b *outageBed) forget(i int) {
	b.proxies, b.users = slices.Delete(b.proxies, i, i+1), slices.Delete(b.users, i, i+1)
}

// keysOf returns keys that a server owns.
func (b *outageBed) keysOf(server, count int) []string {
	table, err := routing.Parse([]byte(b.document()))
	if err != nil {
		b.Fatal(err)
	}
	var keys []string
	for i := 0; len(keys) < count; i++ {
		if key := fmt.Sprint("key:", i); table.Pool("main").Place([]byte(key)) == server {
			keys = append(keys, key)
		}
	}
	return keys
}

// awaitState waits for every proxy to see the first server in a state.
func (b *outageBed) awaitState(state string) {
	b.Helper()
	for _, p := range b.proxies {
		p.AwaitMetric(1, "cacheproxy_server_state", "pool=main", "server=s0", "state="+state)
	}
}

// expect reads keys through every proxy.
func (b *outageBed) expect(want string, keys ...string) {
	b.Helper()
	for i, user := range b.users {
		for _, key := range keys {
			if got := user.read(key); got != want {
				b.Fatalf("%s through proxy %d is %s, want %s", key, i, got, want)
			}
		}
	}
}

func (b *outageBed) order(kind string) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.Context(), testbed.Patience)
	defer cancel()
	out, err := exec.CommandContext(ctx, testbed.Binary(b), kind, "--etcd", b.etcd.Addr, "main", "s0").CombinedOutput()
	if err != nil {
		b.Fatalf("%s: %v\n%s", kind, err, out)
	}
}

// An outageUser speaks either protocol. On a loaded machine a healthy server can
// overrun the short timeout, so most of its methods try again after an error.
type outageUser struct {
	t         *testing.T
	redis     *testbed.RedisConn
	memcached *testbed.MemcachedConn
}

func (b *outageBed) dial(addr string) outageUser {
	if b.pool.Protocol == "redis" {
		return outageUser{t: b.T, redis: testbed.DialRedis(b, addr)}
	}
	return outageUser{t: b.T, memcached: testbed.DialMemcached(b, addr)}
}

func (u outageUser) tryRead(key string) string {
	if u.redis != nil {
		switch reply := u.redis.Do("GET", key); {
		case reply.IsError():
			return outageError
		case reply.Null:
			return outageMiss
		default:
			return reply.Text
		}
	}
	switch reply := u.memcached.Do("get " + key); {
	case strings.HasPrefix(reply, "VALUE "+key+" "):
		return strings.Split(reply, "\r\n")[1]
	case strings.HasPrefix(reply, "END"):
		return outageMiss
	}
	return outageError
}

func (u outageUser) tryWrite(key, value string) bool {
	switch {
	case u.redis != nil && value == outageMiss:
		return !u.redis.Do("DEL", key).IsError()
	case u.redis != nil:
		return !u.redis.Do("SET", key, value).IsError()
	case value == outageMiss:
		return !strings.Contains(u.memcached.Do("delete "+key), "ERROR")
	}
	return strings.HasPrefix(u.memcached.Do(fmt.Sprintf("set %s 0 0 %d", key, len(value)), value), "STORED")
}

func (u outageUser) read(key string) (value string) {
	u.t.Helper()
	testbed.Eventually(u.t, "a read of "+key, func() bool {
		value = u.tryRead(key)
		return value != outageError
	})
	return value
}

// write deletes the keys if value is outageMiss.
func (u outageUser) write(value string, keys ...string) {
	u.t.Helper()
	for _, key := range keys {
		testbed.Eventually(u.t, "a write of "+key, func() bool { return u.tryWrite(key, value) })
	}
}

func TestFailoverReadmitsAServerCleanAndWarm(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.startFleet("failover: {to: gutter, ttl: 10m}")
		keys, others := b.keysOf(0, 42), b.keysOf(1, 5)
		uncertain := keys[41]
		rewritten, deleted, untouched, canary := keys[:10], keys[10:20], keys[20:40], keys[40]
		b.users[0].write("old", slices.Concat(keys, others)...)

		b.servers[0].Pause()
		began := time.Now()
		if b.users[0].tryWrite(uncertain, "late") {
			b.Fatal("a write to the paused server succeeded")
		}
		b.users[0].write("new", canary)
		b.Logf("the first write succeeded %v after the pause", time.Since(began))
		b.users[0].write("new", rewritten...)
		b.users[1].write(outageMiss, deleted...)
		b.expect("new", rewritten...)
		b.expect(outageMiss, keys[10:40]...)
		b.expect("old", others...)

		b.servers[0].Resume()
		b.awaitState("up")
		b.expect(outageMiss, keys[:20]...)
		b.expect(outageMiss, uncertain)
		b.expect("old", untouched...)

		// The gutter still holds "new", which a second outage must not bring back.
		b.users[1].write("newer", rewritten...)
		b.servers[0].Pause()
		b.awaitState("diverted")
		b.expect(outageMiss, rewritten...)

		// A rolling restart loses nothing, and neither does an outage of etcd.
		b.users[0].write("newest", rewritten[:5]...)
		b.proxies[0].Signal(syscall.SIGTERM)
		if err := b.proxies[0].Wait(testbed.Patience); err != nil {
			b.Fatal(err)
		}
		b.forget(0)
		b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
		b.users[1].write("newest", deleted[0])
		b.etcd.Pause()
		b.servers[0].Resume()
		b.users[1].write("newest", untouched[0])
		b.expect("newest", rewritten[0], untouched[0])
		b.etcd.Resume()
		b.awaitState("up")
		b.expect(outageMiss, slices.Concat(rewritten[:5], untouched[:1])...)
		b.expect("newer", rewritten[5:]...)
		b.expect("old", untouched[1:]...)
	})
}

func TestFailoverHoldsAServerWhenAWriterDies(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.startFleet("failover: {to: next, ttl: 10m}")
		b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: expiresSoon})
		keys := b.keysOf(0, 3)
		b.users[0].write("old", keys...)
		b.servers[0].Pause()
		b.awaitState("diverted")
		b.users[0].write("new", keys[0])
		b.users[2].write("new", keys[1])
		b.proxies[2].Kill()
		b.forget(2)
		b.servers[0].Resume()
		b.awaitState("held")
		b.expect("new", keys[:2]...)

		// Each protocol shows one of the two remedies.
		remedy, unknown := "flush", outageMiss
		if b.pool.Protocol == "redis" {
			remedy, unknown = "release", "old"
		}
		b.order(remedy)
		b.awaitState("up")
		b.expect(outageMiss, keys[0])
		b.expect(unknown, keys[1:]...)
	})
}

func TestFailoverOnAFileSkipsADeadStandInAndFlushesAfterOverflow(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.join(testbed.ProxyConfig{Routing: b.document("failover: {to: next, ttl: 10m, max_keys: 5, on_lost_track: flush}")})
		keys, user := b.keysOf(0, 21), b.users[0]
		user.write("old", keys...)
		b.servers[0].Pause()
		b.servers[1].Pause()
		b.proxies[0].AwaitMetric(2, "cacheproxy_server_breaker_open", "pool=main")
		if b.proxies[0].Metric("cacheproxy_server_state", "pool=main", "state=up") < 2 {
			b.Error("more than half of the pool is out")
		}
		b.servers[1].Resume() // so that s0 is the one that is out, whichever failed first
		b.awaitState("diverted")
		b.servers[1].Pause()
		b.proxies[0].AwaitMetric(2, "cacheproxy_server_breaker_open", "pool=main")
		user.write("new", keys[:20]...)
		user.write("new", keys[:20]...) // the first round may have begun under the last generation
		b.expect("new", keys[:20]...)
		if got := user.tryRead(b.keysOf(1, 1)[0]); got != outageError {
			b.Errorf("a key of the server over the cap is %s", got)
		}
		b.servers[0].Resume()
		b.awaitState("up")
		b.expect(outageMiss, keys...)
	})
}

func TestBreakerFailsFastAndReadsCanMiss(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.join(testbed.ProxyConfig{Routing: b.document("on_read_error: miss")})
		key, other, user, p := b.keysOf(0, 1)[0], b.keysOf(1, 1)[0], b.users[0], b.proxies[0]
		user.write("old", key, other)
		b.servers[0].Pause()
		b.expect(outageMiss, key)
		p.AwaitMetric(1, "cacheproxy_server_breaker_open", "server=s0", "pool=main")
		timeouts := p.Metric("cacheproxy_server_errors_total", "server=s0", "reason=timeout")
		b.expect(outageMiss, key)
		if user.tryWrite(key, "new") {
			b.Error("a write to a paused server succeeded")
		}
		if p.Metric("cacheproxy_server_errors_total", "server=s0", "reason=timeout") != timeouts {
			b.Error("a request waited although the breaker was open")
		}
		if got := p.Metric("cacheproxy_server_misses_total", "server=s0"); got != 0 {
			b.Errorf("%v failed reads were counted as real misses", got)
		}
		b.servers[0].Resume()
		testbed.Eventually(b, "both keys to hit", func() bool { return user.read(key) == "old" && user.read(other) == "old" })
	})
}

func TestFailoverRenamesKeysAndCapsTheirLives(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.pool.Servers = b.pool.Servers[:1]
		b.gutterPool.Settings = nil // a killed server fails at once, so nothing needs a short timeout
		b.join(testbed.ProxyConfig{Routing: testbed.Routing(b.pool.With("failover: {to: gutter, ttl: 100s}"), b.gutterPool)})
		b.servers[0].Kill()
		b.users[0].write("1", "k")
		if c := b.users[0].redis; c != nil {
			for _, command := range []string{"SET k k", "PERSIST k", "EXPIRE k 9999", "GETEX k PERSIST", "RENAME k j", "COPY j k", "HSET h f v", "MSET a 1 k k"} {
				if reply := c.Do(strings.Fields(command)...); reply.IsError() {
					b.Fatalf("%s gave %v", command, reply)
				}
				if got := testbed.DialRedis(b, b.gutter.Addr).Do("EVAL", redisUncappedScript, "0"); got.Text != "none" {
					b.Errorf("after %s the gutter has the uncapped or unreserved key %v", command, got)
				}
			}
			b.expect("k", "k", "j")
			if reply := c.Do("EVAL", "return KEYS[1]", "1", "k"); !reply.IsError() {
				b.Errorf("a script gave %v", reply)
			}
			return
		}
		c, long := b.users[0].memcached, strings.Repeat("k", 250)
		b.users[0].write("long", long)
		b.expect("long", long)
		for _, command := range []string{"incr k 1", "touch k 0", "touch k 2147483647", "gat 9999 k", "mg k T0"} {
			c.Do(command)
			var ttl int
			if _, err := fmt.Sscanf(c.Do("mg k k t"), "HD kk t%d", &ttl); err != nil || ttl < 1 || ttl > 100 {
				b.Errorf("after %s the TTL is %d (%v)", command, ttl, err)
			}
		}
		if got, want := c.Do("gat 50 k absent k"), strings.Repeat("VALUE k 0 1\r\n2\r\n", 2)+"END"; !strings.HasPrefix(got, want) {
			b.Errorf("gat gave %q", got)
		}
	})
}

const redisUncappedScript = `for _, key in ipairs(redis.call('KEYS', '*')) do
  local ttl = redis.call('TTL', key)
  local kind = key:match('^` + protocol.ReservedPrefix + `(%a+):')
  if kind ~= 'stamp' and kind ~= 'plan' and (ttl < 0 or ttl > 100 or not kind) then return key end
end
return 'none'`

func TestFailoverHistoryOfHotKeysIsNeverStale(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		// The server that fails owns the first key and holds a copy of the second.
		keys := []string{b.keysOf(0, 1)[0], b.keysOf(1, 1)[0]}
		b.startFleet("failover: {to: gutter, ttl: 1m}", fmt.Sprintf("hot_keys: {copy_ttl: 200ms, pinned: [%q, %q]}", keys[0], keys[1]))
		load := history.NewLoad(b, protocol.Name(b.pool.Protocol), 1)
		load.Start(history.Traffic{Keys: keys, Readers: 2, Writers: 1, ReadPause: 6 * time.Millisecond, WritePause: 30 * time.Millisecond},
			b.proxies[0].Addr("main"), b.proxies[1].Addr("main"))
		fleet := &historyBed{T: b.T, load: load, proxies: b.proxies}
		fleet.awaitCopiesInUse()
		began := load.Now()
		b.servers[0].Pause()
		fleet.awaitGrowth("cacheproxy_failover_diverted_requests_total", 100)
		b.servers[0].Resume()
		b.awaitState("up")
		load.Record(history.Op{Kind: history.Loss, Key: keys[0], Start: began, End: load.Now()})
		fleet.awaitCopiesInUse()
		load.Verify()
	})
}
