package e2e

import (
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const userNamespaces = `namespaces: [{pattern: "user:*:", max_ttl: 1h}, {pattern: "{*}/", max_ttl: 1h}]`

// A namespaceBed is a proxy over two Redis servers.
type namespaceBed struct {
	*testing.T
	proxy   *testbed.Proxy
	servers []*testbed.Server
	c       *testbed.RedisConn
}

func (b namespaceBed) dial() *testbed.RedisConn { return testbed.DialRedis(b, b.proxy.Addr("main")) }

// onServers runs a command on each, and returns the words of all the replies.
func (b namespaceBed) onServers(args ...string) (words []string) {
	for _, server := range b.servers {
		reply := testbed.DialRedis(b, server.Addr).Do(args...)
		for _, item := range append(reply.Items, reply) {
			if item.Text != "" {
				words = append(words, item.Text)
			}
		}
	}
	return words
}

// keyCommands counts what the servers have run, less the proxy's own marks and stamps.
func (b namespaceBed) keyCommands(act func()) (calls int) {
	b.onServers("CONFIG", "RESETSTAT")
	act()
	for line := range strings.Lines(strings.Join(b.onServers("INFO", "commandstats"), "\n")) {
		name, rest, _ := strings.Cut(strings.TrimPrefix(line, "cmdstat_"), ":calls=")
		if count, _, _ := strings.Cut(rest, ","); slices.Contains([]string{"get", "set", "del", "pexpire", "exec"}, name) {
			n, _ := strconv.Atoi(count)
			calls += n
		}
	}
	return calls
}

func (b namespaceBed) refused(cause string, args ...string) {
	b.Helper()
	if reply := b.c.Do(args...); !reply.IsError() || !strings.Contains(reply.Text, cause) {
		b.Errorf("%q gave %s, want an error with %q", args, reply, cause)
	}
}

func (b namespaceBed) transaction(commands ...string) {
	b.Helper()
	b.c.Want("OK", "MULTI")
	for _, command := range commands {
		b.c.Want("QUEUED", strings.Fields(command)...)
	}
}

func (b namespaceBed) scan(options ...string) string {
	var keys []string
	for cursor := "0"; ; {
		page := b.c.Do(append([]string{"SCAN", cursor}, options...)...)
		for _, key := range page.Items[1].Items {
			keys = append(keys, key.Text)
		}
		if cursor = page.Items[0].Text; cursor == "0" {
			slices.Sort(keys)
			return strings.Join(keys, " ")
		}
	}
}

func TestRedisNamespaces(t *testing.T) {
	t.Parallel()
	servers := []*testbed.Server{testbed.Redis(t, "--notify-keyspace-events", "KE$"), testbed.Redis(t, "--notify-keyspace-events", "KE$")}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing:   testbed.Routing(testbed.RedisPool("main", servers[0].Addr, servers[1].Addr).With(userNamespaces, "databases: 2")),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "allow: [keys]"}},
	})
	for _, test := range []struct {
		name string
		run  func(b namespaceBed)
	}{
		{"listings", namespaceListings}, {"cost", namespaceCost}, {"order", namespaceOrder}, {"expiry", namespaceExpiry},
		{"transactions", namespaceTransactions}, {"names", namespaceNames}, {"blocking", namespaceBlocking},
		{"tracking", namespaceTracking}, {"events", namespaceEvents}, {"full", namespaceOnAFullServer},
		{"patterns", namespacePatterns}, {"databases", namespaceDatabases},
	} {
		t.Run(test.name, func(t *testing.T) {
			b := namespaceBed{T: t, proxy: proxy, servers: servers}
			b.c = b.dial()
			test.run(b)
		})
	}
}

func namespaceListings(b namespaceBed) {
	b.c.Want("OK", "MSET", "user:1:a", "old", "user:1:gone", "old", "user:2:a", "v", "user:2:b", "v", "plain", "v", "user:3", "v")
	b.c.Want("1", "DEL", "user:1:")
	b.c.Want("0", "UNLINK", "user:1:")
	b.c.Want("OK", "SET", "user:1:a", "new")
	b.onServers("SET", "user:4:bypass", "v")
	for pattern, want := range map[string]string{
		"*": "plain user:1:a user:2:a user:2:b user:3", "user:*:a": "user:1:a user:2:a", "user:[2-3]:?": "user:2:a user:2:b",
		"*cacheproxy*": "", "user:?": "user:3", "": "",
	} {
		if got := b.scan("MATCH", pattern); got != want {
			b.Errorf("SCAN MATCH %q gave %q, want %q", pattern, got, want)
		}
		if got := b.c.Do("KEYS", pattern).Items; len(got) != len(strings.Fields(want)) {
			b.Errorf("KEYS %q gave %v, want %q", pattern, got, want)
		}
	}
	b.refused("at most 1024 bytes", "KEYS", strings.Repeat("?", 1025))
	b.c.Want("5", "DBSIZE")
	b.c.Want("4", "DEL", "user:1:", "user:2:", "plain", "user:3")
	b.c.Want("(nil)", "RANDOMKEY")
	b.c.Want("OK", "SET", "user:1:b", "v")
	b.c.Want("user:1:b", "RANDOMKEY")
	b.refused("reserved", "GET", b.onServers("KEYS", "user:1:b*")[0])
}

// The proxy matches patterns itself, and must agree with a server that has the same keys.
func namespacePatterns(b namespaceBed) {
	random, plain := rand.New(rand.NewPCG(1, 1)), testbed.DialRedis(b, b.servers[0].Addr)
	text := func(alphabet string, most int) string {
		text := []byte("user:glob:")
		for range random.IntN(most + 1) {
			text = append(text, alphabet[random.IntN(len(alphabet))])
		}
		return string(text)
	}
	plain.Want("OK", "SELECT", "5")
	for range 40 {
		key := text(`abc-]\`, 3)
		b.c.Want("OK", "SET", key, "v")
		plain.Want("OK", "SET", key, "v")
	}
	sorted := func(reply testbed.Reply) []string {
		return slices.Sorted(strings.FieldsSeq(strings.TrimSuffix(reply.String()[1:], "]")))
	}
	for range 300 {
		pattern := text(`ac**?[[]^-\`, 6)
		if got, want := sorted(b.c.Do("KEYS", pattern)), sorted(plain.Do("KEYS", pattern)); !slices.Equal(got, want) {
			b.Fatalf("KEYS %q gave %q, want %q", pattern, got, want)
		}
	}
}

func namespaceDatabases(b namespaceBed) {
	other := b.dial()
	other.Want("OK", "SELECT", "1")
	other.Want("OK", "SET", "user:db:a", "1")
	b.c.Want("OK", "SET", "user:db:a", "0")
	b.c.Want("1", "DEL", "user:db:")
	other.Want("[user:db:a]", "KEYS", "*")
	other.Want("1", "DEL", "user:db:")
	other.Want("(nil)", "GET", "user:db:a")
}

func namespaceCost(b namespaceBed) {
	const keys = 50
	all := []string{"MGET"}
	for i := range keys {
		all = append(all, fmt.Sprint("user:cost:", i))
		b.c.Want("OK", "SET", all[i+1], "v")
	}
	// The proxy reads its stamps now and then, which adds a few.
	const others = 10
	within := func(what string, most int, act func()) {
		if calls := b.keyCommands(act); calls == 0 || calls > most+others {
			b.Errorf("%s took %d commands, want %d", what, calls, most)
		}
	}
	each := func(want string, words ...string) func() {
		return func() {
			for _, key := range all[1:] {
				b.c.Want(want, slices.Insert(slices.Clone(words), 1, key)...)
			}
		}
	}
	within("reading", 2*keys, each("v", "GET"))
	within("writing", 2*keys, each("OK", "SET", "v"))
	within("one read of all", keys+1, func() { b.c.Do(all...) })
	within("invalidating", 1, func() { b.c.Want("1", "DEL", "user:cost:") })
	each("(nil)", "GET")()

	// An evicted version takes the keys with it for good.
	each("OK", "SET", "v")()
	b.onServers("DEL", b.onServers("KEYS", "user:cost:~*")[0])
	each("(nil)", "GET")()
}

func namespaceOrder(b namespaceBed) {
	const rounds = 30
	// The first SET has to make a version, and the delete behind it must wait for that.
	var pipeline string
	for command := range strings.SplitSeq("SET N:a 1; DEL N:; SET N:b 2; MGET N:a N:b; DEL N:", ";") {
		pipeline += testbed.Command(strings.Fields(strings.ReplaceAll(command, "N", "user:order"))...)
	}
	b.c.Send(strings.Repeat(pipeline, rounds))
	for range rounds {
		for _, want := range []string{"OK", "1", "OK", "[(nil) 2]", "1"} {
			if got := b.c.Reply().String(); got != want {
				b.Fatalf("got %s, want %s", got, want)
			}
		}
	}
}

func namespaceExpiry(b namespaceBed) {
	for _, commands := range []string{
		"SET K v", "SET K v EX 99999", "SET K v NX GET", "SET K v PXAT 9999999999999", "SET K v keepttl", "SETEX K 99999 v", "SETNX K v", "MSET K v",
		"GETSET K v", "INCR K", "HSET K f v", "XADD K * f v", "SET K v; PERSIST K", "SET K v; EXPIRE K 99999", "SET K v; GETEX K PERSIST",
		"SET x{t} v; RENAME x{t} K", "RPUSH x{t} v; BLMOVE x{t} K LEFT LEFT 0", "MULTI; RPUSH K v; EXEC", "EVAL redis.call('SET',KEYS[1],1) 1 K",
	} {
		b.c.Do("DEL", "{t}/")
		for command := range strings.SplitSeq(strings.ReplaceAll(commands, " K", " {t}/k"), ";") {
			if reply := b.c.Do(strings.Fields(command)...); reply.IsError() {
				b.Fatalf("%s: %s", command, reply)
			}
		}
		if ttl, _ := strconv.Atoi(b.c.Do("TTL", "{t}/k").Text); ttl < 3000 || ttl > 3600 {
			b.Errorf("after %s the TTL is %d", commands, ttl)
		}
	}
	b.c.Want("OK", "SET", "{t}/k", "1", "EX", "500")
	b.c.Want("2", "INCR", "{t}/k")
	if ttl, _ := strconv.Atoi(b.c.Do("TTL", "{t}/k").Text); ttl < 1 || ttl > 500 {
		b.Errorf("a short TTL became %d", ttl)
	}

	// A version that is about to expire is renewed by the first write under it.
	b.c.Want("(nil)", "GET", "user:renewed:a")
	key := b.onServers("KEYS", "user:renewed:~*")[0]
	b.onServers("SET", key, "AAAAAAAAAAAA", "XX", "EX", "100")
	b.c.Want("OK", "SET", "user:renewed:a", "v")
	if ttls := b.onServers("TTL", key); !slices.ContainsFunc(ttls, func(ttl string) bool { n, _ := strconv.Atoi(ttl); return n > 3600 }) {
		b.Errorf("the version has the TTLs %v, and so would not outlive its key", ttls)
	}
	b.onServers("SET", key, "junk", "XX")
	b.refused("damaged", "GET", "user:renewed:a")
	b.c.Want("1", "DEL", "user:renewed:")
}

func namespaceTransactions(b namespaceBed) {
	b.transaction("INCR {x}/n", "SET {x}plain v", "PING", "MGET {x}/n {x}plain")
	b.c.Want("[1 OK PONG [1 v]]", "EXEC")
	b.transaction("GET {x}/n", "DEL {x}/")
	b.c.Want("[1 1]", "EXEC")
	b.c.Want("(nil)", "GET", "{x}/n")
	b.transaction("DEL {x}/", "SET {x}/n 1")
	b.refused("after it has deleted the key's namespace", "EXEC")

	other := b.dial()
	for between, want := range map[string]string{"GET {x}/n": "[OK]", "SET {x}/n 7": "(nil)", "DEL {x}/": "(nil)", "DEL user:x:": "[OK]"} {
		for _, write := range []string{"SET {x}/n 2", "SET {x}plain 2"} {
			b.c.Want("OK", "WATCH", "{x}/n")
			other.Do(strings.Fields(between)...)
			b.c.Want("OK", "WATCH", "{x}/m")
			b.transaction(write)
			if got := b.c.Do("EXEC").String(); got != want {
				b.Errorf("after %s, EXEC of %s gave %s, want %s", between, write, got, want)
			}
		}
	}
	b.c.Want("OK", "WATCH", "{x}/n")
	other.Do("DEL", "{x}/")
	b.transaction("SET {x}/n stale")
	b.c.Want("(nil)", "EXEC")
}

func namespaceNames(b namespaceBed) {
	b.c.Want("2", "RPUSH", "{n}/list", "a", "b")
	b.c.Want("[{n}/list [a]]", "LMPOP", "2", "{n}/none", "{n}/list", "LEFT")
	b.c.Want("1-1", "XADD", "{n}/stream", "1-1", "f", "v")
	b.c.Want("[[{n}/stream [[1-1 [f v]]]]]", "XREAD", "STREAMS", "{n}/stream", "0")
	b.refused("No such key '{n}/stream' or", "XREADGROUP", "GROUP", "g", "c", "STREAMS", "{n}/stream", ">")
	b.c.Want("[{n}/list 1]", "EVAL", "return {KEYS[1], redis.call('LLEN', KEYS[1])}", "1", "{n}/list")
	b.refused("WRONGTYPE", "INCR", "{n}/list")
	b.refused("namespace's own key", "EVAL", "return redis.call('DEL', KEYS[1])", "1", "{n}/")
	b.refused("namespace's own key", "GETDEL", "{n}/")
	if got := b.proxy.Metric("cacheproxy_namespace_refusals_total"); got < 2 {
		b.Errorf("%v refusals were counted", got)
	}
}

func namespaceBlocking(b namespaceBed) {
	b.c.Send(testbed.Command("BLPOP", "user:queue:jobs", "0"))
	testbed.Eventually(b, "the pop to block", func() bool {
		return strings.Contains(strings.Join(b.onServers("INFO", "clients"), ""), "\nblocked_clients:1")
	})
	other := b.dial()
	other.Want("1", "DEL", "user:queue:")
	other.Want("1", "RPUSH", "user:queue:jobs", "job")
	if got := b.c.Reply().String(); got != "[user:queue:jobs job]" {
		b.Errorf("the pop gave %s", got)
	}
	b.c.Want("(nil)", "BLPOP", "user:queue:jobs", "0.01")
}

func namespaceTracking(b namespaceBed) {
	for _, options := range []string{"", "BCAST PREFIX user:tracked:a"} {
		b.c.Want("OK", "SET", "user:tracked:a", "v")
		tracked := b.dial()
		tracked.Do("HELLO", "3")
		tracked.Want("OK", strings.Fields("CLIENT TRACKING ON "+options)...)
		for _, write := range []string{"SET user:tracked:a v", "DEL user:tracked:"} {
			tracked.Want("v", "GET", "user:tracked:a")
			b.c.Do(strings.Fields(write)...)
			if got := tracked.Reply().String(); got != ">[invalidate [user:tracked:a]]" {
				b.Errorf("with %q, %s pushed %s", options, write, got)
			}
		}
	}
}

func namespaceEvents(b namespaceBed) {
	b.refused("PSUBSCRIBE", "SUBSCRIBE", "__keyspace@0__:user:heard:a")
	for pattern, want := range map[string]string{"__keyspace@0__:user:heard:*": "__keyspace@0__:user:heard:a set]", "__keyevent@0__:*": "__keyevent@0__:set user:heard:a]"} {
		subscriber := b.dial()
		subscriber.Do("PSUBSCRIBE", pattern)
		b.c.Do("DEL", "user:heard:")
		b.c.Want("OK", "SET", "user:heard:a", "v")
		if got := subscriber.Reply().String(); !strings.HasSuffix(got, want) {
			b.Errorf("%s heard %s", pattern, got)
		}
	}
}

func namespaceOnAFullServer(b namespaceBed) {
	b.c.Want("1", "HSET", "user:full:h", "f", "v")
	b.onServers("CONFIG", "SET", "maxmemory", "1")
	defer b.onServers("CONFIG", "SET", "maxmemory", "0")
	b.refused("OOM", "HSET", "user:full:h", "g", "v")
	b.refused("OOM", "SET", "user:unborn:a", "v")
	b.c.Want("(nil)", "GET", "user:unborn:a")
	b.c.Want("1", "HDEL", "user:full:h", "f")
	b.c.Want("1", "DEL", "user:full:")
}

func TestMemcachedNamespaces(t *testing.T) {
	t.Parallel()
	servers := []*testbed.Server{testbed.Memcached(t), testbed.Memcached(t)}
	plain := testbed.MemcachedPool("main", servers[0].Addr, servers[1].Addr).With(userNamespaces)
	c := testbed.DialMemcached(t, proxyOver(t, plain).Addr("main"))
	want := func(want string, lines ...string) {
		t.Helper()
		if got := c.Do(lines...); !strings.HasPrefix(got, want) {
			t.Errorf("%.80q gave %q, want %q", lines, got, want)
		}
	}
	encode := func(key string) string { return base64.StdEncoding.EncodeToString([]byte(key)) }
	long := "user:1:" + strings.Repeat("x", 242)
	longName := "user:" + strings.Repeat("n", 240) + ":"
	keys := []string{"user:1:a", "user:1:", long + "1", long + "2", long[:250-protocol.VersionSuffixSize], longName + "a"}
	for i, key := range keys {
		c.Set(key, strconv.Itoa(i))
	}
	var items string
	for i, key := range keys {
		items += fmt.Sprintf("VALUE %s 0 1\r\n%d\r\n", key, i)
	}
	want(items+"END", "get user:1:none "+strings.Join(keys, " "))
	want("VA 1 k"+long+"1\r\n2", "mg "+long+"1 k v")
	want("HD", "ms "+encode("user:1:a b")+" 1 b", "x")
	want("VA 1 k"+encode("user:1:a b")+" b\r\nx", "mg "+encode("user:1:a b")+" k v b")
	want("VA 1\r\n0", "mg "+encode("user:1:a")+" v b")

	for _, lines := range [][]string{{"set user:1:a 0 0 1", "0"}, {"touch user:1:a 0"}, {"gat 99999 user:1:a"}, {"mg user:1:a T0"}, {"ms user:1:a 1", "0"}} {
		c.Do(lines...)
		if ttl, _ := strconv.Atoi(strings.TrimSpace(strings.TrimPrefix(c.Do("mg user:1:a t"), "HD t"))); ttl < 3000 || ttl > 3600 {
			t.Errorf("after %q the TTL is %d", lines, ttl)
		}
	}

	// locate names the server that has a key, even one whose stored name is shortened.
	table, err := routing.Parse([]byte(testbed.Routing(plain)))
	if err != nil {
		t.Fatal(err)
	}
	for i := range 8 {
		key, pool := long+strconv.Itoa(i), table.Pool("main")
		owner := testbed.DialMemcached(t, servers[pool.Place(pool.PlacedAs([]byte(key)))].Addr)
		if c.Set(key, "v"); owner.Do("stats reset") == "" || !strings.HasPrefix(c.Do("touch "+key+" 100"), "TOUCHED") {
			t.Fatal("the key is missing")
		}
		owner.Send("stats\r\n")
		for line := owner.Line(); !strings.HasPrefix(line, "END"); line = owner.Line() {
			if strings.TrimSpace(line) == "STAT touch_hits 0" {
				t.Errorf("key %d is not where it is said to be", i)
			}
		}
	}

	want("CLIENT_ERROR a namespace's own key", "md user:1: I")
	want("DELETED", "delete user:1:")
	want("HD k"+longName, "md "+longName+" k")
	want("END", "get "+strings.Join(keys, " "))
	want("EN", "mg "+encode("user:1:a b")+" v b")
}

func TestNamespacesOnARedisCluster(t *testing.T) {
	t.Parallel()
	cluster := startCluster(t, 3)
	proxy := cluster.proxy(userNamespaces)
	c := testbed.DialRedis(t, proxy.Addr("main"))
	for i := range 20 {
		c.Want("1", "INCR", fmt.Sprint("user:1:", i, strings.Repeat("}{", i%2)))
	}
	c.Want("20", "DBSIZE")
	c.Want("1", "DEL", "user:1:")
	c.Want("0", "DBSIZE")
	if redirects := proxy.Metric("cacheproxy_cluster_redirects_total"); redirects != 0 {
		t.Errorf("%v stored names were not in their keys' slots", redirects)
	}

	// The pattern's removal waits for a migration, and uncovers no plain key.
	hidden := keyOn(0, "user:2:")
	cluster.node(0).Want("OK", "SET", hidden, "old")
	m := cluster.beginMigration(hidden, 0, 1)
	proxy.WriteRouting(testbed.Routing(cluster.pool()))
	proxy.Signal(syscall.SIGHUP)
	proxy.AwaitLogged("it is migrating a slot")
	m.move(hidden)
	m.finish()
	testbed.Eventually(t, "the edit", func() bool { return proxy.Status().Settled })
	retryUntilServed(t, c, "(nil)", "GET", hidden)
}
