package e2e

import (
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A zoneBed is a replicated pool, main, and a proxy in each of the zones a and b.
// A server's name is its zone and a number.
type zoneBed struct {
	*testing.T
	etcd     *testbed.EtcdServer
	servers  map[string]*testbed.Server
	proxies  []*testbed.Proxy
	document string
	pool     *routing.Pool
}

var twoZones = []string{"a1", "a2", "b1", "b2"}

func newZoneBed(t *testing.T, factor int, names []string, settings ...string) *zoneBed {
	return newLeasedZoneBed(t, neverExpires, factor, names, settings...)
}

func newLeasedZoneBed(t *testing.T, lease string, factor int, names []string, settings ...string) *zoneBed {
	t.Parallel()
	b := &zoneBed{T: t, etcd: testbed.Etcd(t), servers: map[string]*testbed.Server{}}
	revision := b.put(factor, names, settings...)
	for _, zone := range []string{"a", "b"} {
		b.proxies = append(b.proxies, testbed.StartProxy(t, testbed.ProxyConfig{
			Etcd: b.etcd.Addr, EtcdExtra: lease, Extra: "zone: " + zone, Threads: 1,
			Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main", Extra: "allow: [flush]"}},
		}))
	}
	b.await(revision)
	return b
}

// newLoneZoneBed has factor 2 and one proxy, in zone b, on a routing file. It takes the servers that
// are not ordinary.
func newLoneZoneBed(t *testing.T, servers map[string]*testbed.Server, names []string, settings ...string) *zoneBed {
	b := &zoneBed{T: t, servers: map[string]*testbed.Server{}}
	maps.Copy(b.servers, servers)
	b.proxies = append(b.proxies, testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: b.describe(2, names, settings...), Extra: "zone: b", Threads: 1,
		Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main", Extra: "allow: [flush]"}},
	}))
	b.awaitShort(false)
	return b
}

// describe starts the servers that are not running yet, and makes the document the bed's.
func (b *zoneBed) describe(factor int, names []string, settings ...string) string {
	lines := append([]string{"pools:\n  main:", "protocol: memcached", fmt.Sprintf("replication: {factor: %d}", factor)}, settings...)
	lines = append(lines, "servers:")
	for _, name := range names {
		if b.servers[name] == nil {
			b.servers[name] = testbed.Memcached(b)
		}
		lines = append(lines, fmt.Sprintf("- {name: %s, address: %q, zone: %s}", name, b.servers[name].Addr, name[:1]))
	}
	b.document = strings.Join(lines, "\n    ") + "\n"
	table, err := routing.Parse([]byte(b.document))
	if err != nil {
		b.Fatal(err)
	}
	b.pool = table.Pools[0]
	return b.document
}

func (b *zoneBed) put(factor int, names []string, settings ...string) (revision int64) {
	return b.etcd.PutRouting(b.describe(factor, names, settings...))
}

func (b *zoneBed) await(revision int64) {
	b.Helper()
	for _, p := range b.proxies {
		p.AwaitRevision(revision)
	}
}

func (b *zoneBed) dial(proxy int) *testbed.MemcachedConn {
	return testbed.DialMemcached(b, b.proxies[proxy].Addr("main"))
}

func (b *zoneBed) direct(server string) *testbed.MemcachedConn {
	return testbed.DialMemcached(b, b.servers[server].Addr)
}

// holders names a key's servers, its owner first.
func (b *zoneBed) holders(key string) (names []string) {
	for _, i := range b.pool.Holders(nil, []byte(key)) {
		names = append(names, b.pool.Servers[i].Name)
	}
	return names
}

// keyOwnedBy returns the first key with a prefix whose list starts with a server.
func (b *zoneBed) keyOwnedBy(server, prefix string) string {
	for i := 0; ; i++ {
		if key := fmt.Sprint(prefix, i); b.holders(key)[0] == server {
			return key
		}
	}
}

// setAll stores a value under each key, trying again while writes fail.
func (b *zoneBed) setAll(proxy int, keys []string, value string) {
	b.Helper()
	c := b.dial(proxy)
	for _, key := range keys {
		testbed.Eventually(b, "a write of "+key, func() bool {
			return c.Do(fmt.Sprintf("set %s 7 1000 %d", key, len(value)), value) == "STORED"
		})
	}
}

// wantAll requires a value, or a miss for "", of each key through every proxy.
func (b *zoneBed) wantAll(keys []string, value string) {
	b.Helper()
	for proxy := range b.proxies {
		c := b.dial(proxy)
		for _, key := range keys {
			if got, _ := c.Get(key); got != value {
				b.Fatalf("proxy %d read %s, of %v, as %q; want %q", proxy, key, b.holders(key), got, value)
			}
		}
	}
}

// wantStored requires that what setAll stored is on each key's holders, and on no other server.
func (b *zoneBed) wantStored(keys []string, value string) {
	b.Helper()
	for name := range b.servers {
		c := b.direct(name)
		for _, key := range keys {
			reply, ttl := c.Do("mg "+key+" v f t"), 0
			if !strings.Contains(fmt.Sprint(b.holders(key)), name) {
				if reply != "EN" {
					b.Fatalf("%s holds %s, which belongs on %v", name, key, b.holders(key))
				}
			} else if _, err := fmt.Sscanf(reply, fmt.Sprintf("VA %d f7 t%%d\r\n%s", len(value), value), &ttl); err != nil || ttl < 800 || ttl > 1000 {
				b.Fatalf("%s, one of %v, holds %s as %q; want %q with its flags and TTL", name, b.holders(key), key, reply, value)
			}
		}
	}
}

// awaitShort waits until every proxy has some keys short of replicas, or has none.
func (b *zoneBed) awaitShort(short bool) {
	b.Helper()
	for _, p := range b.proxies {
		testbed.Eventually(b, fmt.Sprint("keys to be short of replicas: ", short), func() bool {
			return p.Metric("cacheproxy_replica_short_keys_ratio") > 0 == short && p.Status().Settled
		})
	}
}

// startLoad reads and changes keys through every proxy. verify requires that no read
// was stale, missed a key that was there, or failed.
func (b *zoneBed) startLoad(keys []string) (verify func()) {
	load := history.NewLoad(b, protocol.Memcached, 1)
	for _, p := range b.proxies {
		load.Start(history.Traffic{Keys: keys, Readers: 1, Writers: 1, ReadPause: 20 * time.Millisecond, WritePause: 20 * time.Millisecond}, p.Addr("main"))
	}
	testbed.Eventually(b, "some traffic", func() bool { return load.Len() > 10*len(keys) })
	return func() {
		b.Helper()
		load.Verify()
		for _, op := range load.Finish() {
			if op.Kind == history.Read && op.Failed {
				b.Fatalf("a read failed: %v", &op)
			}
		}
	}
}
