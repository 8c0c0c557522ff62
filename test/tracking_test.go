package e2e

import (
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const flushPush = ">[invalidate (nil)]"

func invalidationOf(key string) string { return ">[invalidate [" + key + "]]" }

func dialTracking(t testing.TB, addr, options string) *testbed.RedisConn {
	t.Helper()
	c := dialRESP3(t, addr)
	wantLast(t, c, "OK", "CLIENT TRACKING ON "+options)
	return c
}

// readPastPushes tries until a read succeeds, and ignores pushes before its reply.
func readPastPushes(t testing.TB, c *testbed.RedisConn, key string) (reply testbed.Reply) {
	t.Helper()
	testbed.Eventually(t, "a read of "+key, func() bool {
		for reply = c.Do("GET", key); reply.Type == '>'; {
			reply = c.Reply()
		}
		return !reply.IsError()
	})
	return reply
}

func TestTrackingOptionsMatchOneRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	var commands []string
	for words := range strings.SplitSeq("CACHING YES;TRACKING MAYBE;TRACKING ON WHAT;TRACKING ON PREFIX a;TRACKING ON OPTIN OPTOUT;"+
		"TRACKING ON BCAST OPTIN;TRACKING ON BCAST PREFIX a PREFIX ab;TRACKING ON OPTIN NOLOOP;CACHING NO;CACHING MAYBE;CACHING YES;"+
		"TRACKING ON OPTOUT;TRACKING ON BCAST;TRACKING OFF;TRACKING ON BCAST PREFIX a;TRACKING ON BCAST PREFIX ab;TRACKING ON BCAST PREFIX b;GETREDIR", ";") {
		commands = append(commands, "CLIENT "+words, "CLIENT TRACKINGINFO")
	}
	for _, version := range []int{2, 3} {
		wantRawReplies(t, dialVersion(t, twins.proxy, version).do(commands...), dialVersion(t, twins.real, version).do(commands...))
	}
}

// All keys with the tag {a} share a feed, so a push that should not come would
// come before the one that is awaited.
func TestTrackingPushesInvalidations(t *testing.T) {
	b := startTxnBed(t, "")
	addr, writer := b.proxy.Addr("main"), testbed.DialRedis(t, testbed.StartProxy(t, b.config).Addr("main"))

	c := dialTracking(t, addr, "")
	c.Want("[(nil) (nil) (nil)]", "MGET", "a", "b", "c")
	for _, key := range []string{"a", "b", "c"} {
		wantLast(t, writer, "OK", "SET {a}unread 1", "SET "+key+" 1")
		wantNext(t, c, invalidationOf(key))
	}
	for _, read := range [][]string{{"MULTI", "GET a", "EXEC"}, {"EVAL return(redis.call('GET',KEYS[1])) 1 a"}} {
		lastReply(c, read...)
		writer.Do("INCR", "a")
		wantNext(t, c, invalidationOf("a"))
	}
	wantLast(t, c, "mine", "SET a mine", "GET a")
	b.direct(2).Want("OK", "FLUSHALL")
	wantNext(t, c, flushPush)
	wantLast(t, c, "(error) ERR …REDIRECT…", "CLIENT TRACKING ON REDIRECT 1")

	for options, reads := range map[string][]string{
		"OPTIN":  {"CLIENT CACHING YES", "MULTI", "PTTL {a}yes", "GET {a}yes", "EXEC", "GET {a}no"},
		"OPTOUT": {"CLIENT CACHING NO", "GET {a}no", "GET {a}yes"},
		"NOLOOP": {"GET {a}no", "SET {a}no mine", "GET {a}yes"},

		"BCAST PREFIX {a}y": {"PING"},
	} {
		c := dialTracking(t, addr, options)
		lastReply(c, reads...)
		wantLast(t, writer, "OK", "SET {a}no 1", "SET {a}yes 1")
		wantNext(t, c, invalidationOf("{a}yes"))
		_ = c.Close()
	}

	c.Want("OK", "CLIENT", "TRACKING", "OFF")
	for server := range b.servers {
		direct := b.direct(server)
		testbed.Eventually(t, "the server to track nobody", func() bool { return direct.Info("tracking_clients") == "0" })
	}
}

func TestReadsThatNoServerTracksAreRevokedAtOnce(t *testing.T) {
	b := startTxnBed(t, "split_transactions")
	c := dialTracking(t, b.proxy.Addr("main"), "OPTIN")
	b.client().Want("1-1", "XADD", "s", "1-1", "f", "v")
	for commands, keys := range map[string]string{
		"CLIENT CACHING YES;MULTI;GET a;GET b;SET c 1;EXEC":  "a b",
		"WATCH a;CLIENT CACHING YES;MULTI;GET a;EXEC":        "a",
		"CLIENT CACHING YES;MULTI;GET a;PUBLISH news m;EXEC": "a",
		"CLIENT CACHING YES;XREAD BLOCK 0 STREAMS s 0":       "s",
	} {
		wantLast(t, c, "[…", strings.Split(commands, ";")...)
		c.Send(respPipeline("PING"))
		wantNext(t, c, invalidationOf(keys), "PONG")
	}
	wantLast(t, c, "[…", "MULTI", "GET a", "GET b", "EXEC")
	c.Want("PONG", "PING")
}

func TestTrackingFlushesAfterAReconnect(t *testing.T) {
	b := startTxnBed(t, "")
	c, broadcast := dialTracking(t, b.proxy.Addr("main"), ""), dialTracking(t, b.proxy.Addr("main"), "BCAST")
	c.Want("(nil)", "GET", "b")
	b.restart(0, "b")
	wantNext(t, c, flushPush)
	// Once for the loss, and once for what changed before it could listen again.
	wantNext(t, broadcast, flushPush, flushPush)
	readPastPushes(t, c, "b")
	b.direct(0).Want("OK", "SET", protocol.ReservedPrefix+"copy", "1")
	b.client().Want("OK", "SET", "b", "1")
	wantNext(t, c, invalidationOf("b"))
	wantNext(t, broadcast, invalidationOf("b"))
}

func TestTrackingFlushesAfterAReshard(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	key, writer := b.movingTo(b.pool(4), reshardKeys("k", 50))[0], testbed.DialRedis(t, b.addr(1))
	for _, pool := range []testbed.Pool{b.pool(4), b.pool(3, "reshard: swap")} {
		clients := []*testbed.RedisConn{dialTracking(t, b.addr(0), ""), dialTracking(t, b.addr(0), "BCAST")}
		// The key is absent, so no server has anything to say of it.
		clients[0].Want("(nil)", "GET", key)
		b.await(b.put(pool))
		for _, c := range clients {
			wantNext(t, c, flushPush)
			readPastPushes(t, c, key)
		}
		writer.Want("OK", "SET", key, "v")
		for _, c := range clients {
			wantNext(t, c, invalidationOf(key))
		}
		writer.Want("1", "DEL", key)
	}
}

func TestTrackingFlushesAfterAFailover(t *testing.T) {
	t.Parallel()
	b := &outageBed{T: t, servers: []*testbed.Server{testbed.Redis(t), testbed.Redis(t)}}
	b.pool = testbed.RedisPool("main", b.servers[0].Addr, b.servers[1].Addr)
	b.gutterPool = testbed.RedisPool("gutter", testbed.Redis(t).Addr)
	b.join(testbed.ProxyConfig{Routing: b.document("failover: {to: gutter, ttl: 10m}")})
	key, writer := b.keysOf(0, 1)[0], b.users[0]
	writer.write("old", key)
	c := dialTracking(t, b.proxies[0].Addr("main"), "")
	readPastPushes(t, c, key)

	b.servers[0].Pause()
	writer.write("diverted", key)
	wantNext(t, c, flushPush)
	if got := readPastPushes(t, c, key).Text; got != "diverted" {
		t.Fatalf("read %q from the stand-in", got)
	}
	wantNext(t, c, invalidationOf(key)) // which nothing tracks there

	b.servers[0].Resume()
	b.awaitState("up")
	for push := ""; push != flushPush; { // the server first tells of its own clean-up
		push = c.Reply().String()
	}
	readPastPushes(t, c, key)
	writer.write("new", key)
	wantNext(t, c, ">[invalidate …")
}

// A client that caches until it is told otherwise must end up with each value.
func TestCachingClientNeverKeepsAnOldValue(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	key := b.movingTo(b.pool(4), reshardKeys("k", 50))[0]
	hot := "hot_keys: {mode: copy, copy_ttl: 10m, pinned: [" + key + "]}"
	b.await(b.put(b.pool(3, hot)))
	c, writer, plain := dialTracking(t, b.addr(0), ""), testbed.DialRedis(t, b.addr(1)), testbed.DialRedis(t, b.addr(0))
	cached := readPastPushes(t, c, key).Text
	for step := range 300 {
		if step%100 == 50 {
			b.put(b.pool(4-step/100%2, hot))
		}
		for range 3 {
			plain.Do("GET", key) // which fills the copies
		}
		value := strconv.Itoa(step)
		writer.Want("OK", "SET", key, value)
		for cached != value {
			wantNext(t, c, ">[invalidate …")
			cached = readPastPushes(t, c, key).Text
		}
	}
}

func TestTrackingOutlastsAChangeOfReplicas(t *testing.T) {
	t.Parallel()
	primary := testbed.Redis(t)
	replica := startReplica(t, primary.Addr)
	plain := replicatedProxy(t, "{mode: prefer_replica}", primary.Addr, replica.Addr)
	awaitReadsFrom(t, plain, "k", replica.Addr)
	c := dialTracking(t, plain.RemoteAddr().String(), "")
	c.Want("v", "GET", "k")

	testbed.DialRedis(t, replica.Addr).Want("OK", "REPLICAOF", "NO", "ONE")
	awaitReadsFrom(t, plain, "k", primary.Addr)
	plain.Want("OK", "SET", "k", "w")
	wantNext(t, c, invalidationOf("k"))
}

func TestTrackingFlushesWhenASlotMoves(t *testing.T) {
	t.Parallel()
	cluster, key := startCluster(t, 3), keyOn(0, "absent")
	c := dialTracking(t, cluster.proxy().Addr("main"), "")
	c.Want("(nil)", "GET", key)
	cluster.beginMigration(key, 0, 1).finish()
	wantNext(t, c, flushPush)
}
