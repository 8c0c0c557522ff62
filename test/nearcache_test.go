package e2e

import (
	"fmt"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	nearHits  = "cacheproxy_near_cache_hits_total"
	nearBytes = "cacheproxy_near_cache_bytes"

	longNearCache = "near_cache: {ttl: 1h}"
	pinnedK       = "hot_keys: {pinned: [k]}"
)

// awaitNearHit reads k until the near cache answers.
func awaitNearHit(p *testbed.Proxy, c valueClient) {
	c.t.Helper()
	p.UntilGrown(nearHits, 1, func() { c.get("k") })
}

// isNearCached reads a key that has the value v, and reports whether the near
// cache gave it. On a loaded machine a short-lived key may expire first.
func isNearCached(p *testbed.Proxy, c valueClient, key string) bool {
	c.t.Helper()
	before := p.Metric(nearHits)
	for range 3 {
		if c.get(key) != "v" {
			return false
		}
	}
	return p.Metric(nearHits) > before
}

func TestNearCacheIsClearedByAWriteOnAnyLoop(t *testing.T) {
	forEachValueStore(t, func(_ *testing.T, s valueStore) {
		p, direct := s.proxy(longNearCache, pinnedK), s.dial(s.server.Addr)
		var clients []valueClient
		for range 4 {
			clients = append(clients, s.dial(p.Addr("main")))
			awaitNearHit(p, clients[len(clients)-1])
		}
		for i, writer := range clients {
			value := fmt.Sprint(i)
			writer.set("k", value)
			for _, c := range clients {
				c.want("k", value)
			}
			direct.set("k", "unseen")
			for _, c := range clients {
				c.want("k", value)
			}
			writer.delete("k")
			for _, c := range clients {
				c.want("k", noValue)
			}
		}
		for _, value := range []string{"1", "2"} {
			direct.set("cold", value)
			clients[0].want("cold", value)
			direct.delete("cold")
			clients[0].want("cold", noValue)
		}
	})
}

func TestNearCacheIsStaleForAtMostItsTTL(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		const ttl = 200 * time.Millisecond
		p := s.proxy("near_cache: {ttl: "+ttl.String()+"}", pinnedK)
		c := s.dial(p.Addr("main"))
		c.set("k", "old")
		awaitNearHit(p, c)
		s.dial(s.server.Addr).set("k", "new")
		written := time.Now()
		testbed.Eventually(t, "the new value", func() bool {
			age, got := time.Since(written), c.get("k")
			if got != "new" && age > ttl {
				t.Fatalf("got %q %v after the write", got, age)
			}
			return got == "new"
		})
	})
}

func TestNearCacheDoesNotOutliveTheKey(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		p := s.proxy(longNearCache, pinnedK)
		c, direct := s.dial(p.Addr("main")), s.dial(s.server.Addr)
		awaitNearHit(p, c)
		testbed.Eventually(t, "the short-lived value to be cached", func() bool {
			if c.redis != nil {
				c.redis.Want("OK", "SET", "k", "v", "PX", "500")
			} else {
				c.memcached.Do("set k 0 3 1", "v")
			}
			return isNearCached(p, c, "k")
		})
		testbed.Eventually(t, "the key to expire", func() bool {
			gone := direct.get("k") == noValue
			if got := c.get("k"); gone && got != noValue {
				t.Fatalf("got %q after the key expired", got)
			}
			return gone
		})
	})
}

func TestNearCacheKeepsAStandInsRepliesOnlyDuringTheOutage(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		key, link := b.keysOf(0, 1)[0], testbed.StartRelay(b, b.servers[0].Addr)
		b.pool.Servers[0] = link.Addr
		b.join(testbed.ProxyConfig{Threads: 1, Routing: b.document("failover: {to: gutter}", longNearCache, `hot_keys: {pinned: ["`+key+`"]}`)})
		b.dial(b.servers[0].Addr).write("warm", key)
		link.Cut()
		b.awaitState("diverted")
		testbed.Eventually(b, "a near cache hit", func() bool {
			b.expect(outageMiss, key)
			return b.proxies[0].Metric(nearHits) > 0
		})
		link.Heal()
		b.awaitState("up")
		b.expect("warm", key)
	})
}

func TestNearCacheKeepsEachRequestApartWithinItsSize(t *testing.T) {
	t.Parallel()
	const maxSize = 64 << 10
	s := redisValueStore(t)
	p := s.proxy(fmt.Sprintf("near_cache: {ttl: 1h, max_size: %d}", maxSize), pinnedK)
	clients := []valueClient{s.dial(p.Addr("main")), s.dial(p.Addr("main"))}
	awaitNearHit(p, clients[0])
	for field := range 200 {
		clients[0].redis.Want("1", "HSET", "k", fmt.Sprint(field), fmt.Sprintf("%1000d", field))
	}
	for _, c := range clients {
		for field := range 400 {
			c.redis.Want(fmt.Sprintf("%1000d", field/2), "HGET", "k", fmt.Sprint(field/2))
		}
		if reply := c.redis.Do("HGETALL", "k"); len(reply.Items) != 400 {
			t.Errorf("HGETALL gave %d items", len(reply.Items))
		}
		requireErrorReply(t, c.redis.Do("GET", "k"), "WRONGTYPE")
	}
	if size := p.Metric(nearBytes); size > maxSize || size < maxSize/4 {
		t.Errorf("the near cache holds %v bytes of %d", size, maxSize)
	}
}

func TestNearCacheLeavesMissesToTheLease(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		var proxies [2]*testbed.Proxy
		for i := range proxies {
			proxies[i] = s.proxy(longNearCache, pinnedK, longLease)
			c := s.dial(proxies[i].Addr("main"))
			c.set("k", "v")
			awaitNearHit(proxies[i], c)
			c.delete("k")
		}
		missTogether(t, s, 1, proxies[0], proxies[1])
	})
}

// Readers keep fills in flight around every write, while the key turns hot and
// cools and the near cache itself comes and goes.
func TestNearCacheNeverUndoesAWriteWhilePlansChange(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		p := s.proxy(longNearCache, pinnedK)
		var clients []valueClient
		for range 4 {
			clients = append(clients, s.dial(p.Addr("main")))
		}
		written := 0
		writeAndRead := func() {
			for range 20 {
				written++
				writer := written % len(clients)
				for i, c := range clients {
					if i != writer {
						for range 8 {
							c.ask("k")
						}
					}
				}
				clients[writer].set("k", strconv.Itoa(written))
				for i, c := range clients {
					if i != writer {
						for range 8 {
							c.answer()
						}
					}
					c.want("k", strconv.Itoa(written))
				}
			}
		}
		for range 2 {
			for _, settings := range [][]string{{longNearCache}, {longNearCache, pinnedK}, {pinnedK}, {longNearCache, pinnedK}} {
				before := p.Status().RoutingRevision
				p.WriteRouting(testbed.Routing(s.pool.With(settings...)))
				p.Signal(syscall.SIGHUP)
				testbed.Eventually(t, "the new plan", func() bool {
					writeAndRead()
					return p.Status().RoutingRevision != before
				})
				if len(settings) == 2 {
					awaitNearHit(p, clients[0])
				}
				writeAndRead()
			}
		}
	})
}

func TestNearCacheAndLeaseAboveCopies(t *testing.T) {
	forEachValueStore(t, func(t *testing.T, s valueStore) {
		for range 2 {
			s.pool.Servers = append(s.pool.Servers, testbed.Cache(t, protocol.Name(s.pool.Protocol)).Addr)
		}
		etcd := testbed.Etcd(t)
		etcd.PutRouting(testbed.Routing(s.pool.With("near_cache: {ttl: 20ms}", pinnedK, longLease)))
		config := testbed.ProxyConfig{Etcd: etcd.Addr, Listeners: []testbed.Listener{{Protocol: s.pool.Protocol, Pool: "main"}}}
		a, b := testbed.StartProxy(t, config), testbed.StartProxy(t, config)
		c := s.dial(a.Addr("main"))
		c.set("k", "v")
		testbed.Eventually(t, "reads from a copy and from memory", func() bool {
			for range 20 {
				c.want("k", "v")
			}
			return a.Metric("cacheproxy_hotkey_copy_hits_total") > 0 && a.Metric(nearHits) > 0
		})
		c.delete("k")
		missTogether(t, s, 1, a, b)
	})
}
