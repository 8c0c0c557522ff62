package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func dialDatabase(t *testing.T, addr string, number int) *testbed.RedisConn {
	t.Helper()
	c := testbed.DialRedis(t, addr)
	c.Want("OK", "SELECT", strconv.Itoa(number))
	return c
}

// converse pipelines commands, which semicolons divide, and requires each reply to contain its part of want.
func converse(t *testing.T, c *testbed.RedisConn, commands string, want ...string) {
	t.Helper()
	c.Send(strings.ReplaceAll(commands, ";", "\r\n") + "\r\n")
	for i, command := range strings.Split(commands, ";") {
		if got := c.Reply().String(); got != want[i] && (len(want[i]) < 8 || !strings.Contains(got, want[i])) {
			t.Fatalf("%s, in %s: got %q, want %q", command, commands, got, want[i])
		}
	}
}

// databasesInUse lists those in which a server has a connection other than c, which is in 0.
func databasesInUse(c *testbed.RedisConn) (numbers []string) {
	for field := range strings.FieldsSeq(c.Do("CLIENT", "LIST").Text) {
		if number, found := strings.CutPrefix(field, "db="); found && number != "0" {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return slices.Compact(numbers)
}

func TestEachDatabaseHasItsOwnKeys(t *testing.T) {
	t.Parallel()
	// Clients' databases 0 to 3 are the servers' 2 to 5, which the last server lacks the end of.
	events := []string{"--notify-keyspace-events", "KA"}
	a, b, short := testbed.Redis(t, events...), testbed.Redis(t, events...), testbed.Redis(t, "--databases", "7")
	settings := []string{"database: 2", "databases: 4"}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", a.Addr, b.Addr).With(settings...).With(`prefixes: {"far:": far}`, "mirror: {to: twin}",
				"hot_keys: {mode: copy, pinned: [hot]}", "near_cache: {ttl: 1h}", "failover: {to: next}"),
			testbed.RedisPool("far", short.Addr).With("databases: 4"),
			testbed.RedisPool("twin", a.Addr).With("database: 8", "databases: 4"),
			testbed.RedisPool("short", short.Addr).With("database: 4", "databases: 4", "stampede: {lease: 1m}"),
		),
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "allow: [flush, keys, split_transactions]"}, {Protocol: "redis", Pool: "short"}},
	})
	addr, direct := proxy.Addr("main"), testbed.DialRedis(t, b.Addr)
	if used := databasesInUse(direct); !slices.Equal(used, []string{"2"}) {
		t.Errorf("before any request, there are connections in databases %v", used)
	}
	step := func(name string, test func(t *testing.T, c *testbed.RedisConn)) {
		t.Run(name, func(t *testing.T) {
			c := testbed.DialRedis(t, addr)
			c.Want("OK", "FLUSHALL")
			test(t, c)
		})
	}
	step("select", func(t *testing.T, c *testbed.RedisConn) {
		converse(t, c, "SET k 0;SELECT 1;GET k;SET k 1;SELECT 4;SELECT -1;GET k;CLIENT INFO;CONFIG GET databases;RESET;GET k",
			"OK", "OK", "(nil)", "OK", `pool "main" has databases: 4`, "out of range", "1", "name= db=1 ", "[databases 4]", "RESET", "0")
	})
	step("whole pool", func(t *testing.T, c *testbed.RedisConn) {
		converse(t, c, "SET zero 0;SELECT 3;MSET a 1 b 2 far:c 3;DBSIZE;SELECT 1;SET one 1;KEYS *;RANDOMKEY;DBSIZE", "OK", "OK", "OK", "3", "OK", "OK", "[one]", "one", "1")
		var found []string
		for cursor := ""; cursor != "0"; {
			page := c.Do("SCAN", "0"+cursor)
			cursor, found = page.Items[0].Text, append(found, strings.Fields(strings.Trim(page.Items[1].String(), "[]"))...)
		}
		if !slices.Equal(found, []string{"one"}) {
			t.Errorf("SCAN found %q", found)
		}
		dialDatabase(t, short.Addr, 3).Want("3", "GET", "far:c")
		twin := dialDatabase(t, a.Addr, 9)
		testbed.Eventually(t, "the mirror's database to get the write", func() bool { return twin.Do("GET", "one").Text == "1" })
		converse(t, c, "FLUSHDB;DBSIZE;SELECT 3;DBSIZE;FLUSHALL;DBSIZE;SELECT 0;DBSIZE", "OK", "0", "OK", "3", "OK", "0", "OK", "0")
		twin.Want("1", "GET", "one")
	})
	step("transactions", func(t *testing.T, c *testbed.RedisConn) {
		converse(t, c, "SELECT 1;MULTI;SELECT 1;SET {k}a 1;COPY {k}a {k}b DB 1;EXEC;COPY {k}a {k}c DB 1 REPLACE;COPY {k}a {k}d DB 0;MOVE {k}a 0;DBSIZE",
			"OK", "OK", "QUEUED", "QUEUED", "QUEUED", "[OK OK 1]", "1", "COPY to another database", "no command may span two", "3")
		converse(t, c, "MULTI;SELECT 2;SET k 2;EXEC;CLIENT INFO", "OK", "inside MULTI", "QUEUED", "EXECABORT", "name= db=1 ")
		converse(t, c, "WATCH k;SELECT 2;MULTI;SET k 2;EXEC;SELECT 1;WATCH k", "OK", "OK", "OK", "QUEUED", "in another database", "OK", "OK")
		dialDatabase(t, addr, 2).Want("OK", "SET", "k", "2")
		converse(t, c, "MULTI;SET k 1;EXEC;WATCH k", "OK", "QUEUED", "[OK]", "OK")
		dialDatabase(t, addr, 1).Want("OK", "SET", "k", "other")
		converse(t, c, "MULTI;SET k 1;EXEC", "OK", "QUEUED", "(nil)")
	})
	step("scripts and blocking", func(t *testing.T, c *testbed.RedisConn) {
		digest := c.Do("SCRIPT", "LOAD", "return redis.call('RPUSH', KEYS[1], ARGV[1])").Text
		waiter := dialDatabase(t, addr, 2)
		waiter.Send(testbed.Command("BLPOP", "jobs", "0"))
		converse(t, c, fmt.Sprintf("EVALSHA %s 1 jobs zero;SELECT 2;EVALSHA %[1]s 1 jobs two", digest), "1", "OK", "1")
		if got := waiter.Reply().String(); got != "[jobs two]" {
			t.Errorf("BLPOP got %s", got)
		}
	})
	step("lists on several servers", func(t *testing.T, c *testbed.RedisConn) {
		converse(t, c, "RPUSH q other;SELECT 1;BRPOP q far:q 0.01;RPUSH far:q a b c;RPUSH q first;BRPOP q far:q 0;BRPOP q far:q 0;BLPOP q far:q 0;BZPOPMIN q far:q 0",
			"1", "OK", "(nil)", "3", "1", "[q first]", "[far:q c]", "[far:q a]", "CROSSSLOT")
		waiter, leaver := dialDatabase(t, addr, 2), dialDatabase(t, addr, 2)
		leaver.Send(testbed.Command("BRPOP", "q", "far:q", "0"))
		leaver.CloseWrite()
		leaver.Expect("*-1\r\n")
		waiter.Send(testbed.Command("BRPOP", "q", "far:q", "0"))
		proxy.UntilGrown("cacheproxy_server_requests_total", 6, func() {})
		converse(t, c, "SELECT 2;RPUSH far:q late", "OK", "1")
		if got := waiter.Reply().String(); got != "[far:q late]" {
			t.Errorf("BRPOP got %s", got)
		}
	})
	step("hot keys", func(t *testing.T, _ *testbed.RedisConn) {
		for round := range 2 {
			for number := range 3 {
				c, value := dialDatabase(t, addr, number), fmt.Sprint(number, "/", round)
				c.Want("OK", "SET", "hot", value)
				proxy.UntilGrown("cacheproxy_near_cache_hits_total", 2, func() { c.Want(value, "GET", "hot") })
			}
		}
		converse(t, dialDatabase(t, addr, 1), "FLUSHDB;GET hot;SELECT 2;GET hot;FLUSHALL;SELECT 0;GET hot", "OK", "(nil)", "OK", "2/1", "OK", "OK", "(nil)")
	})
	step("pushes", func(t *testing.T, c *testbed.RedisConn) {
		listener := dialRESP3(t, addr)
		converse(t, listener, "SELECT 1;SUBSCRIBE news;SELECT 2;PSUBSCRIBE __keyspace@*__:n;SUBSCRIBE __keyspace@3__:m", "OK", "subscribe", "OK", "psubscribe", "subscribe")
		hears := func(want string) {
			t.Helper()
			if got := listener.Reply().String(); got != want {
				t.Fatalf("heard %s, want %s", got, want)
			}
		}
		converse(t, c, "SELECT 3;PUBLISH news hi", "OK", "1")
		hears(">[message news hi]")
		for _, foreign := range []int{1, 6} {
			dialDatabase(t, a.Addr, foreign).Want("OK", "SET", "n", "1")
			dialDatabase(t, b.Addr, foreign).Want("OK", "SET", "n", "1")
		}
		c.Want("OK", "SET", "n", "1")
		hears(">[pmessage __keyspace@*__:n __keyspace@3__:n set]")
		c.Want("OK", "SET", "m", "1")
		hears(">[message __keyspace@3__:m set]")

		listener = dialTracking(t, addr, "")
		converse(t, listener, "SELECT 3;GET n;SELECT 1;GET n", "OK", "1", "OK", "(nil)")
		c.Want("2", "INCR", "n")
		hears(invalidationOf("n"))
	})
	t.Run("leases, and too few databases", func(t *testing.T) {
		dialDatabase(t, proxy.Addr("short"), 1).Want("(nil)", "GET", "k")
		converse(t, dialDatabase(t, proxy.Addr("short"), 2), "GET k;SELECT 3;SET k 1;BLPOP k 1;SELECT 0;SET k 1",
			"(nil)", "OK", `server "s0" has no database 7`, `server "s0" has no database 7`, "OK", "OK")
	})
	for _, path := range []string{"/metrics", "/v1/status", "/v1/hotkeys"} {
		if _, body := proxy.Get(path); strings.Contains(body, "main/db") {
			t.Errorf("%s shows a database as a pool:\n%s", path, body)
		}
	}
	testbed.Eventually(t, "the idle databases' connections to close", func() bool {
		return !slices.ContainsFunc(databasesInUse(direct), func(number string) bool { return slices.Contains([]string{"3", "4", "5"}, number) })
	})
	dialDatabase(t, addr, 3).Want("2", "GET", "n")
}

func TestDatabasesFollowEdits(t *testing.T) {
	t.Parallel()
	const databases, keys = 3, 200
	addrs := []string{testbed.Redis(t).Addr, testbed.Redis(t).Addr, testbed.Redis(t).Addr}
	document := func(servers, count int) string {
		return testbed.Routing(testbed.RedisPool("main", addrs[:servers]...).With(fmt.Sprint("databases: ", count)))
	}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: document(2, 1)})
	proxy.SetRouting(document(2, 5))
	var clients []*testbed.RedisConn
	for number := range databases {
		clients = append(clients, dialDatabase(t, proxy.Addr("main"), number))
	}
	rounds := 0
	count := func() { // database n counts in steps of n+1, under the same names
		rounds++
		for number, c := range clients {
			var requests string
			for key := range keys {
				requests += testbed.Command("INCRBY", fmt.Sprint("k", key), strconv.Itoa(number+1))
			}
			c.Send(requests)
			c.Expect(strings.Repeat(fmt.Sprintf(":%d\r\n", rounds*(number+1)), keys))
		}
	}
	editUnderWrites := func(document string, also func()) {
		before := proxy.Status().RoutingRevision
		proxy.WriteRouting(document)
		proxy.Signal(syscall.SIGHUP)
		testbed.Eventually(t, "the edit to settle", func() bool {
			count()
			also()
			status := proxy.Status()
			return status.RoutingRevision != before && status.Settled
		})
		count()
	}
	rejected := func(document, cause string) {
		t.Helper()
		proxy.WriteRouting(document)
		proxy.Signal(syscall.SIGHUP)
		testbed.Eventually(t, "a rejection for "+cause, func() bool { return strings.Contains(proxy.Status().RoutingError, cause) })
	}
	count()
	// Tracking does not report a consumer group's changes.
	const streams = 20
	groups := 0
	for i := range streams {
		clients[2].Want("OK", "XGROUP", "CREATE", fmt.Sprint("stream", i), "g0", "$", "MKSTREAM")
	}
	// Database 3 stays empty, and 4 gets its first keys during the move.
	late, lateKeys := dialDatabase(t, proxy.Addr("main"), 4), 0
	editUnderWrites(document(3, 5), func() {
		groups++
		for i := range streams {
			clients[2].Want("OK", "XGROUP", "CREATE", fmt.Sprint("stream", i), fmt.Sprint("g", groups), "$")
		}
		if proxy.Metric("cacheproxy_resharding") > 0 || lateKeys > 0 {
			for range 10 {
				lateKeys++
				late.Want("OK", "SET", fmt.Sprint("late", lateKeys), "v")
			}
		}
	})
	late.Want(strconv.Itoa(lateKeys), "DBSIZE")
	for i := range streams {
		if found := len(clients[2].Do("XINFO", "GROUPS", fmt.Sprint("stream", i)).Items); found != groups+1 {
			t.Errorf("stream %d has %d groups, want %d", i, found, groups+1)
		}
		clients[2].Want("1", "DEL", fmt.Sprint("stream", i))
	}
	for number := range databases {
		total := 0
		for _, addr := range addrs {
			total += len(dialDatabase(t, addr, number).Keys())
		}
		if total != keys {
			t.Errorf("the servers have %d keys in database %d, want %d", total, number, keys)
		}
	}

	for key := range keys {
		late.Want("OK", "SET", fmt.Sprint("k", key), "kept")
	}
	waiter := dialDatabase(t, proxy.Addr("main"), 4)
	waiter.Send(testbed.Command("BLPOP", "jobs", "0"))
	rejected(document(2, databases), "lower databases in an edit of its own")
	editUnderWrites(document(3, databases), func() {})
	if got := waiter.Reply().Text; !strings.Contains(got, "has been lowered") {
		t.Errorf("BLPOP in a dropped database got %q", got)
	}
	converse(t, late, "GET k0;DBSIZE;FLUSHALL;PING;MULTI;SET k0 x;EXEC", "has been lowered", "has been lowered", "has been lowered", "PONG", "OK", "has been lowered", "EXECABORT")
	converse(t, waiter, "SELECT 4;SELECT 0;EXISTS k0", "databases: 3", "OK", "1")
	rejected(document(2, databases), "has keys in database 4")
	editUnderWrites(document(3, 5), func() {})
	editUnderWrites(document(2, 5), func() {})
	for key := range keys {
		late.Want("kept", "GET", fmt.Sprint("k", key))
	}
}

func TestAServerIsOneOutageForAllItsDatabases(t *testing.T) {
	t.Parallel()
	server, gutter := testbed.Redis(t), testbed.Redis(t)
	relay := testbed.StartRelay(t, server.Addr)
	document := func(databases string) string {
		return testbed.Routing(testbed.RedisPool("gutter", gutter.Addr),
			testbed.RedisPool("main", relay.Addr).With("database: 1", "databases: "+databases, "failover: {to: gutter, ttl: 1h, max_keys: 4, on_lost_track: flush}"))
	}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: document("3"), Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main"}}})
	awaitState := func(state string) {
		proxy.AwaitMetric(1, "cacheproxy_server_state", "pool=main", "server=s0", "state="+state)
	}
	c := testbed.DialRedis(t, proxy.Addr("main"))
	awaitServer := func(number string) {
		c.Want("OK", "SELECT", number)
		testbed.Eventually(t, "a connection", func() bool { return !c.Do("GET", "k").IsError() })
	}
	outsider := dialDatabase(t, server.Addr, 5)
	outsider.Want("OK", "SET", "k", "theirs")
	converse(t, c, "SET k old0;SELECT 1;SET k old1;SELECT 2;SET k old2", "OK", "OK", "OK", "OK", "OK")

	relay.Cut()
	awaitState("diverted")
	proxy.SetRouting(document("4"))
	converse(t, c, "SET k new2;SELECT 1;GET k;SELECT 3;GET k;SET k new3;SELECT 2;GET k", "OK", "OK", "(nil)", "OK", "(nil)", "OK", "OK", "new2")
	if outages := strings.Count(proxy.StatusText(), `"store"`); outages != 1 {
		t.Errorf("%d outages", outages)
	}
	relay.Heal()
	awaitState("up")
	for number, want := range []string{"old0", "old1", "(nil)"} {
		awaitServer(strconv.Itoa(number))
		c.Want(want, "GET", "k")
	}

	// With too many writes to remember, every database is flushed, even one that an edit is about to drop.
	c.Want("OK", "SET", "k", "old2")
	relay.Cut()
	awaitState("diverted")
	converse(t, c, "SET a 1;SET b 1;SET c 1;SET d 1;SET k new2", "OK", "OK", "OK", "OK", "OK")
	before := proxy.Status().RoutingRevision
	proxy.WriteRouting(document("2"))
	proxy.Signal(syscall.SIGHUP)
	testbed.Eventually(t, "the edit to be read", func() bool { s := proxy.Status(); return !s.Settled || s.RoutingRevision != before })
	relay.Heal()
	testbed.Eventually(t, "the edit to be in force", func() bool { return proxy.Status().RoutingRevision != before })
	awaitState("up")
	proxy.SetRouting(document("3"))
	for number := range 3 {
		awaitServer(strconv.Itoa(number))
		c.Want("(nil)", "GET", "k")
	}
	outsider.Want("theirs", "GET", "k")
}

func TestDatabasesAreReadFromASentinelsReplica(t *testing.T) {
	t.Parallel()
	b := startSentinelBed(t, "databases: 2", "replica_reads: {mode: prefer_replica}")
	c, replica := dialDatabase(t, b.proxy.Addr("main"), 1), dialDatabase(t, b.replica.Addr, 1)
	c.Want("OK", "SET", b.key, "one")
	replica.Want("OK", "CONFIG", "SET", "replica-read-only", "no")
	testbed.Eventually(t, "the write to reach the replica", func() bool { return replica.Do("GET", b.key).Text == "one" })
	replica.Want("OK", "SET", b.key, "the replica's")
	testbed.Eventually(t, "the replica to be read", func() bool { return c.Do("GET", b.key).Text == "the replica's" })
	converse(t, c, "GET "+b.other+";SELECT 0;GET "+b.key, "(nil)", "OK", "kept")
}

func TestAnEditThatNeedsMoreDatabasesThanAServerHasIsNotStored(t *testing.T) {
	t.Parallel()
	etcd, pool := testbed.Etcd(t), testbed.RedisPool("main", testbed.Redis(t, "--databases", "4").Addr, testbed.FreeAddr(t))
	for _, command := range []string{"plan", "apply"} {
		run := runCLI(t, testbed.Routing(pool.With("databases: 5")), command, "-", "--etcd", etcd.Addr)
		if run.code != 1 || !strings.Contains(run.stderr, `server "s0" has no database 4`) {
			t.Errorf("%s: %+v", command, run)
		}
	}
	// The other server is out of reach, which stops nothing.
	if run := runCLI(t, testbed.Routing(pool.With("databases: 4")), "apply", "-", "--if-revision", "0", "--etcd", etcd.Addr); run.code != 0 {
		t.Errorf("%+v", run)
	}
}
