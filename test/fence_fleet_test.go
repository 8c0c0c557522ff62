package e2e

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func speaking(t *testing.T, name string) valueStore {
	return valueStore{t: t, pool: testbed.Pool{Protocol: name}}
}

func (c valueClient) flush() {
	if c.redis != nil {
		c.redis.Want("OK", "FLUSHALL")
	} else if reply := c.memcached.Do("flush_all"); reply != "OK" {
		c.t.Fatalf("flush_all: %s", reply)
	}
}

// fenceFlush needs a pool with no misses yet.
func fenceFlush(t *testing.T, s valueStore, addrs []string) {
	t.Helper()
	tell(t, s, addrs, "flushed", "miss")
	tell(t, s, addrs, "refilled", "miss")
	for range 2 {
		s.dial(addrs[len(addrs)-1]).flush()
	}
	tell(t, s, addrs, "flushed", "set old, absent, refused old")
	tell(t, s, addrs, "refilled", "miss, set new, is new")
	tell(t, s, addrs, "untouched", "set a, is a")
}

func TestFenceWithTheRestOfAPool(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		p := testbed.StartProxy(t, testbed.ProxyConfig{
			Routing:   testbed.Routing(s.pool.With(longFence, `namespaces: [{pattern: "user:*:", max_ttl: 1h}]`)),
			Listeners: []testbed.Listener{{Protocol: s.pool.Protocol, Pool: "main", Extra: "allow: [flush]"}},
		})
		addrs := []string{p.Addr("main")}
		fenceFlush(t, s, addrs)
		tell(t, s, addrs, "user:1:a", "miss, invalidate user:1:, set old, miss, set new, is new")
		tell(t, s, addrs, "user:1:b", "miss, invalidate user:1:, miss, set old, miss")
		tell(t, s, addrs, "user:1:c", "miss, invalidate user:2:, set a, is a, invalidate user:1:, miss, set b, is b")

		// One reader loads a key that is known to get set, and the others have its value.
		tell(t, s, addrs, "hot", "miss, set a, delete, miss")
		var readers []valueClient
		for range 20 {
			readers = append(readers, s.dial(addrs[0]))
		}
		for _, reader := range readers {
			reader.ask("hot")
		}
		p.AwaitMetric(20, fenceWaits)
		tell(t, s, addrs, "hot", "set b")
		for _, reader := range readers {
			if got := reader.answer(); got != "b" {
				t.Fatalf("a waiting reader got %s", got)
			}
		}

		// A refused add ends its lease, and a hot key's copies follow a dropped set.
		s.pool.Servers = append(s.pool.Servers, testbed.Cache(t, protocol.Name(s.pool.Protocol)).Addr)
		p = s.proxy("stampede: {fence: 1m, lease: 1m}", "hot_keys: {pinned: [k]}", "near_cache: {ttl: 1s}")
		addrs = []string{p.Addr("main")}
		tell(t, s, addrs, "j", "miss, delete, miss, refused old, miss")
		c := s.dial(addrs[0])
		c.set("k", "a")
		untilCounted(p, "cacheproxy_near_cache_hits_total", func() { c.want("k", "a") })
		tell(t, s, addrs, "k", "delete, miss, delete, set old, miss, set new, is new, set newer, miss")
	})
}

func TestFenceCostsAHitNothing(t *testing.T) {
	t.Parallel()
	s := redisValueStore(t)
	c, direct := s.dial(s.proxy(longFence).Addr("main")), testbed.DialRedis(t, s.server.Addr)
	c.set("k", "v")
	direct.Do("CONFIG", "RESETSTAT")
	for range 100 {
		c.want("k", "v")
	}
	hits, _ := strconv.Atoi(direct.Info("keyspace_hits"))
	misses, _ := strconv.Atoi(direct.Info("keyspace_misses"))
	if hits < 100 || hits+misses >= 200 { // the fleet reads its stamps too
		t.Errorf("100 reads made %d hits and %d misses", hits, misses)
	}
	// A delete that cannot doom the loads must not be acknowledged.
	c.want("j", noValue)
	direct.Want("OK", "ACL", "SETUSER", "default", "-eval")
	requireErrorReply(t, c.redis.Do("DEL", "j"), "stampede.fence")
	requireErrorReply(t, c.redis.Do("SET", "j", "old"), "stampede.fence")
	requireErrorReply(t, c.redis.Do("GET", "j"), "stampede.fence")
}

func TestFenceThroughAReshard(t *testing.T) {
	eachReshardBed(t, func(b *reshardBed) {
		s, addrs := speaking(b.T, string(b.speaks)), []string{b.addr(0), b.addr(1)}
		b.await(b.put(b.pool(3, longFence)))
		const keys = 40
		for i := range keys {
			tell(b.T, s, addrs, fmt.Sprint("k", i), "miss, delete")
		}
		b.await(b.put(b.pool(5, longFence)))
		kept, c := 0, s.dial(addrs[1])
		for i := range keys {
			tell(b.T, s, addrs, fmt.Sprint("k", i), "set old, absent")
			if c.set(fmt.Sprint("j", i), "v"); c.get(fmt.Sprint("j", i)) == "v" {
				kept++
			}
		}
		if kept == 0 || kept == keys {
			b.Errorf("%d of %d sets were kept, where only those of moved keys should be dropped", kept, keys)
		}
	})
}

func TestFenceThroughAnOutage(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.join(testbed.ProxyConfig{Routing: b.document("failover: {to: gutter}", longFence)})
		key, user := b.keysOf(0, 1)[0], b.users[0]
		b.expect(outageMiss, key)
		b.servers[0].Kill()
		b.awaitState("diverted")
		user.write("old", key)
		b.expect(outageMiss, key)
	})
}

func TestFenceInAReplicatedPool(t *testing.T) {
	b := newZoneBed(t, 2, []string{"a1", "b1"}, longFence)
	s, addrs := speaking(t, "memcached"), []string{b.proxies[0].Addr("main"), b.proxies[1].Addr("main")}
	fenceFlush(t, s, addrs)
	for _, server := range []string{"a1", "b1"} {
		tell(t, s, addrs, b.keyOwnedBy(server, "late"), fenceStories["late set"])
		tell(t, s, addrs, b.keyOwnedBy(server, "written"), "miss, set new, set old, miss, miss")
	}
	key := b.keyOwnedBy("a1", "failed")
	tell(t, s, addrs, key, "miss, delete")
	b.servers["a1"].Kill()
	b.awaitShort(true)
	c := b.dial(1)
	testbed.Eventually(t, "the set to be taken", func() bool { return c.Do("set "+key+" 0 0 3", "old") == "STORED" })
	tell(t, s, addrs[1:], key, "miss")
}

func TestFenceOnARedisCluster(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 3)
	s, addrs := speaking(t, "redis"), []string{cluster.proxy(longFence).Addr("main")}
	fenceFlush(t, s, addrs)
	tell(t, s, addrs, "{a}b", fenceStories["late set"])
	tell(t, s, addrs, "a{}b", fenceStories["late add"])
}
