package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const combinedRequests = "cacheproxy_hotkey_combined_requests_total"

// A combineTalk is a connection that takes a pipeline's replies as lines. In a request,
// KEY is the key under test, and for Redis spaces part the words.
type combineTalk struct {
	*testbed.Conn
	protocol protocol.Name
}

func (c combineTalk) run(key string, requests ...string) (lines []string) {
	wire, end := "", "MN"
	for _, request := range requests {
		if request = strings.ReplaceAll(request, "KEY", key); c.protocol == protocol.Redis {
			wire += testbed.Command(strings.Split(request, " ")...)
		} else {
			wire += request + "\r\n"
		}
	}
	if c.protocol == protocol.Redis {
		wire, end = wire+testbed.Command("PING"), "+PONG"
	} else {
		wire += "mn\r\n"
	}
	c.Send(wire)
	for {
		line := strings.TrimSpace(c.Line())
		if line == end {
			return lines
		}
		lines = append(lines, line)
	}
}

// heat leaves a key write-hot, with the value 0.
func (c combineTalk) heat(p *testbed.Proxy, key string) {
	set := map[protocol.Name]string{protocol.Redis: "SET KEY 0", protocol.Memcached: "set KEY 0 0 1\r\n0"}[c.protocol]
	p.UntilGrown(combinedRequests, 1, func() { c.run(key, slices.Repeat([]string{set}, 100)...) })
}

type combineScene struct {
	name     string
	setUp    []string
	requests []string // # stands for a number that differs each time, and ; parts several
	merges   bool     // so much that the metric must show it
}

var combineScenes = map[protocol.Name][]combineScene{
	protocol.Redis: {
		{name: "values", merges: true, requests: []string{"SET KEY v#", "SET KEY v# EX 1000", "SETEX KEY 1000 v#", "GET KEY", "GET KEY", "DEL KEY", "UNLINK KEY", "SET KEY "}},
		{name: "values in RESP3", merges: true, setUp: []string{"HELLO 3"}, requests: []string{"SET KEY v#", "GET KEY", "DEL KEY"}},
		{name: "counts", merges: true, requests: []string{"INCR KEY", "INCRBY KEY #", "DECRBY KEY -#", "GET KEY", "INCRBY KEY 0"}},
		{name: "down", merges: true, setUp: []string{"DEL KEY"}, requests: []string{"DECR KEY", "DECRBY KEY #", "GET KEY"}},
		{name: "fields", merges: true, setUp: []string{"DEL KEY"}, requests: []string{"HINCRBY KEY a #", "HINCRBY KEY b -#", "HINCRBY KEY  #"}},
		{name: "among others", requests: []string{
			"SET KEY #", "SET KEY #", "INCR KEY", "INCR KEY", "INCR KEY", "DECR KEY", "GET KEY", "GET KEY", "DEL KEY", "SET KEY # NX", "SET KEY # KEEPTTL",
			"SET KEY # EX 1000", "PERSIST KEY", "APPEND KEY 1", "MGET KEY cold", "SET cold #", "SET KEY 1 EX 0", "INCRBY KEY x", "SET KEY 1 EXAT 1",
			"EVAL return(redis.call('GET','KEY')) 1 {KEY}:other",
		}},
		{name: "transactions", requests: []string{"INCR KEY", "INCR KEY;INCR KEY", "WATCH KEY", "MULTI;INCR KEY;EXEC"}},
		{name: "overflow", setUp: []string{"SET KEY 9223372036854775802"}, requests: []string{"INCR KEY", "INCRBY KEY 3", "GET KEY"}},
		{name: "underflow", setUp: []string{"SET KEY -9223372036854775806"}, requests: []string{"DECR KEY", "DECR KEY", "DECR KEY", "INCR KEY"}},
		{name: "not a number", setUp: []string{"SET KEY x"}, requests: []string{"INCR KEY", "GET KEY"}},
		{name: "wrong type", setUp: []string{"DEL KEY", "LPUSH KEY x"}, requests: []string{"INCR KEY", "GET KEY", "GET KEY", "HINCRBY KEY a 1"}},
	},
	protocol.Memcached: {
		{name: "values", merges: true, requests: []string{
			"set KEY # 0 3\r\n#", "set KEY 0 1000 3 noreply\r\n#", "set KEY 0 0 0\r\n", "ms KEY 3 F# T1000\r\n#", "ms KEY 3 q\r\n#",
			"get KEY", "get KEY", "gets KEY", "delete KEY", "delete KEY noreply",
		}},
		{name: "counts", merges: true, requests: []string{"incr KEY #", "incr KEY 1 noreply", "get KEY"}},
		{name: "meta counts", merges: true, setUp: []string{"delete KEY"}, requests: []string{"ma KEY v N0 J7", "ma KEY D#", "ma KEY v MI"}},
		{name: "wrap-around", merges: true, setUp: []string{"set KEY 0 0 20\r\n18446744073709551612"}, requests: []string{"incr KEY 1", "incr KEY #"}},
		{name: "missing", merges: true, setUp: []string{"delete KEY"}, requests: []string{"incr KEY 1"}},
		{name: "not a number", setUp: []string{"set KEY 0 0 1\r\nx"}, requests: []string{"incr KEY 1", "ma KEY v"}},
		{name: "among others", requests: []string{
			"set KEY 0 0 3\r\n#", "set KEY 0 1000 3\r\n#", "set KEY 0 -1 3\r\n#", "set KEY 0 2592001 3\r\n#", "incr KEY 1", "incr KEY #", "ma KEY v", "get KEY",
			"get KEY cold", "add KEY 0 0 3\r\n#", "append KEY 0 0 1\r\n1", "delete KEY", "ms KEY 3 Oa k\r\n#", "ms KEY 3 ME\r\n#", "mg KEY v f", "set cold 0 0 3\r\n#",
		}},
	},
}

func (scene combineScene) pipeline(random *rand.Rand) (requests []string) {
	for range 4 + random.IntN(20) {
		request := scene.requests[random.IntN(len(scene.requests))]
		requests = append(requests, strings.Split(strings.ReplaceAll(request, "#", fmt.Sprint(100+random.IntN(900))), ";")...)
	}
	return requests
}

// One connection has only one right order, so a plain server says what each reply must be.
func TestCombinedRepliesAreAPlainServers(t *testing.T) {
	t.Parallel()
	for name, scenes := range combineScenes {
		t.Run(string(name), func(t *testing.T) {
			t.Parallel()
			start := func() string {
				if name == protocol.Redis {
					return testbed.Redis(t).Addr
				}
				return testbed.Memcached(t, "-C").Addr // two servers' tokens would differ
			}
			reference, pool := start(), testbed.Pool{Name: "main", Protocol: string(name), Servers: []string{start(), start()}}
			p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool.With("timeout: 10s", `hash_tag: "{}"`, "hot_keys: {min_rate: 1}")), Threads: 1})
			for i, scene := range scenes {
				key, random := fmt.Sprint("hot", i), rand.New(rand.NewPCG(uint64(i), 0))
				ours, plain := combineTalk{testbed.Dial(t, p.Addr("main")), name}, combineTalk{testbed.Dial(t, reference), name}
				ours.heat(p, key)
				plain.run(key, map[protocol.Name]string{protocol.Redis: "SET KEY 0", protocol.Memcached: "set KEY 0 0 1\r\n0"}[name])
				ours.run(key, scene.setUp...)
				plain.run(key, scene.setUp...)
				before := p.Metric(combinedRequests)
				for range 60 {
					requests := scene.pipeline(random)
					if got, want := ours.run(key, requests...), plain.run(key, requests...); !slices.Equal(got, want) {
						t.Fatalf("%s: %q\n got %q\nwant %q", scene.name, requests, got, want)
					}
				}
				if scene.merges && p.Metric(combinedRequests) == before {
					t.Errorf("%s: nothing was combined", scene.name)
				}
			}
		})
	}
}

func TestCombiningOnRedisHidesNothing(t *testing.T) {
	t.Parallel()
	server, other := testbed.Redis(t), testbed.Redis(t)
	direct := testbed.DialRedis(t, server.Addr)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(
		testbed.RedisPool("main", server.Addr).With("timeout: 10s", "hot_keys: {min_rate: 1}"),
		testbed.RedisPool("brief", other.Addr).With("timeout: 300ms", "hot_keys: {min_rate: 1}"))})
	c := combineTalk{testbed.Dial(t, p.Addr("main")), protocol.Redis}
	expect := func(what string, got []string, want ...string) {
		t.Helper()
		if !slices.EqualFunc(got, want, strings.HasPrefix) {
			t.Errorf("%s: got %q, want %q", what, got, want)
		}
	}

	c.heat(p, "full1")
	c.heat(p, "full2")
	direct.Do("CONFIG", "SET", "maxmemory", "1")
	expect("out of memory", c.run("full1", "SET KEY a", "GET KEY", "SET KEY b", "SET KEY c"), "-OOM", "$1", "0", "-OOM", "-OOM")
	expect("with deletes", c.run("full2", "SET KEY a", "GET KEY", "SET KEY b", "DEL KEY", "GET KEY", "SET KEY c", "DEL KEY", "DEL KEY"),
		"-OOM", "$1", "0", "-OOM", ":1", "$-1", "-OOM", ":0", ":0")
	direct.Do("CONFIG", "SET", "maxmemory", "0")

	// On one server, all keys keep their order.
	c.heat(p, "first")
	monitor := testbed.DialRedis(t, server.Addr)
	monitor.Do("MONITOR")
	c.run("first", "INCR KEY", "INCR KEY", "SET second 1")
	for seen := ""; !strings.Contains(seen, `"first"`); {
		if seen = monitor.Reply().Text; strings.Contains(seen, `"second"`) {
			t.Fatal("a later command on another key came first")
		}
	}

	c.heat(p, "observed")
	direct.Do("CONFIG", "SET", "notify-keyspace-events", "K$")
	increments := slices.Repeat([]string{"INCR KEY"}, 8)
	testbed.Eventually(t, "the proxy to notice the events", func() bool {
		before := p.Metric(combinedRequests)
		c.run("observed", increments...)
		return p.Metric(combinedRequests) == before
	})
	listener := testbed.DialRedis(t, server.Addr)
	listener.Do("SUBSCRIBE", "__keyspace@0__:observed")
	for range 20 {
		c.run("observed", increments...)
		for range increments {
			listener.Reply()
		}
	}

	// A server that hides its settings is asked who listens.
	direct.Do("ACL", "SETUSER", "default", "-config")
	listener.Do("UNSUBSCRIBE")
	c.heat(p, "hosted")

	brief := combineTalk{testbed.Dial(t, p.Addr("brief")), protocol.Redis}
	brief.heat(p, "hung")
	other.Pause()
	expect("no answer", brief.run("hung", "SET KEY a", "GET KEY", "DEL KEY", "SET KEY b", "GET KEY"), "-ERR", "-ERR", "-ERR", "-ERR", "-ERR")
	other.Resume()
}

func TestQuietBinaryWritesAreCombined(t *testing.T) {
	t.Parallel()
	const incrementQuietly = 0x15
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.MemcachedPool("main", testbed.Memcached(t).Addr).With("timeout: 10s", "hot_keys: {min_rate: 1}"))})
	c := testbed.DialBinary(t, p.Addr("main"))
	sets := slices.Repeat([]testbed.Packet{testbed.Store(testbed.OpSetQ, "k", "10", 0, 1000)}, 20)
	increments := slices.Repeat([]testbed.Packet{testbed.Count(incrementQuietly, "k", 2, 0, 0)}, 20)
	for _, burst := range [][]testbed.Packet{sets, increments} {
		p.UntilGrown(combinedRequests, 1, func() {
			c.Set("k", "10")
			if responses := c.Burst(burst...); len(responses) > 0 {
				t.Fatal(responses)
			}
		})
	}
	c.WantValue("k", "50")
	tokens := map[uint64]bool{}
	for _, response := range c.Burst(slices.Repeat([]testbed.Packet{testbed.Store(testbed.OpSet, "k", "1", 0, 0)}, 20)...) {
		tokens[response.CAS] = true
	}
	if len(tokens) != 20 || tokens[0] {
		t.Errorf("20 sets got the tokens %v", tokens)
	}
}
