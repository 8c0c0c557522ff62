package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// No feature knows of the binary protocol. These show that each applies to it all the same.

// changeByToken takes a key through every write that honours a token, reading it in
// between, and leaves it as "14".
func changeByToken(c *testbed.BinaryConn, key string, read func(want string) (token uint64)) {
	stale := c.Set(key, "0")
	token := c.Want(testbed.StatusOK, testbed.Store(testbed.OpSet, key, "1", 0, 0).WithCAS(stale)).CAS
	c.Want(testbed.StatusOK, testbed.Packet{Opcode: testbed.OpAppend, Key: key, Value: "2", CAS: token})
	c.Want(testbed.StatusExists, testbed.Packet{Opcode: testbed.OpDelete, Key: key, CAS: stale})
	token = c.Want(testbed.StatusOK, testbed.Count(testbed.OpIncrement, key, 1, 0, 0).WithCAS(read("12"))).CAS
	c.Want(testbed.StatusOK, testbed.Packet{Opcode: testbed.OpDelete, Key: key, CAS: token})
	read("")
	c.Want(testbed.StatusOK, testbed.Count(testbed.OpDecrement, key, 1, 14, 0))
	read("14")
}

func readerOf(t *testing.T, c *testbed.BinaryConn, key string) func(string) uint64 {
	return func(want string) uint64 {
		get := testbed.Packet{Opcode: testbed.OpGetKQ, Key: key}
		hits := c.Burst(get, get)
		if c.WantValue(key, want); want == "" && len(hits) == 0 {
			return 0
		}
		if len(hits) != 2 || hits[0].Key != key || hits[0].Value != want || hits[1].Value != want {
			t.Fatalf("a burst read %q as %v, want %q", key, hits, want)
		}
		return hits[1].CAS
	}
}

func TestBinaryHotKeysAreNeverStale(t *testing.T) {
	for name, cache := range hotKeyCaches {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached, cache.settings(fmt.Sprintf("k, %q", binaryKey))...)
			c := testbed.DialBinary(t, p.proxy.Addr("main"))
			for _, key := range []string{"k", binaryKey} {
				cached := func(want string) (token uint64) {
					untilCounted(p.proxy, cache.hits, func() { token = c.WantValue(key, want) })
					return token
				}
				cached("")
				changeByToken(c, key, cached)
			}
		})
	}
}

func TestBinaryKeysAreReplicated(t *testing.T) {
	b := newZoneBed(t, 2, []string{"a1", "b1"})
	near, far := testbed.DialBinary(t, b.proxies[0].Addr("main")), testbed.DialBinary(t, b.proxies[1].Addr("main"))
	for _, key := range []string{b.keyOwnedBy("a1", "k"), b.keyOwnedBy("b1", "k"), binaryKey, longOddKey} {
		changeByToken(near, key, readerOf(t, far, key))
		changeByToken(far, key, readerOf(t, near, key))
		if key != longOddKey {
			for _, server := range b.servers {
				testbed.DialBinary(t, server.Addr).WantValue(key, "14")
			}
		}
	}
}

func TestBinaryLeasesAndJitter(t *testing.T) {
	t.Parallel()
	proxy := proxyOver(t, testbed.MemcachedPool("main", testbed.Memcached(t).Addr).With("stampede: {lease: 10s, ttl_jitter: 50%}"))
	first, second := testbed.DialBinary(t, proxy.Addr("main")), testbed.DialBinary(t, proxy.Addr("main"))
	first.WantValue("k", "")
	second.Send(testbed.Packets(testbed.Packet{Opcode: testbed.OpGet, Key: "k"}))
	proxy.AwaitMetric(1, "cacheproxy_stampede_waiting")
	first.Set("k", "v")
	if got := second.Response(); got.Value != "v" {
		t.Errorf("the reader that waited got %v", got)
	}

	text := testbed.DialMemcached(t, proxy.Addr("main"))
	for _, key := range []string{"k", binaryKey} {
		first.Want(testbed.StatusOK, testbed.Store(testbed.OpSet, key, "v", 0, 2_000_000))
		if ttl := ttlOf(t, text, key); ttl < 999_000 || ttl > 2_000_000 {
			t.Errorf("%q lives for %d s", key, ttl)
		}
	}
	first.Want(testbed.StatusOK, testbed.Store(testbed.OpAdd, "lock", "v", 0, 2_000_000))
	wantMeta(t, text, "HD", "ms meta 1 T2000000 P", "v")
	proxy.AwaitMetric(2, "cacheproxy_stampede_jittered_total")
}

// The servers here ask for a login, so that every kind of connection has to give it: the
// event loops', the probes, the cleanup after an outage, and a reshard's sweep.
func TestBinaryThroughAnOutageAndAReshardOfGuardedServers(t *testing.T) {
	t.Parallel()
	auth, start := guardedMemcached(t)
	p := startOpenPool(t, testbed.MemcachedPool, start, auth, "timeout: 2s", "failover: {to: next, ttl: 100s}")
	c := testbed.DialBinary(t, p.proxy.Addr("main"))
	keys := slices.Concat(reshardKeys("k", 30), reshardKeys(binaryKey, 30), reshardKeys(longOddKey[:240], 30))
	for _, key := range keys {
		c.Set(key, "old")
	}
	awaitState := func(state string) { p.proxy.AwaitMetric(1, "cacheproxy_server_state", "server=s0", "state="+state) }

	p.servers[0].Pause()
	awaitState("diverted")
	for _, key := range keys {
		changeByToken(c, key, readerOf(t, c, key))
	}
	p.servers[0].Resume()
	awaitState("up")
	cleared := 0
	for _, key := range keys {
		switch got := c.Do(testbed.Packet{Opcode: testbed.OpGet, Key: key}); {
		case got.Status == testbed.StatusNotFound:
			cleared++
		case got.Value != "14":
			t.Fatalf("after the outage %q reads as %v", key, got)
		}
		c.Set(key, "moved")
	}

	added := start(t)
	p.pool.Servers = append(p.pool.Servers, added.Addr)
	p.proxy.SetRouting(testbed.Routing(p.pool))
	for _, key := range keys {
		c.WantValue(key, "moved")
	}
	if moved := p.proxy.Metric("cacheproxy_reshard_keys_moved_total"); cleared == 0 || moved == 0 {
		t.Errorf("%d keys were cleared, and %v moved", cleared, moved)
	}
}

func TestBinaryTokensDuringAReshard(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached)
	c, keys := testbed.DialBinary(t, p.proxy.Addr("main")), slices.Concat(reshardKeys("k", 150), reshardKeys(binaryKey, 150))
	for _, key := range keys {
		c.Set(key, "14")
	}
	finish := p.beginHeldReshard()
	for _, key := range keys[130:170] {
		changeByToken(c, key, readerOf(t, c, key))
	}
	finish()
	for _, key := range keys {
		c.WantValue(key, "14")
	}
}

func TestBinaryFence(t *testing.T) {
	t.Parallel()
	proxy := proxyOver(t, testbed.MemcachedPool("main", testbed.Memcached(t).Addr, testbed.Memcached(t).Addr).With("stampede: {fence: 10s}"))
	reader, writer := testbed.DialBinary(t, proxy.Addr("main")), testbed.DialBinary(t, proxy.Addr("main"))
	single, burst := []string{"k", binaryKey, longOddKey}, reshardKeys("burst", 4)
	for _, key := range single {
		reader.WantValue(key, "")
	}
	var gets []testbed.Packet
	for _, key := range burst {
		gets = append(gets, testbed.Packet{Opcode: testbed.OpGetKQ, Key: key})
	}
	if hits := reader.Burst(gets...); len(hits) > 0 {
		t.Fatalf("got %v", hits)
	}
	for _, key := range slices.Concat(single, burst) {
		writer.Want(testbed.StatusNotFound, testbed.Packet{Opcode: testbed.OpDelete, Key: key})
		reader.Want(testbed.StatusOK, testbed.Store(testbed.OpSet, key, "old", 7, 1000))
		reader.WantValue(key, "")
		reader.Set(key, "new")
		reader.WantValue(key, "new")
	}
}

func TestBinaryNamespaces(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached, `namespaces: [{pattern: "user:*:", max_ttl: 1h}]`)
	c, text := testbed.DialBinary(t, p.proxy.Addr("main")), testbed.DialMemcached(t, p.proxy.Addr("main"))
	keys := []string{"user:1:k", "user:1:" + binaryKey, "user:1:" + longOddKey[:240], "user:1:" + strings.Repeat("k", 243)}
	for _, key := range append(keys, "user:2:k") {
		changeByToken(c, key, readerOf(t, c, key))
	}
	wantMeta(t, text, "VALUE user:1:k 0 2\r\n14\r\nEND", "get user:1:k")
	c.Want(testbed.StatusOK, testbed.Packet{Opcode: testbed.OpDelete, Key: "user:1:"})
	for _, key := range keys {
		readerOf(t, c, key)("")
	}

	// A stored name is refused, and the rest of its burst is not.
	stored := "user:2:k~cacheproxy:7QX2MB4KD6ZPAAAA"
	got := c.Burst(testbed.Packet{Opcode: testbed.OpGetQ, Key: stored}, testbed.Packet{Opcode: testbed.OpGetQ, Key: "user:2:k"})
	if len(got) != 2 || got[0].Status != testbed.StatusInvalid || got[1].Value != "14" {
		t.Errorf("got %v", got)
	}
}
