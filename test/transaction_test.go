package e2e

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A txnBed is proxies over three servers placed by slots, where the keys b, c
// and a are on the first, second and third.
type txnBed struct {
	*testing.T
	servers []*testbed.Server
	proxy   *testbed.Proxy
	config  testbed.ProxyConfig
}

func startTxnBed(t *testing.T, allow string) *txnBed {
	t.Parallel()
	b, pool := &txnBed{T: t}, testbed.RedisPool("main").With("placement: slots")
	for range 3 {
		server := testbed.Redis(t)
		b.servers, pool.Servers = append(b.servers, server), append(pool.Servers, server.Addr)
	}
	listeners := []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: "allow: [" + allow + "]"}}
	b.config = testbed.ProxyConfig{Routing: testbed.Routing(pool), Listeners: listeners, Threads: 1}
	b.proxy = testbed.StartProxy(t, b.config)
	return b
}

func (b *txnBed) client() *testbed.RedisConn { return testbed.DialRedis(b, b.proxy.Addr("main")) }

func (b *txnBed) direct(server int) *testbed.RedisConn {
	return testbed.DialRedis(b, b.servers[server].Addr)
}

// restart returns once the proxy reaches the server, which holds key, again.
func (b *txnBed) restart(server int, key string) {
	b.servers[server].Restart()
	c := b.client()
	testbed.Eventually(b, "the server to be back", func() bool { return !c.Do("GET", key).IsError() })
}

// lastReply pipelines commands, and returns the reply to the last.
func lastReply(c *testbed.RedisConn, commands ...string) string {
	c.Send(respPipeline(commands...))
	for range commands[1:] {
		c.Reply()
	}
	return c.Reply().String()
}

// wantLast is lastReply, for a reply that must match a pattern in which … is any text.
func wantLast(t testing.TB, c *testbed.RedisConn, want string, commands ...string) {
	t.Helper()
	if got := lastReply(c, commands...); !fitsPattern(got, want) {
		t.Fatalf("%.200q: got %.400q, want %q", commands, got, want)
	}
}

func fitsPattern(got, want string) bool {
	head, rest, open := strings.Cut(want, "…")
	left, matches := strings.CutPrefix(got, head)
	for part := range strings.SplitSeq(rest, "…") {
		_, after, found := strings.Cut(left, part)
		left, matches = after, matches && found
	}
	return matches && (open || got == want)
}

func TestTransactionsMatchOneRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	for _, script := range []string{
		"MULTI;SET t 1;INCR t;LPUSH t x;GET t;MGET t {t}2;EXEC;GET t",
		"MULTI;SET t 1;NOPE x;SET t 2;EXEC;GET t;MULTI;GET;EXEC",
		"EXEC;DISCARD;UNWATCH;MULTI;EXEC;MULTI;MULTI;WATCH t;SET t 1;EXEC",
		"MULTI;SET t 1;DISCARD;GET t;MULTI;SET t 1;EXEC now;GET t",
		"MULTI;PING;PING hi;ECHO ho;SELECT 0;UNWATCH;EXEC",
		"MULTI;BLPOP t 0;RPUSH t x;BLPOP t 0;XREAD BLOCK 0 STREAMS {t}s 0;EXEC",
		"MULTI;PUBLISH news 1;SET t 1;PUBLISH more 2;GET t;EXEC;MULTI;PUBLISH news 1;EXEC",
		"WATCH w;SET w 1;MULTI;GET w;EXEC;MULTI;GET w;EXEC",
		"SET w 1;WATCH w {w}2;WATCH {w}3;GET w;MULTI;INCR w;EXEC;WATCH w;MULTI;EXEC",
		"WATCH w;SET w 1;UNWATCH;WATCH {w}2;MULTI;INCR w;EXEC",
		"WATCH w;SET w 1;MULTI;DISCARD;WATCH {w}2;MULTI;INCR w;EXEC",
		"WATCH w;SET w 1;MULTI;PUBLISH news 1;EXEC;WATCH w;SET w 2;MULTI;NOPE x;EXEC",
		"WATCH w;SET w 1;MULTI;SET w 2;RESET;EXEC;MULTI;GET w;EXEC",
		"MULTI;SET t 1;QUIT;EXEC",
	} {
		input := respPipeline(strings.Split(script, ";")...)
		if !twins.judges(input) {
			continue
		}
		twins.compare(input, []int{len(input) / 2})

		// HELLO's own reply differs, so only what follows it is compared.
		inRESP3 := func(addr string) string {
			_, after, _ := strings.Cut(twins.play(addr, respPipeline("HELLO 3", "ECHO start")+input), "start")
			return after
		}
		if got, want := inRESP3(twins.proxy), inRESP3(twins.real); got != want || want == "" {
			t.Errorf("%s in RESP3:\nproxy %q\nredis %q", script, got, want)
		}
	}
	twins.compare("MULTI\r\n\r\nSET t \"a b\"\r\nPING\r\nGET t\r\nEXEC\r\n", nil)
}

func TestTransactionsAcrossServersRunNothing(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	const refusal = "(error) CROSSSLOT …allow: [split_transactions]"
	wantLast(t, c, refusal, "MULTI", "SET a 1", "SET b 1", "EXEC")
	wantLast(t, c, refusal, "MULTI", "MSET a 1 b 1", "EXEC")
	wantLast(t, c, refusal, "WATCH a", "MULTI", "SET b 1", "EXEC")
	wantLast(t, c, "(error) CROSSSLOT …", "WATCH a b")
	wantLast(t, c, "(error) EXECABORT …WATCH failed", "MULTI", "SET a 1", "EXEC")
	for _, refused := range []string{"DBSIZE", "SUBSCRIBE news", "CONFIG SET save 1", "GET " + protocol.ReservedPrefix} {
		wantLast(t, c, "(error) EXECABORT …", "MULTI", "SET a 1", refused, "EXEC")
	}
	c.Want("0", "EXISTS", "a", "b")
}

func TestTransactionsAreBounded(t *testing.T) {
	c := startTxnBed(t, "").client()
	c.Want("OK", "MULTI")
	value := strings.Repeat("v", 8<<20)
	for range 15 {
		c.Want("QUEUED", "SET", "a", value)
	}
	wantLast(t, c, "(error) ERR …limit of 128 MiB", "SET a "+value)
	wantLast(t, c, "(error) EXECABORT …", "EXEC")
	c.Want("0", "EXISTS", "a")
}

func TestOpenTransactionsCountTowardsTheProcessBuffer(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {process_buffer: 4MiB}")
	modest, hoarder := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
	set := "SET k " + strings.Repeat("v", 100_000)
	for range 6 { // each gives its room back
		wantLast(t, modest, "OK", slices.Concat([]string{"MULTI"}, slices.Repeat([]string{set}, 10), []string{"DISCARD"})...)
	}
	wantLast(t, modest, "QUEUED", "MULTI", set)
	_, _ = hoarder.Write([]byte("MULTI\r\n" + strings.Repeat(respPipeline(set), 60))) // the proxy may hang up first
	proxy.AwaitMetric(1, "cacheproxy_client_connections_dropped_total", "reason=memory")
	modest.Want("[OK]", "EXEC")
}

func TestTransactionsThatABackendRejectsLeaveItInStep(t *testing.T) {
	b := startTxnBed(t, "")
	c, other := b.client(), b.client()
	b.direct(2).Want("OK", "ACL", "SETUSER", "default", "-incr")
	wantLast(t, c, "(error) EXECABORT …", "MULTI", "SET a 1", "INCR a", "EXEC")
	other.Want("(nil)", "GET", "a")

	b.direct(0).Want("OK", "ACL", "SETUSER", "default", "-exec")
	wantLast(t, c, "(error) EXECABORT …", "MULTI", "SET b 1", "BLPOP {b}list 0", "EXEC")
	other.Want("(nil)", "GET", "b")

	// A server that refuses MULTI runs the rest one by one, as for any pipeline.
	b.direct(1).Want("OK", "ACL", "SETUSER", "default", "-multi")
	wantLast(t, c, "(error) ERR EXEC without MULTI", "MULTI", "GET c", "GET c", "EXEC")
	other.Want("1", "INCR", "c")
}

func TestSplitTransactionsMatchOneRedis(t *testing.T) {
	b := startTxnBed(t, "split_transactions")
	c, single := b.client(), testbed.DialRedis(t, testbed.Redis(t).Addr)
	random := rand.New(rand.NewPCG(5, 9))
	forms := []string{"SET k 1", "INCR k", "GET k", "LPUSH k x", "MSET k 2 k 3 k 4", "MGET k k k k", "DEL k k", "EXISTS k k k", "PING", "PUBLISH k m"}
	for range 200 {
		commands := []string{"MULTI"}
		for range random.IntN(8) {
			command := forms[random.IntN(len(forms))]
			for strings.Contains(command, "k") {
				command = strings.Replace(command, "k", string(rune('a'+random.IntN(6))), 1)
			}
			commands = append(commands, command)
		}
		commands = append(commands, "EXEC")
		wantLast(t, c, lastReply(single, commands...), commands...)
	}
}

func TestSplitTransactionsFailByServer(t *testing.T) {
	b := startTxnBed(t, "split_transactions")
	c := b.client()
	wantLast(t, c, "(error) CROSSSLOT …nothing was run", "MULTI", "SET c 1", "RENAME a b", "EXEC")
	wantLast(t, c, "(nil)", "WATCH a", "SET a 1", "MULTI", "SET c 1", "SET a 2", "EXEC")
	c.Want("[1 (nil)]", "MGET", "a", "c")
	wantLast(t, c, "[OK 2]", "WATCH a", "MULTI", "SET c 1", "INCR a", "EXEC")

	b.direct(0).Want("OK", "CONFIG", "SET", "maxmemory", "1")
	wantLast(t, c, "[3 (error) EXECABORT … (error) EXECABORT … 5]", "MULTI", "INCR a", "SET b 1", "MSET b 1 c 5", "GET c", "EXEC")
}

func TestWatchEndsWithItsConnection(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	c.Want("OK", "WATCH", "a")
	b.restart(2, "a")
	wantLast(t, c, "(nil)", "MULTI", "SET a 1", "EXEC")

	server := b.direct(2)
	before, _ := strconv.Atoi(server.Info("total_connections_received"))
	for range 50 {
		wantLast(t, c, "[OK]", "WATCH a", "MULTI", "SET a 1", "EXEC")
	}
	if after, _ := strconv.Atoi(server.Info("total_connections_received")); after > before+5 { // probes of the restarted server count too
		t.Errorf("50 watches, one after another, took %d connections", after-before)
	}
}

// incrementByWatch adds one to a key as optimistic clients do, and reports whether it did.
func incrementByWatch(c *testbed.RedisConn, key string) (done bool, err error) {
	var reply testbed.Reply
	try := func(args ...string) {
		if err == nil {
			if reply, err = c.Try(args...); reply.IsError() {
				err = fmt.Errorf("%s: %s", args[0], reply)
			}
		}
	}
	try("WATCH", key)
	try("GET", key)
	value, _ := strconv.Atoi(reply.Text)
	try("MULTI")
	try("SET", key, strconv.Itoa(value+1))
	try("EXEC")
	return err == nil && !reply.Null, err
}

func incrementByMulti(c *testbed.RedisConn, key string) (done bool, err error) {
	var reply testbed.Reply
	for _, args := range [][]string{{"MULTI"}, {"INCRBY", key, "2"}, {"DECR", key}, {"EXEC"}} {
		if reply, err = c.Try(args...); err != nil || reply.IsError() {
			return false, fmt.Errorf("%s: %s, %w", args[0], reply, err)
		}
	}
	return true, nil
}

// countByEveryMeans has clients of both proxies add to counters until stop is
// called, which requires commits from each client and checks the sums. After each
// step a client reads through the other proxy.
func countByEveryMeans(b *reshardBed, keys []string) (steps *atomic.Int64, stop func()) {
	steps = new(atomic.Int64)
	sums := make([]atomic.Int64, len(keys))
	var stopped atomic.Bool
	var clients sync.WaitGroup
	means := []func(*testbed.RedisConn, string) (bool, error){
		incrementByWatch, incrementByWatch, incrementByMulti, incrementByScript(b, smallIncrement), incrementByScript(b, largeIncrement),
	}
	commits := make([]atomic.Int64, len(means))
	for i, increment := range means {
		writer, reader := testbed.DialRedis(b, b.addr(i%2)), testbed.DialRedis(b, b.addr(1-i%2))
		clients.Go(func() {
			for at := 0; !stopped.Load(); at = (at + 1) % len(keys) {
				done, err := increment(writer, keys[at])
				if err != nil {
					b.Error(err)
					return
				}
				if done {
					sums[at].Add(1)
					commits[i].Add(1)
				}
				for range 4 { // so that a copy is filled and read between two writes
					least := sums[at].Load()
					reply, err := reader.Try("GET", keys[at])
					if got, _ := strconv.ParseInt(reply.Text, 10, 64); err != nil || got < least {
						b.Errorf("read %v, %v after %d increments", reply, err, least)
						return
					}
					steps.Add(1)
				}
			}
		})
	}
	halt := func() { stopped.Store(true); clients.Wait() }
	b.Cleanup(halt)
	return steps, func() {
		for i := range commits {
			testbed.Eventually(b, fmt.Sprint("commits by client ", i), func() bool { return b.Failed() || commits[i].Load() >= 5 })
		}
		halt()
		c := testbed.DialRedis(b, b.addr(0))
		for at, key := range keys {
			c.Want(strconv.FormatInt(sums[at].Load(), 10), "INCRBY", key, "0")
		}
	}
}

func TestTransactionsAndScriptsNeverLeaveAStaleCopy(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	b.await(b.put(b.pool(3, "hot_keys: {mode: copy, copy_ttl: 10m, pinned: [h0, h1, h2]}")))
	steps, stop := countByEveryMeans(b, reshardKeys("h", 3))
	testbed.Eventually(t, "many steps, with copies in use", func() bool {
		return t.Failed() || steps.Load() > 2000 && b.proxies[0].Metric(copyHitsMetric) > 10 && b.proxies[1].Metric(copyHitsMetric) > 10
	})
	stop()
}

func TestTransactionsAndScriptsStayExactInAReshard(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	keys := reshardKeys("n", 20)
	b.write(b.addr(0), reshardKeys("idle", 500), "idle")
	watcher, absent := testbed.DialRedis(t, b.addr(0)), b.movingTo(b.pool(5), reshardKeys("absent", 50))[0]
	watcher.Want("OK", "WATCH", absent)

	_, stop := countByEveryMeans(b, keys)
	b.await(b.put(b.pool(5, "reshard_rate: 700")))
	b.write(b.addr(1), []string{absent}, "theirs")
	b.await(b.put(b.pool(3)))
	stop()
	wantLast(t, watcher, "(nil)", "MULTI", "SET "+absent+" mine", "EXEC")
}
