package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A keyClient reads and writes one key in either protocol.
type keyClient struct {
	get func(key string) string
	// set returns the error reply, or nothing.
	set func(key, value string) string
}

func dialKeyClient(t *testing.T, name protocol.Name, addr string) keyClient {
	if name == protocol.Redis {
		c := testbed.DialRedis(t, addr)
		return keyClient{
			func(key string) string { return c.Do("GET", key).String() },
			func(key, value string) string { return strings.TrimPrefix(c.Do("SET", key, value).String(), "OK") },
		}
	}
	c := testbed.DialMemcached(t, addr)
	return keyClient{
		func(key string) string { value, _ := c.Get(key); return value },
		func(key, value string) string {
			return strings.TrimPrefix(c.Do(fmt.Sprintf("set %s 0 0 %d", key, len(value)), value), "STORED")
		},
	}
}

// A stuckBed has the key k on one server, and its copy behind a relay on the other.
type stuckBed struct {
	*testing.T
	name  protocol.Name
	pool  testbed.Pool
	relay *testbed.Relay
	cold  string // a key of the copy's server
}

func eachStuckBed(t *testing.T, test func(b *stuckBed)) {
	t.Parallel()
	for _, name := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			b := &stuckBed{T: t, name: name, pool: testbed.Pool{Name: "main", Protocol: string(name)}}
			b.pool.Servers = []string{testbed.Cache(t, name).Addr, testbed.Cache(t, name).Addr}
			table, err := routing.Parse([]byte(testbed.Routing(b.pool)))
			if err != nil {
				t.Fatal(err)
			}
			place := func(key string) int { return table.Pools[0].Place([]byte(key)) }
			other := 1 - place("k")
			for i := 0; b.cold == "" || place(b.cold) != other; i++ {
				b.cold = fmt.Sprint("cold", i)
			}
			b.relay = testbed.StartRelay(t, b.pool.Servers[other])
			b.pool.Servers[other] = b.relay.Addr
			test(b)
		})
	}
}

func (b *stuckBed) routing(copyTTL string, settings ...string) string {
	return testbed.Routing(b.pool.With(settings...).With("hot_keys: {mode: copy, pinned: [k], copy_ttl: " + copyTTL + "}"))
}

func (b *stuckBed) join(etcd *testbed.EtcdServer) *testbed.Proxy {
	return testbed.StartProxy(b, testbed.ProxyConfig{
		Etcd: etcd.Addr, EtcdExtra: neverExpires, Listeners: []testbed.Listener{{Protocol: string(b.name), Pool: "main"}},
	})
}

func (b *stuckBed) dial(p *testbed.Proxy) keyClient {
	return dialKeyClient(b.T, b.name, p.Addr("main"))
}

func (c keyClient) mustSet(t *testing.T, value string) {
	t.Helper()
	if failure := c.set("k", value); failure != "" {
		t.Fatalf("setting %s: %s", "k", failure)
	}
}

// mustSpread reads k until copies have answered.
func (c keyClient) mustSpread(t *testing.T, p *testbed.Proxy, want string) {
	t.Helper()
	untilCounted(p, copyHitsMetric, func() {
		if got := c.get("k"); got != want {
			t.Fatalf("k is %q, want %q", got, want)
		}
	})
}

// The timeout is longer than a client waits, so the write must not sit it out; nor
// may it wait for the request that hangs on the same server.
func TestAWriteOutlastsTheServerOfACopy(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		document, etcd := b.routing("10m", "timeout: 10m"), testbed.Etcd(b)
		etcd.PutRouting(document)
		writer, reader := b.join(etcd), b.join(etcd)
		for round, fault := range []func(){b.relay.Stall, b.relay.Cut} {
			w, r, old, fresh := b.dial(writer), b.dial(reader), fmt.Sprint("old", round), fmt.Sprint("new", round)
			w.mustSet(b.T, old)
			r.mustSpread(b.T, reader, old)
			fault()
			for _, p := range []*testbed.Proxy{writer, reader} {
				testbed.Dial(b, p.Addr("main")).Send("get " + b.cold + "\r\n")
			}
			w.mustSet(b.T, fresh)
			if _, keys := reader.Get("/v1/hotkeys"); !strings.Contains(strings.ReplaceAll(keys, " ", ""), `"copies":0`) {
				b.Errorf("the write was acknowledged while the hot keys are %s", keys)
			}
			b.relay.Heal()
			r.mustSpread(b.T, reader, fresh) // once the server has a copy again
		}
	})
}

func TestAWriteOutlastsTheServerOfACopyOnARoutingFile(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		p := testbed.StartProxy(b, testbed.ProxyConfig{Routing: b.routing("10m", "timeout: 10m")})
		c := b.dial(p)
		c.mustSet(b.T, "old")
		c.mustSpread(b.T, p, "old")
		b.relay.BlackHole()
		c.mustSet(b.T, "new")
		b.relay.Heal()
		for range 20 {
			if got := b.dial(p).get("k"); got != "new" {
				b.Fatalf("k is %q", got)
			}
		}
	})
}

func TestWritesResumeWithNeitherEtcdNorTheServerOfACopy(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		etcd := testbed.Etcd(b)
		etcd.PutRouting(b.routing("1500ms", "timeout: 500ms"))
		p := b.join(etcd)
		c := b.dial(p)
		c.mustSet(b.T, "old")
		c.mustSpread(b.T, p, "old")
		etcd.Signal(os.Kill)
		b.relay.Cut()
		cut := time.Now()
		if failure := c.set("k", "doubtful"); !strings.Contains(failure, "neither cleared nor retired") {
			b.Fatalf("the first write drew %q", failure)
		}
		if failure := c.set("k", "unsent"); !strings.Contains(failure, "was not sent") || c.get("k") != "doubtful" {
			b.Fatalf("the second write drew %q, and k is %q", failure, c.get("k"))
		}
		testbed.Eventually(b, "a write to succeed", func() bool { return c.set("k", "new") == "" })
		if waited := time.Since(cut); waited < 4*time.Second {
			b.Errorf("a write succeeded after %v, when the copy could still be there", waited)
		}
		b.relay.Heal()
		for range 20 {
			if got := b.dial(p).get("k"); got != "new" {
				b.Fatalf("k is %q", got)
			}
		}
	})
}

func TestAWriteThroughAnotherPoolClearsAHotKey(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		hot := b.pool.With("hot_keys: {mode: copy, pinned: [k], copy_ttl: 10m}")
		near, other := b.pool.With("hot_keys: {mode: detect, pinned: [k]}", "near_cache: {ttl: 10m}"), b.pool.With("timeout: 1m")
		near.Name, other.Name = "near", "other"
		p := testbed.StartProxy(b, testbed.ProxyConfig{Routing: testbed.Routing(hot, near, other)})
		c, cached := b.dial(p), dialKeyClient(b.T, b.name, p.Addr("near"))
		for _, via := range []string{"main", "other", "near", "main"} {
			dialKeyClient(b.T, b.name, p.Addr(via)).mustSet(b.T, via)
			c.mustSpread(b.T, p, via)
			untilCounted(p, "cacheproxy_near_cache_hits_total", func() {
				if got := cached.get("k"); got != via {
					b.Fatalf("the near cache has %q, want %q", got, via)
				}
			})
		}
	})
}

func TestRenamingThePoolOfAHotKey(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		front := func(to string) string {
			entry, inner := b.pool.With("prefixes: {k: "+to+"}"), b.pool.With("hot_keys: {mode: copy, pinned: [k], copy_ttl: 10m}")
			inner.Name = to
			return testbed.Routing(entry, inner)
		}
		p := testbed.StartProxy(b, testbed.ProxyConfig{Routing: front("one"), Listeners: []testbed.Listener{{Protocol: string(b.name), Pool: "main"}}})
		c := b.dial(p)
		for i, name := range []string{"two", "one", "two"} {
			c.mustSet(b.T, "before")
			c.mustSpread(b.T, p, "before")
			p.SetRouting(front(name))
			c.mustSet(b.T, fmt.Sprint(i))
			c.mustSpread(b.T, p, fmt.Sprint(i))
		}
	})
}

func TestScriptsClearTheHotKeysThatTheyDoNotDeclare(t *testing.T) {
	const byTag, byName = "return redis.call('SET', KEYS[1] .. 'state', ARGV[1])", "return redis.call('SET', '{q}:state', ARGV[1])"
	for hits, settings := range map[string][]string{copyHitsMetric: nil, "cacheproxy_near_cache_hits_total": {"near_cache: {ttl: 10m}"}} {
		t.Run(hits, func(t *testing.T) {
			p := startCopiedPool(t, protocol.Redis, `"{q}:state"`, settings...)
			c := p.redis()
			digest := c.Do("SCRIPT", "LOAD", byTag).String()
			c.Want("lib", "FUNCTION", "LOAD", "#!lua name=lib\nredis.register_function('put', function(KEYS, ARGV) "+byTag+" end)")
			want := "(nil)"
			for i, commands := range [][][]string{
				{{"EVAL", byTag, "1", "{q}:", "?"}},
				{{"EVALSHA", digest, "1", "{q}:", "?"}},
				{{"FCALL", "put", "1", "{q}:", "?"}},
				{{"MULTI"}, {"EVAL", byTag, "1", "{q}:", "?"}, {"SET", "{q}:other", "x"}, {"EXEC"}},
				{{"WATCH", "{q}:other"}, {"MULTI"}, {"FCALL", "put", "1", "{q}:", "?"}, {"EXEC"}},
				{{"MULTI"}, {"GET", p.neighbour("{q}:state")}, {"EVAL", byName, "0", "?"}, {"EXEC"}},
				slices.Repeat([][]string{{"EVAL", byName, "0", "?"}}, 60), // each on any server
			} {
				untilCounted(p.proxy, hits, func() { c.Want(want, "GET", "{q}:state") })
				// In one pipeline, so that neither read may change places with the script.
				read, value := testbed.Command("GET", "{q}:state"), fmt.Sprint("value", i)
				wire := read
				for _, words := range commands {
					wire += testbed.Command(words...)
				}
				c.Send(strings.ReplaceAll(wire, "$1\r\n?", "$6\r\n"+value) + read)
				before := c.Reply().String()
				for range commands {
					if reply := c.Reply(); reply.IsError() {
						t.Fatalf("%v: %s", commands, reply)
					}
				}
				if after := c.Reply().String(); before != want || after != value {
					t.Fatalf("%v: read %q and then %q, want %q and %q", commands[0], before, after, want, value)
				}
				want = value
			}
		})
	}
}

// neighbour returns a key that has the same server as another, and no hash tag.
func (p *copiedPool) neighbour(key string) string {
	table, err := routing.Parse([]byte(testbed.Routing(testbed.RedisPool("main", "a:1", "b:1", "c:1"))))
	if err != nil {
		p.Fatal(err)
	}
	for i := 0; ; i++ {
		if name := fmt.Sprint("plain", i); table.Pools[0].Place([]byte(name)) == table.Pools[0].Place([]byte(key)) {
			return name
		}
	}
}

func TestEveryOtherWriterClearsRedisCopies(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, `"{a}hot"`)
	c := p.redis()
	for _, step := range []struct{ writes, want string }{
		{"RPUSH {a}from 3 1 2; SORT {a}from STORE {a}hot", "[1 2 3]"},
		{"BLPOP {a}hot 0", "[2 3]"},
		{"BLMOVE {a}from {a}hot LEFT LEFT 0", "[3 2 3]"},
		{"MULTI; LPOP {a}hot; EXEC", "[2 3]"},
		{"COPY {a}from {a}hot REPLACE", "[1 2]"},
		{"RENAME {a}hot {a}gone", "[]"},
	} {
		for write := range strings.SplitSeq(step.writes, ";") {
			if reply := c.Do(strings.Fields(write)...); reply.IsError() {
				t.Fatalf("%s: %s", write, reply)
			}
		}
		p.spreadRedis(c, step.want, "LRANGE {a}hot 0 -1")
	}
}

func TestEveryOtherWriterClearsMemcachedCopies(t *testing.T) {
	p := startCopiedPool(t, protocol.Memcached, "k")
	c := dialKeyClient(t, protocol.Memcached, p.proxy.Addr("main"))
	writer := testbed.DialMemcached(t, p.proxy.Addr("main"))
	for _, step := range []struct{ write, want string }{
		{"set k 0 0 1 noreply\r\n1", "1"},
		{"incr k 1 noreply", "2"},
		{"ma k q", "3"},
		{"ms k 1 q MA\r\n0", "30"},
		{"ms aw== 1 b q\r\n5", "5"},
		{"md k q", ""},
	} {
		writer.Send(step.write + "\r\nmn\r\n")
		for line := ""; line != "MN"; {
			line = writer.Line()
		}
		c.mustSpread(t, p.proxy, step.want)
	}
}

// While the owner is slow, a placeholder stands on the copy. A reader that meets it,
// or a lease, must get what the owner has.
func TestNoClientSeesAPlaceholder(t *testing.T) {
	eachStuckBed(t, func(b *stuckBed) {
		owner := 1 - slices.Index(b.pool.Servers, b.relay.Addr)
		slow := testbed.StartRelay(b, b.pool.Servers[owner])
		b.pool.Servers[owner] = slow.Addr
		p := testbed.StartProxy(b, testbed.ProxyConfig{Routing: b.routing("100ms", "stampede: {lease: 20ms}"), Threads: 4})
		slow.Delay(2 * time.Millisecond)
		request, miss := "get k\r\n", "END"
		if b.name == protocol.Redis {
			request, miss = testbed.Command("GET", "k"), "$-1"
		}
		var readers []*testbed.Conn
		for range 8 {
			readers = append(readers, testbed.Dial(b, p.Addr("main")))
		}
		p.UntilGrown(copyFillsMetric, 3, func() {
			for _, r := range readers {
				r.Send(request)
			}
			for _, r := range readers {
				if got := r.Line(); got != miss {
					b.Fatalf("a key that was never set reads as %q", got)
				}
			}
		})
		if b.name == protocol.Redis {
			c := testbed.DialRedis(b, p.Addr("main"))
			c.Want("0", "DBSIZE")
			c.Want("(nil)", "RANDOMKEY")
		}
	})
}
