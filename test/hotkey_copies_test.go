package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	copyHitsMetric    = "cacheproxy_hotkey_copy_hits_total"
	copyFillsMetric   = "cacheproxy_hotkey_copy_fills_total"
	copyFailureMetric = "cacheproxy_hotkey_invalidation_failures_total"
)

// copiedPool is a proxy over three servers, with some keys pinned. Its copies
// last ten minutes, so one that a write left behind would be seen.
type copiedPool struct {
	*testing.T
	proxy   *testbed.Proxy
	servers []*testbed.Server
}

func startCopiedPool(t *testing.T, name protocol.Name, pinned string, settings ...string) *copiedPool {
	t.Parallel()
	p := &copiedPool{T: t}
	pool := testbed.Pool{Name: "main", Protocol: string(name), Settings: settings}
	for range 3 {
		server := testbed.Cache(t, name)
		p.servers, pool.Servers = append(p.servers, server), append(pool.Servers, server.Addr)
	}
	pool = pool.With("hot_keys: {mode: copy, copy_ttl: 10m, pinned: [" + pinned + "]}")
	p.proxy = testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Threads: 1})
	return p
}

// spread repeats a read until copies have answered it a few times.
func (p *copiedPool) spread(read func()) {
	p.Helper()
	untilCounted(p.proxy, copyHitsMetric, read)
}

// neverCopied repeats a read, and requires that no copy is filled or answers.
func (p *copiedPool) neverCopied(read func()) {
	p.Helper()
	uses := func() float64 { return p.proxy.Metric(copyHitsMetric) + p.proxy.Metric(copyFillsMetric) }
	before := uses()
	for range 30 {
		read()
	}
	if after := uses(); after != before {
		p.Errorf("copies were filled or read %v times", after-before)
	}
}

func (p *copiedPool) redis() *testbed.RedisConn { return testbed.DialRedis(p, p.proxy.Addr("main")) }

func (p *copiedPool) spreadRedis(c *testbed.RedisConn, want, command string) {
	p.Helper()
	p.spread(func() { c.Want(want, strings.Fields(command)...) })
}

// redisCopy finds a server that holds a copy, and the copy's name.
func (p *copiedPool) redisCopy() (*testbed.Server, string) {
	p.Helper()
	for _, server := range p.servers {
		names := testbed.DialRedis(p, server.Addr).Do("KEYS", protocol.ReservedPrefix+"copy:*").String()
		if name := strings.Trim(names, "[]"); name != "" {
			return server, name
		}
	}
	p.Fatal("no server holds a copy")
	return nil, ""
}

func TestRedisCopiesFollowEveryKindOfWrite(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "k, h, s, z, l")
	c := p.redis()
	for _, step := range []struct{ write, read, want string }{
		{"DEL k", "GET k", "(nil)"},
		{"SET k 1", "GET k", "1"},
		{"INCR k", "MGET k", "[2]"},
		{"MSET a x k 3 b y k 4", "MGET a k none k b", "[x 4 (nil) 4 y]"},
		{"EVAL return(redis.call('SET',KEYS[1],'5')) 1 k", "GET k", "5"},
		{"EXPIRE k 100000", "STRLEN k", "1"},
		{"DEL a k b", "GET k", "(nil)"},
		{"HSET h f 1 g 2", "HGET h f", "1"},
		{"HSET h f 3", "HGET h g", "2"},
		{"PING", "HGET h f", "3"},
		{"PING", "HMGET h f " + strings.Repeat("n", 100), "[3 (nil)]"},
		{"HDEL h g", "HGETALL h", "[f 3]"},
		{"SADD s m", "SMEMBERS s", "[m]"},
		{"SPOP s", "SMEMBERS s", "[]"},
		{"ZADD z 1 a 2 b", "ZRANGE z 0 -1 WITHSCORES", "[a 1 b 2]"},
		{"ZINCRBY z 5 a", "ZRANGE z 0 -1 WITHSCORES", "[b 2 a 6]"},
		{"RPUSH l a b", "LRANGE l 0 -1", "[a b]"},
		{"LPOP l", "LRANGE l 0 -1", "[b]"},
	} {
		if reply := c.Do(strings.Fields(step.write)...); reply.IsError() {
			t.Fatalf("%s: %s", step.write, reply)
		}
		p.spreadRedis(c, step.want, step.read)
	}

	// One client's mistake is not copied, and leaves other reads of the key spread.
	p.neverCopied(func() { requireErrorReply(t, c.Do("GET", "l"), "WRONGTYPE") })
	p.spreadRedis(c, "[(nil)]", "MGET l")
}

func TestRedisCopiesLeaveOutExpiringAndHugeValues(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "brief, huge, h")
	c := p.redis()
	c.Want("1", "HSET", "h", "f", "v")
	p.spreadRedis(c, "[f v]", "HGETALL h")

	c.Want("OK", "SET", "brief", "v", "EX", "1200") // a second within the bound
	p.neverCopied(func() { c.Want("v", "GET", "brief") })
	huge := strings.Repeat("x", copies.MaxValueSize)
	c.Want("OK", "SET", "huge", huge)
	p.neverCopied(func() { c.Want(huge, "GET", "huge") })

	// Before Redis 7.4 only the whole hash can expire.
	if c.Do("HEXPIRE", "h", "1200", "FIELDS", "1", "f").IsError() {
		c.Want("1", "EXPIRE", "h", "1200")
	}
	p.neverCopied(func() {
		c.Want("[f v]", "HGETALL", "h")
		c.Want("v", "HGET", "h", "f")
	})
}

func TestRedisCopiesAreHiddenAndDispensable(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "k", "timeout: 1s")
	c := p.redis()
	c.Want("OK", "SET", "k", "v")
	p.spreadRedis(c, "v", "GET k")
	server, name := p.redisCopy()
	requireErrorReply(t, c.Do("HGETALL", name), "reserved")

	direct := testbed.DialRedis(t, server.Addr)
	direct.Want("1", "EVAL", "local ttl = redis.call('TTL', KEYS[1]) return ttl > 0 and ttl <= 600", "1", name)
	for _, damage := range [][]string{{"DEL", name}, {"HSET", name, "get", "$5\r\ncut"}} {
		direct.Do(damage...)
		p.spreadRedis(c, "v", "GET k")
	}

	// A hung server costs one read a wait, and has its copy retired by a write.
	server.Pause()
	for range 200 {
		c.Want("v", "GET", "k")
	}
	c.Want("OK", "SET", "k", "new")
	p.proxy.AwaitMetric(1, copyFailureMetric)
	server.Resume()
	for range 200 {
		c.Want("new", "GET", "k")
	}
}

func TestCopiesKeepAPipelineInOrder(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "k")
	c := p.redis()
	p.spreadRedis(c, "(nil)", "GET k")
	const rounds, reads = 100, 5
	c.Send(strings.Repeat(testbed.Command("INCR", "k")+strings.Repeat(testbed.Command("GET", "k"), reads), rounds))
	for i := range rounds * (1 + reads) {
		if got, want := c.Reply().String(), fmt.Sprint(1+i/(1+reads)); got != want {
			t.Fatalf("reply %d is %s, want %s", i, got, want)
		}
	}
	if p.proxy.Metric("cacheproxy_hotkey_coalesced_reads_total") == 0 {
		t.Error("no read was coalesced")
	}
}

func TestMemcachedCopies(t *testing.T) {
	p := startCopiedPool(t, protocol.Memcached, "k, brief, big, huge")
	c := testbed.DialMemcached(t, p.proxy.Addr("main"))
	reading := func(request, want string) func() {
		return func() {
			if got := c.Do(request); got != want {
				t.Fatalf("%s: got %.100q, want %.100q", request, got, want)
			}
		}
	}
	p.spread(reading("get k", "END"))
	c.Do("set k 77 0 1", "1")
	p.spread(reading("get k", "VALUE k 77 1\r\n1\r\nEND"))

	var owner int
	var item string
	for i, server := range p.servers {
		if reply := testbed.DialMemcached(t, server.Addr).Do("gets k"); reply != "END" {
			owner, item = i, reply
		}
	}
	p.spread(reading("gets k", item))
	if got := c.Do("cas k 5 0 0 "+strings.Fields(item)[4], ""); got != "STORED" {
		t.Fatalf("cas with the token from a copy: %s", got)
	}
	c.Set("cold", "c")
	p.spread(reading("get k none cold k", "VALUE k 5 0\r\n\r\nVALUE cold 0 1\r\nc\r\nVALUE k 5 0\r\n\r\nEND"))
	for _, removal := range []string{"delete k", "touch k -1", "gat -1 cold k", "mg k T-1"} {
		c.Set("k", "v")
		p.spread(reading("get k", "VALUE k 0 1\r\nv\r\nEND"))
		c.Do(removal)
		p.spread(reading("get k", "END"))
	}

	c.Do("set brief 0 1200 1", "v")
	p.neverCopied(reading("get brief", "VALUE brief 0 1\r\nv\r\nEND"))
	sized := func(key string, size int) func() {
		value := strings.Repeat("x", size)
		c.Set(key, value)
		return reading("get "+key, fmt.Sprintf("VALUE %s 0 %d\r\n%s\r\nEND", key, size, value))
	}
	p.spread(sized("big", copies.MaxValueSize-50))
	p.neverCopied(sized("huge", copies.MaxValueSize))

	for _, server := range slices.Delete(p.servers, owner, owner+1) {
		server.Signal(os.Kill)
	}
	for _, value := range []string{"a", "b"} {
		c.Set("k", value)
		p.neverCopied(reading("get k", "VALUE k 0 1\r\n"+value+"\r\nEND"))
	}
}
