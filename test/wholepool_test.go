package e2e

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// openPool is a proxy over three servers. Its first listener allows flushes and
// KEYS, and the one at closed does not.
type openPool struct {
	*testing.T
	proxy   *testbed.Proxy
	pool    testbed.Pool
	servers []*testbed.Server
	closed  string
}

func startOpenPool(t *testing.T, describe func(string, ...string) testbed.Pool,
	start func(testing.TB, ...string) *testbed.Server, settings ...string,
) *openPool {
	p := &openPool{T: t, servers: []*testbed.Server{start(t), start(t), start(t)}, closed: testbed.FreeAddr(t)}
	p.pool = describe("main", p.servers[0].Addr, p.servers[1].Addr, p.servers[2].Addr).With(settings...)
	p.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(p.pool), Threads: 1, Listeners: []testbed.Listener{
		{Protocol: p.pool.Protocol, Pool: "main", Extra: "allow: [flush, keys]"},
		{Protocol: p.pool.Protocol, Pool: "main", Addr: p.closed},
	}})
	return p
}

// untilCounted repeats a read until a metric has grown by a few.
func untilCounted(p *testbed.Proxy, metric string, read func()) {
	p.UntilGrown(metric, 5, func() {
		for range 30 {
			read()
		}
	})
}

// beginHeldReshard adds a server, and returns once a key has moved. Part of the
// sweep is held up until finish is called.
func (p *openPool) beginHeldReshard() (finish func()) {
	p.Helper()
	revision, added := p.proxy.Status().RoutingRevision+1, testbed.Cache(p, protocol.Name(p.pool.Protocol)).Addr
	var release func()
	if p.pool.Protocol == string(protocol.Redis) {
		added, release = holdRounds(p.T, added)
	} else {
		added, release = holdLaterFills(p.T, added)
	}
	p.pool.Servers = append(p.pool.Servers, added)
	p.proxy.WriteRouting(testbed.Routing(p.pool.With("reshard: move")))
	testbed.Eventually(p, "keys to move", func() bool { return p.proxy.Metric("cacheproxy_reshard_keys_moved_total") > 0 })
	return func() {
		p.Helper()
		if p.proxy.Status().Settled {
			p.Fatal("the reshard was not held open")
		}
		release()
		p.proxy.AwaitRevision(revision)
	}
}

// holdRounds relays to a Redis, and lets no round of catching up end until release.
func holdRounds(t *testing.T, server string) (addr string, release func()) {
	check := []byte(testbed.Command("GET", protocol.ReservedPrefix+"move:fence") + testbed.Command("INFO"))
	held, release := context.WithCancel(t.Context())
	return testbed.Rewrite(t, server, func(piece []byte) []byte {
		if bytes.HasPrefix(piece, check) { // a mark follows
			<-held.Done()
		}
		return piece
	}), release
}

// holdLaterFills relays to a memcached, and lets only a sweep's first batch of
// placeholders pass until release. A source that hid its keys would be rejected.
func holdLaterFills(t *testing.T, server string) (addr string, release func()) {
	const placeholder = " c u N" // a client's write puts one at a time
	held, release := context.WithCancel(t.Context())
	var batches atomic.Int64
	return testbed.Rewrite(t, server, func(piece []byte) []byte {
		isProbe := bytes.Contains(piece, []byte(protocol.ReservedPrefix))
		if !isProbe && bytes.Count(piece, []byte(placeholder)) > 1 && batches.Add(1) > 1 {
			<-held.Done()
		}
		return piece
	}), release
}

// A hotKeyCache keeps a pinned key's value for so long that a stale one would be seen.
type hotKeyCache struct {
	hits     string
	settings func(pinned string) []string
}

var hotKeyCaches = map[string]hotKeyCache{
	"copies": {copyHitsMetric, func(pinned string) []string {
		return []string{"hot_keys: {mode: copy, copy_ttl: 10m, pinned: [" + pinned + "]}"}
	}},
	"near cache": {"cacheproxy_near_cache_hits_total", func(pinned string) []string {
		return []string{"hot_keys: {mode: detect, pinned: [" + pinned + "]}", "near_cache: {ttl: 10m}"}
	}},
}

func wantPrefix(t *testing.T, got, prefix string) {
	t.Helper()
	if !strings.HasPrefix(got, prefix) {
		t.Fatalf("got %q, want %q...", got, prefix)
	}
}

func sortedNames(items []testbed.Reply) (names []string) {
	for _, item := range items {
		names = append(names, item.Text)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func scanWholePool(c *testbed.RedisConn, cursor string, options ...string) []string {
	var found []testbed.Reply
	for {
		page := c.Do(append([]string{"SCAN", cursor}, options...)...).Items
		if cursor, found = page[0].Text, append(found, page[1].Items...); cursor == "0" {
			return sortedNames(found)
		}
	}
}

func TestWholePoolListingsHideReservedKeys(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.RedisPool, testbed.Redis, hotKeyCaches["copies"].settings("hot")...)
	c := testbed.DialRedis(t, p.proxy.Addr("main"))
	untilCounted(p.proxy, copyHitsMetric, func() { c.Want("(nil)", "GET", "hot") })
	c.Want("0", "DBSIZE")
	c.Want("(nil)", "RANDOMKEY")
	c.Want("[]", "KEYS", "*")
	c.Want("1", "SADD", "set", "m")
	for range 10 {
		c.Want("set", "RANDOMKEY")
	}

	keys := []string{"set"}
	for _, size := range []int{100, 9000} { // DBSIZE counts a large server in another way
		mset := []string{"MSET"}
		for len(keys) < size {
			keys = append(keys, fmt.Sprint("key:", len(keys)))
			mset = append(mset, keys[len(keys)-1], "v")
		}
		c.Want("OK", mset...)
		c.Want(fmt.Sprint(size), "DBSIZE")
		want := slices.Sorted(slices.Values(keys))
		if got := scanWholePool(c, "0", "COUNT", fmt.Sprint(size/10)); !slices.Equal(got, want) {
			t.Errorf("SCAN gave %d keys of %d: %.20q", len(got), size, got[:min(len(got), 5)])
		}
		if got := sortedNames(c.Do("KEYS", "*").Items); !slices.Equal(got, want) {
			t.Errorf("KEYS gave %d keys of %d", len(got), size)
		}
	}
	if got := scanWholePool(c, "0", "COUNT", "1000", "TYPE", "set"); !slices.Equal(got, []string{"set"}) {
		t.Errorf("SCAN by type gave %q", got)
	}
	c.Want("[]", "KEYS", protocol.ReservedPrefix+"*")
	requireErrorReply(t, c.Do("SCAN", "x"), "invalid cursor")
	requireErrorReply(t, c.Do("SCAN", "0", "COUNT"), "syntax")

	closed := testbed.DialRedis(t, p.closed)
	requireErrorReply(t, closed.Do("KEYS", "*"), "allow: [keys]")
	requireErrorReply(t, closed.Do("FLUSHDB"), "allow: [flush]")
	requireErrorReply(t, closed.Do("FLUSHALL"), "allow: [flush]")
	requireErrorReply(t, c.Do("FLUSHDB", "NOW"), "syntax")
	closed.Want("9000", "DBSIZE")

	// A part of the pool must not pass for all of it.
	p.servers[1].Kill()
	for _, command := range [][]string{{"DBSIZE"}, {"KEYS", "set"}, {"FLUSHDB"}} {
		requireErrorReply(t, c.Do(command...), "s1")
	}
}

func TestRedisFlushIsNeverStale(t *testing.T) {
	for name, cache := range hotKeyCaches {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := startOpenPool(t, testbed.RedisPool, testbed.Redis, cache.settings("hot")...)
			c := testbed.DialRedis(t, p.proxy.Addr("main"))
			other := testbed.DialRedis(t, p.servers[0].Addr)
			other.Want("OK", "SELECT", "1")
			other.Want("OK", "SET", "theirs", "v")
			for _, flush := range []string{"FLUSHDB", "FLUSHALL", "FLUSHDB async"} {
				c.Want("OK", "MSET", "hot", "v", "a", "1", "b", "2", "c", "3")
				untilCounted(p.proxy, cache.hits, func() { c.Want("v", "GET", "hot") })
				c.Want("OK", strings.Fields(flush)...)
				untilCounted(p.proxy, cache.hits, func() { c.Want("(nil)", "GET", "hot") })
				c.Want("0", "DBSIZE")
			}
			other.Want("v", "GET", "theirs")
		})
	}
}

func TestWholePoolCommandsAcrossAReshard(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.RedisPool, testbed.Redis)
	c, keys := testbed.DialRedis(t, p.proxy.Addr("main")), reshardKeys("k", 300)
	for _, key := range keys {
		c.Want("OK", "SET", key, "v")
	}
	page := c.Do("SCAN", "0", "COUNT", "50").Items
	finish := p.beginHeldReshard()
	requireErrorReply(t, c.Do("FLUSHDB"), "reshard")
	c.Want("300", "DBSIZE")
	if got := scanWholePool(c, "0"); len(got) != len(keys) {
		t.Errorf("during the reshard SCAN gave %d keys", len(got))
	}
	finish()

	found := append(scanWholePool(c, page[0].Text), sortedNames(page[1].Items)...)
	for _, key := range keys {
		if !slices.Contains(found, key) {
			t.Fatalf("a scan that began before the reshard skipped %s", key)
		}
	}
	c.Want("300", "DBSIZE")
}

func TestPoolsThatShareAServerCountItOnce(t *testing.T) {
	t.Parallel()
	a, b := testbed.Redis(t).Addr, testbed.Redis(t).Addr
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", a).With(`prefixes: {"cart:": carts}`),
			testbed.RedisPool("carts", a, b),
			testbed.RedisPool("apart", a).With(hotKeyCaches["near cache"].settings("hot")...)),
		Threads: 1,
		Listeners: []testbed.Listener{
			{Protocol: "redis", Pool: "main", Extra: "allow: [flush]"},
			{Protocol: "redis", Pool: "apart"},
		},
	})
	c, apart := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("apart"))
	mset := []string{"MSET"}
	for i := range 2100 {
		mset = append(mset, fmt.Sprint("user:", i), "v", fmt.Sprint("cart:", i), "v")
	}
	c.Want("OK", mset...)
	c.Want("4200", "DBSIZE")
	if got := scanWholePool(c, "0", "COUNT", "1000"); len(got) != 4200 {
		t.Errorf("SCAN gave %d keys", len(got))
	}

	apart.Want("OK", "SET", "hot", "v")
	untilCounted(proxy, hotKeyCaches["near cache"].hits, func() { apart.Want("v", "GET", "hot") })
	c.Want("OK", "FLUSHDB")
	apart.Want("(nil)", "GET", "hot")
}

func TestFlushReachesCachingClients(t *testing.T) {
	t.Parallel()
	p := startOpenPool(t, testbed.RedisPool, testbed.Redis)
	caching := dialVersion(t, p.proxy.Addr("main"), 3)
	wantRawReplies(t, caching.do("CLIENT TRACKING ON", "GET k"), "+OK _")
	testbed.DialRedis(t, p.proxy.Addr("main")).Want("OK", "FLUSHDB")
	caching.Expect(">2\r\n$10\r\ninvalidate\r\n_\r\n")
}
