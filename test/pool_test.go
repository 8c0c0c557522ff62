package e2e

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// shortTimeout is for tests that must see a request time out. On a loaded
// machine any request may, so they retry those that should succeed.
const shortTimeout = "timeout: 200ms"

func proxyOver(t *testing.T, pools ...testbed.Pool) *testbed.Proxy {
	t.Helper()
	return testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pools...)})
}

// retryUntilServed repeats a command while it fails; its first other reply must be want.
func retryUntilServed(t *testing.T, c *testbed.RedisConn, want string, args ...string) {
	t.Helper()
	var reply testbed.Reply
	testbed.Eventually(t, fmt.Sprint(args, " to be served"), func() bool {
		reply = c.Do(args...)
		return !reply.IsError()
	})
	if reply.String() != want {
		t.Fatalf("%q: got %q, want %q", args, reply, want)
	}
}

func requireErrorReply(t *testing.T, reply testbed.Reply, mentions string) {
	t.Helper()
	if !reply.IsError() || !strings.Contains(reply.Text, mentions) {
		t.Fatalf("got %.200q, want an error that mentions %q", reply, mentions)
	}
}

// storeOnEachOfTwo returns one key that the proxy stored on first and one that
// it stored elsewhere. Each holds its own name.
func storeOnEachOfTwo(t *testing.T, c *testbed.RedisConn, first *testbed.Server) (onFirst, onSecond string) {
	t.Helper()
	direct := testbed.DialRedis(t, first.Addr)
	for i := 0; onFirst == "" || onSecond == ""; i++ {
		if i == 100 {
			t.Fatal("100 keys all went to one server")
		}
		key := fmt.Sprint("key", i)
		retryUntilServed(t, c, "OK", "SET", key, key)
		if direct.Do("GET", key).Null {
			onSecond = key
		} else {
			onFirst = key
		}
	}
	return onFirst, onSecond
}

func TestClientsShareAFewBackendConnections(t *testing.T) {
	t.Parallel()
	redis := testbed.Redis(t)
	direct := testbed.DialRedis(t, redis.Addr)
	direct.Want("OK", "CONFIG", "RESETSTAT")
	proxy := proxyOver(t, testbed.RedisPool("main", redis.Addr))

	// Each client overwrites one key, so a reordered pipeline shows in the values.
	const rounds = 20
	clients := make([]*testbed.RedisConn, 200)
	for i := range clients {
		clients[i] = testbed.DialRedis(t, proxy.Addr("main"))
	}
	for i, c := range clients {
		var pipeline strings.Builder
		for round := range rounds {
			key := strconv.Itoa(i)
			pipeline.WriteString(testbed.Command("SET", key, fmt.Sprintf("%03d-%02d", i, round)) + "PING\r\n" + testbed.Command("GET", key))
		}
		c.Send(pipeline.String())
	}
	for i, c := range clients {
		for round := range rounds {
			c.Expect(fmt.Sprintf("+OK\r\n+PONG\r\n$6\r\n%03d-%02d\r\n", i, round))
		}
	}
	if made, _ := strconv.Atoi(direct.Info("total_connections_received")); made < 1 || made > 8 {
		t.Errorf("200 clients on 2 loops made %d connections to the backend, want 1 to 8", made)
	}
}

func TestUnixSocketsOnBothSides(t *testing.T) {
	t.Parallel()
	redis := testbed.Start(t, localserver.Redis(testbed.UnixAddr(t)))
	memcached := testbed.Start(t, localserver.Memcached(testbed.UnixAddr(t)))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", redis.Addr), testbed.MemcachedPool("pages", memcached.Addr)),
		Listeners: []testbed.Listener{
			{Protocol: "redis", Pool: "main", Addr: testbed.UnixAddr(t)},
			{Protocol: "memcached", Pool: "pages", Addr: testbed.UnixAddr(t)},
		},
	})
	testbed.DialRedis(t, proxy.Addr("main")).Want("OK", "SET", "k", "v")
	testbed.DialRedis(t, redis.Addr).Want("v", "GET", "k")
	testbed.DialMemcached(t, proxy.Addr("pages")).Set("k", "v")
	if value, _ := testbed.DialMemcached(t, memcached.Addr).Get("k"); value != "v" {
		t.Errorf("memcached holds %q, want v", value)
	}

	proxy.Restart() // over the socket files that a crash leaves behind
	testbed.DialRedis(t, proxy.Addr("main")).Want("v", "GET", "k")
}

func TestPausedServerFailsOnlyItsOwnRequestsInOrder(t *testing.T) {
	t.Parallel()
	paused, healthy := testbed.Redis(t), testbed.Redis(t)
	proxy := proxyOver(t, testbed.RedisPool("main", paused.Addr, healthy.Addr).With("timeout: 1s"))
	c := testbed.DialRedis(t, proxy.Addr("main"))
	slow, fine := storeOnEachOfTwo(t, c, paused)

	paused.Pause()
	c.Send(testbed.Command("GET", slow) + testbed.Command("GET", fine) + testbed.Command("MGET", fine, slow, fine) +
		testbed.Command("MSET", slow, slow, fine, fine) + testbed.Command("ECHO", "last"))
	requireErrorReply(t, c.Reply(), "timed out")
	if got := c.Reply().String(); got != fine {
		t.Errorf("GET on the healthy server: got %q, want %q", got, fine)
	}
	requireErrorReply(t, c.Reply(), "timed out")
	requireErrorReply(t, c.Reply(), "timed out")
	c.Expect("$4\r\nlast\r\n")

	paused.Resume()
	retryUntilServed(t, c, fmt.Sprintf("[%s (nil) %s %[1]s]", slow, fine), "MGET", slow, "none", fine, slow)
}

func TestSplitCommandGetsOneErrorWhenAServerIsDown(t *testing.T) {
	t.Parallel()
	down, healthy := testbed.Redis(t), testbed.Redis(t)
	proxy := proxyOver(t, testbed.RedisPool("main", down.Addr, healthy.Addr))
	c := testbed.DialRedis(t, proxy.Addr("main"))
	lost, fine := storeOnEachOfTwo(t, c, down)

	down.Kill()
	for _, command := range []string{"MGET", "EXISTS", "TOUCH", "DEL", "UNLINK"} {
		requireErrorReply(t, c.Do(command, fine, lost), `"s0"`)
	}
	requireErrorReply(t, c.Do("MSET", lost, "1", fine, "2"), `"s0"`)
	c.Want("OK", "SET", fine, "3")
	c.Want("[3 3]", "MGET", fine, fine)
}

func TestLateReplyReachesNobody(t *testing.T) {
	t.Parallel()
	const late = "$10\r\nlate-value\r\n"
	for name, sentInTime := range map[string]int{"whole": 0, "rest of a bulk": 9} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			release := make(chan struct{})
			backend := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
				if key := args[len(args)-1]; key != "slow" {
					conn.WriteBulkString(key)
					return
				}
				_, _ = io.WriteString(conn.NetConn(), late[:sentInTime])
				<-release
				conn.WriteRaw([]byte(late[sentInTime:]))
			})
			proxy := testbed.StartProxy(t, testbed.ProxyConfig{
				Routing: testbed.Routing(testbed.RedisPool("main", backend).With(shortTimeout)),
				Threads: 1, // so that both clients share a connection
			})
			first, second := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
			retryUntilServed(t, first, "warm", "GET", "warm")

			requireErrorReply(t, first.Do("GET", "slow"), "timed out")
			second.Send(testbed.Command("GET", "second"))
			close(release)
			if reply := second.Reply(); !reply.IsError() && reply.Text != "second" {
				t.Fatalf("the second client got %q", reply)
			}
			retryUntilServed(t, first, "first", "GET", "first")
			retryUntilServed(t, second, "again", "GET", "again")
		})
	}
}

func TestRepliesForClientsThatLeftReachNobody(t *testing.T) {
	t.Parallel()
	redis := testbed.Redis(t)
	proxy := proxyOver(t, testbed.RedisPool("main", redis.Addr))
	stays := testbed.DialRedis(t, proxy.Addr("main"))
	stays.Want("OK", "MSET", "theirs", "theirs", "mine", "mine")
	descriptors := proxy.Metric("process_open_fds")

	const leavers = 300
	redis.Pause()
	for range leavers {
		c := testbed.Dial(t, proxy.Addr("main"))
		c.Send(testbed.Command("GET", "theirs"))
		_ = c.Close()
	}
	proxy.AwaitMetric(1+leavers, "cacheproxy_server_requests_total")
	stays.Send(testbed.Command("GET", "mine"))
	redis.Resume()
	stays.Expect("$4\r\nmine\r\n")

	proxy.AwaitMetric(1, "cacheproxy_client_connections")
	proxy.AwaitMetric(0, "cacheproxy_buffer_bytes")
	testbed.Eventually(t, "the clients' descriptors to be closed", func() bool {
		const otherLoopsBackend = 1
		open := proxy.Metric("process_open_fds")
		return open > 0 && open <= descriptors+otherLoopsBackend
	})
}

func TestSurplusReplyReachesNobody(t *testing.T) {
	t.Parallel()
	backend := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
		key := args[len(args)-1]
		conn.WriteBulkString(key)
		if key == "twice" {
			conn.WriteBulkString("surplus")
		}
	})
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.RedisPool("main", backend)), Threads: 1})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	requireErrorReply(t, c.Do("GET", "twice"), "may have taken effect")
	c.Want("next", "GET", "next")
	proxy.AwaitMetric(2, "cacheproxy_server_connects_total")
}

func TestBadMemcachedSetCannotShiftAnotherClientsReplies(t *testing.T) {
	t.Parallel()
	memcached := testbed.Memcached(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.MemcachedPool("pages", memcached.Addr)), Threads: 1})
	good := testbed.DialMemcached(t, proxy.Addr("pages"))
	good.Set("p", "P")
	good.Set("q", "Q")

	// memcached answers each of these twice.
	for _, input := range []string{
		"set a\x00b 0 0 1\r\nx\r\n",
		"set a 0 99999999999999999999 1\r\nx\r\n",
		"set a b 0 0 1\r\nx\r\n",
		"set " + strings.Repeat("k", 251) + " 0 0 1\r\nx\r\n",
		"set a 0 0 1\r\nabc\r\n",
	} {
		bad := testbed.DialMemcached(t, proxy.Addr("pages"))
		memcached.Pause() // anything forwarded stays ahead of the other client's gets
		bad.Send(input)
		if reply := bad.Line(); !strings.Contains(reply, "ERROR") {
			t.Errorf("%.40q: got %q, want an error", input, reply)
		}
		good.Send("get p\r\nget q\r\n")
		memcached.Resume()
		good.Expect("VALUE p 0 1\r\nP\r\nEND\r\nVALUE q 0 1\r\nQ\r\nEND\r\n")
	}
}

func TestWriteThatMayHaveBeenSentIsNotRetried(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(redcon.Conn){
		"connection lost": func(conn redcon.Conn) { _ = conn.NetConn().Close() },
		"no reply":        func(redcon.Conn) {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var increments atomic.Int64
			backend := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
				if args[0] == "INCR" {
					increments.Add(1)
					fault(conn)
				} else {
					conn.WriteInt64(increments.Load())
				}
			})
			c := testbed.DialRedis(t, proxyOver(t, testbed.RedisPool("main", backend).With("timeout: 500ms")).Addr("main"))
			retryUntilServed(t, c, "0", "GET", "n")
			requireErrorReply(t, c.Do("INCR", "n"), "may")
			retryUntilServed(t, c, "1", "GET", "n")
		})
	}
}

func TestSilentlyDroppedIdleConnectionIsReplacedUnseen(t *testing.T) {
	t.Parallel()
	relay := testbed.StartRelay(t, testbed.Redis(t).Addr)
	pool := testbed.RedisPool("main", relay.Addr).With("timeout: 2s")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Threads: 1})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "SET", "k", "v")
	relay.BlackHole()
	relay.Heal()
	proxy.AwaitMetric(2, "cacheproxy_server_connects_total")
	c.Want("v", "GET", "k")
}

func TestReconnects(t *testing.T) {
	t.Parallel()
	redis := testbed.Redis(t)
	relay := testbed.StartRelay(t, redis.Addr)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", redis.Addr), testbed.RedisPool("far", relay.Addr).With(shortTimeout)),
		Threads: 1,
	})
	c, far := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("far"))
	c.Want("OK", "SET", "k", "v")

	t.Log("an idle connection that the server closes is replaced unseen")
	testbed.DialRedis(t, redis.Addr).Do("CLIENT", "KILL", "TYPE", "normal")
	proxy.AwaitMetric(2, "cacheproxy_server_connects_total", "pool=main")
	c.Want("v", "GET", "k")

	for name, breakNetwork := range map[string]func(){"cut": relay.Cut, "stalled": relay.Stall, "black-holed": relay.BlackHole} {
		t.Log("the network is", name)
		retryUntilServed(t, far, "v", "GET", "k")
		breakNetwork()
		requireErrorReply(t, far.Do("GET", "none"), `"s0"`)
		relay.Heal()
		retryUntilServed(t, far, "v", "GET", "k")
	}

	t.Log("the server crashes and comes back")
	redis.Kill()
	requireErrorReply(t, c.Do("GET", "k"), `"s0"`)
	redis.Restart()
	retryUntilServed(t, c, "(nil)", "GET", "k")
}

func TestFullServerIsUsedOnceItHasRoom(t *testing.T) {
	t.Parallel()
	redis := testbed.Redis(t)
	direct := testbed.DialRedis(t, redis.Addr)
	direct.Want("OK", "SET", "k", "v")
	direct.Want("OK", "CONFIG", "SET", "maxclients", "1")
	c := testbed.DialRedis(t, proxyOver(t, testbed.RedisPool("main", redis.Addr)).Addr("main"))

	requireErrorReply(t, c.Do("GET", "k"), "")
	c.Want("PONG", "PING")
	direct.Want("OK", "CONFIG", "SET", "maxclients", "100")
	retryUntilServed(t, c, "v", "GET", "k")
}

func TestStartsWithServersDownOrUnresolvable(t *testing.T) {
	t.Parallel()
	redisAddr, memcachedAddr := testbed.FreeAddr(t), testbed.FreeAddr(t)
	// Go's resolver refuses a label this long without asking any name server.
	unresolvable := strings.Repeat("x", 64) + ".invalid:6379"
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", strings.Replace(redisAddr, "127.0.0.1", "localhost", 1)),
			testbed.MemcachedPool("pages", memcachedAddr),
			testbed.RedisPool("nameless", unresolvable),
		),
		Env: []string{"GODEBUG=netdns=go"},
	})
	c, pages := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialMemcached(t, proxy.Addr("pages"))
	requireErrorReply(t, c.Do("GET", "k"), "unavailable")
	requireErrorReply(t, testbed.DialRedis(t, proxy.Addr("nameless")).Do("GET", "k"), "unavailable")
	if reply := pages.Do("set k 0 0 1 noreply", "v", "get k"); !strings.HasPrefix(reply, "SERVER_ERROR ") {
		t.Fatalf("get from a server that is down: got %q", reply)
	}
	if reply := pages.Do("version"); !strings.HasPrefix(reply, "VERSION ") {
		t.Fatalf("the failed noreply set was answered: got %q", reply)
	}

	testbed.Start(t, localserver.Redis(redisAddr))
	testbed.Start(t, localserver.Memcached(memcachedAddr))
	retryUntilServed(t, c, "OK", "SET", "k", "v")
	testbed.Eventually(t, "memcached to be used", func() bool { return pages.Do("get k") == "END" })
}
