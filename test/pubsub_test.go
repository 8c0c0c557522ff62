package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A listeningClient has the three kinds of subscription to each of some channels.
type listeningClient struct {
	*testbed.RedisConn
	t    *testing.T
	mark string // of a push
}

func dialRESP3(t testing.TB, addr string) *testbed.RedisConn {
	t.Helper()
	c := testbed.DialRedis(t, addr)
	wantLast(t, c, "[…proto 3…", "HELLO 3")
	return c
}

func listenInBothVersions(t *testing.T, addr string, channels []string) []listeningClient {
	clients := []listeningClient{{testbed.DialRedis(t, addr), t, ""}, {dialRESP3(t, addr), t, ">"}}
	for _, c := range clients {
		names := strings.Join(channels, " ")
		c.Send(respPipeline("SUBSCRIBE "+names, "SSUBSCRIBE "+names, "PSUBSCRIBE *"))
		for _, verb := range []string{"subscribe", "ssubscribe"} {
			for i, channel := range channels {
				wantNext(t, c.RedisConn, fmt.Sprintf("%s[%s %s %d]", c.mark, verb, channel, i+1))
			}
		}
		wantNext(t, c.RedisConn, fmt.Sprintf("%s[psubscribe * %d]", c.mark, len(channels)+1))
	}
	return clients
}

// wantEachMessageOnce publishes on each channel, and requires no other push.
func wantEachMessageOnce(publisher *testbed.RedisConn, clients []listeningClient, channels []string, text string) {
	for _, channel := range channels {
		publisher.Want(strconv.Itoa(2*len(clients)), "PUBLISH", channel, text)
		publisher.Want(strconv.Itoa(len(clients)), "SPUBLISH", channel, text)
		for _, c := range clients {
			for _, kind := range []string{"message", "pmessage *", "smessage"} {
				wantNext(c.t, c.RedisConn, fmt.Sprintf("%s[%s %s %s]", c.mark, kind, channel, text))
			}
		}
	}
}

// awaitSubscribers waits until the servers hold, between them, one subscription
// of each kind to each channel for each client.
func awaitSubscribers(t *testing.T, servers []*testbed.Server, clients, channels int) {
	t.Helper()
	var directs []*testbed.RedisConn
	for _, server := range servers {
		directs = append(directs, testbed.DialRedis(t, server.Addr))
	}
	want := map[string]int{"sub": clients * channels, "ssub": clients * channels, "psub": clients * len(servers)}
	testbed.Eventually(t, "the subscriptions to be in place", func() bool {
		got := map[string]int{}
		for _, direct := range directs {
			for field := range strings.FieldsSeq(direct.Do("CLIENT", "LIST").Text) {
				name, value, _ := strings.Cut(field, "=")
				count, _ := strconv.Atoi(value)
				got[name] += count
			}
		}
		return got["sub"] == want["sub"] && got["ssub"] == want["ssub"] && got["psub"] == want["psub"]
	})
}

func TestPubSubMatchesOneRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	for _, script := range []string{
		"UNSUBSCRIBE;PUNSUBSCRIBE;SUNSUBSCRIBE;UNSUBSCRIBE a b;SUBSCRIBE;PUBLISH a;PUBLISH a m;SPUBLISH a m",
		"SUBSCRIBE a b c a;PSUBSCRIBE a* b*;SSUBSCRIBE a b;UNSUBSCRIBE b x;PUNSUBSCRIBE a*;SUNSUBSCRIBE a;SUNSUBSCRIBE;PUNSUBSCRIBE",
		"SUBSCRIBE a;PING;PING hi;GET a;AUTH default x;NOPE x;GET;MULTI;DISCARD;UNSUBSCRIBE;PING;GET a",
		"SET a 1;SUBSCRIBE a;RESET;GET a;PSUBSCRIBE *;QUIT;PING",
		"SUBSCRIBE a b c;SSUBSCRIBE b;PSUBSCRIBE x* y*;PUBSUB NUMSUB a x c a;PUBSUB NUMSUB;PUBSUB NUMPAT;PUBSUB CHANNELS b*;PUBSUB SHARDCHANNELS;PUBSUB SHARDNUMSUB a b;RESET",
	} {
		for _, hello := range []string{"HELLO 2", "HELLO 3"} {
			play := func(addr string) string {
				_, after, _ := strings.Cut(twins.play(addr, respPipeline(hello, "ECHO start")+respPipeline(strings.Split(script, ";")...)), "start")
				awaitUnsubscribed(t, twins.servers)
				return after
			}
			if got, want := play(twins.proxy), play(twins.real); got != want || want == "" {
				t.Errorf("%s;%s:\nproxy %q\nredis %q", hello, script, got, want)
			}
		}
	}
}

func awaitUnsubscribed(t *testing.T, servers []*testbed.RedisConn) {
	t.Helper()
	testbed.Eventually(t, "the servers to have no subscriber", func() bool {
		return !slices.ContainsFunc(servers, func(s *testbed.RedisConn) bool { return s.Do("CLIENT", "LIST", "TYPE", "pubsub").Text != "" })
	})
}

func TestPubSubCrossesProxiesAndFollowsTheTable(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	channels := append(reshardKeys("news", 6), b.movingTo(b.pool(4), reshardKeys("moving", 50))[0])
	clients, publisher := listenInBothVersions(t, b.addr(0), channels), testbed.DialRedis(t, b.addr(1))
	wantEachMessageOnce(publisher, clients, channels, "first")
	publisher.Want("[news0 2 none 0]", "PUBSUB", "NUMSUB", "news0", "none")
	publisher.Want(fmt.Sprint(channels[:6]), "PUBSUB", "CHANNELS", "news*")

	for _, pool := range []testbed.Pool{b.pool(4), b.pool(4, "timeout: 20s"), b.pool(2)} {
		// The channel that moves is published to all along.
		revision, moving := b.put(pool), channels[len(channels)-1:]
		testbed.Eventually(t, "the edit to settle", func() bool {
			publisher.Do("PUBLISH", moving[0], "meanwhile")
			for _, c := range clients {
				wantNext(t, c.RedisConn, c.mark+"[message "+moving[0]+" meanwhile]", c.mark+"[pmessage * "+moving[0]+" meanwhile]")
			}
			status := b.proxies[1].Status()
			return status.RoutingRevision == revision && status.Settled
		})
		b.await(revision)
		servers := len(pool.Servers)
		awaitSubscribers(t, b.servers[:servers], len(clients), len(channels))
		awaitSubscribers(t, b.servers[servers:], 0, 0)
		wantEachMessageOnce(publisher, clients, channels, strconv.Itoa(servers))
	}

	// A swap gives no time to join the new servers first.
	b.await(b.put(b.pool(5, "reshard: swap")))
	for _, c := range clients {
		c.ExpectClosed()
	}
	awaitSubscribers(t, b.servers, 0, 0)
}

func TestOnlyTheSubscribersOfALostServerAreClosed(t *testing.T) {
	b := startTxnBed(t, "")
	spared, publisher := b.client(), b.client()
	spared.Want("[subscribe a 1]", "SUBSCRIBE", "a")
	var closed []*testbed.RedisConn
	for _, command := range []string{"SUBSCRIBE b", "SSUBSCRIBE b", "PSUBSCRIBE x*"} {
		for _, c := range []*testbed.RedisConn{b.client(), dialRESP3(t, b.proxy.Addr("main"))} {
			wantLast(t, c, "…subscribe … 1]", command)
			closed = append(closed, c)
		}
	}
	blocked := closed[1]
	blocked.Send(respPipeline("BLPOP a 0"))
	awaitBlocked(t, b.servers[2], 1)

	b.servers[0].Kill()
	wantNext(t, blocked, "(nil)")
	for _, c := range closed {
		c.ExpectClosed()
	}
	b.proxy.AwaitMetric(float64(len(closed)), "cacheproxy_client_connections_dropped_total", "reason=server")
	wantLast(t, publisher, "(error) …", "PUBLISH b lost")
	// A subscription that cannot be made whole is not made at all.
	wantLast(t, spared, "(error) …", "SUBSCRIBE c b")
	publisher.Want("0", "PUBLISH", "c", "unheard")
	publisher.Want("1", "PUBLISH", "a", "heard")
	wantNext(t, spared, "[message a heard]")
}

func TestASubscriberBehindABlackHoleIsClosed(t *testing.T) {
	t.Parallel()
	path := testbed.StartRelay(t, testbed.Redis(t).Addr)
	addr := proxyOver(t, testbed.RedisPool("main", path.Addr).With("timeout: 1s")).Addr("main")
	c := testbed.DialRedis(t, addr)
	c.Want("[subscribe news 1]", "SUBSCRIBE", "news")
	path.BlackHole()
	path.Heal()
	c.ExpectClosed()
}

func TestAPatternThatSkipsAServerEndsWhenThatReturns(t *testing.T) {
	t.Parallel()
	b := &outageBed{T: t, servers: []*testbed.Server{testbed.Redis(t), testbed.Redis(t)}}
	b.pool = testbed.RedisPool("main", b.servers[0].Addr, b.servers[1].Addr)
	b.gutterPool = testbed.RedisPool("gutter", testbed.Redis(t).Addr)
	b.join(testbed.ProxyConfig{Routing: b.document("failover: {to: gutter, ttl: 10m}")})
	addr, lost, heard := b.proxies[0].Addr("main"), b.keysOf(0, 1)[0], b.keysOf(1, 1)[0]
	c, publisher := testbed.DialRedis(t, addr), testbed.DialRedis(t, addr)
	b.servers[0].Pause()
	b.users[0].write("diverted", lost)

	c.Want("[psubscribe * 1]", "PSUBSCRIBE", "*")
	wantLast(t, publisher, "(error) …out of service", "PUBLISH "+lost+" m")
	publisher.Want("1", "PUBLISH", heard, "m")
	wantNext(t, c, "[pmessage * "+heard+" m]")
	b.servers[0].Resume()
	c.ExpectClosed()
}

func TestARefusedSubscriptionLeavesTheOthers(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	direct := testbed.DialRedis(t, server.Addr)
	direct.Want("OK", "ACL", "SETUSER", "default", "resetchannels", "&a*")
	c := testbed.DialRedis(t, proxyOver(t, testbed.RedisPool("main", server.Addr)).Addr("main"))
	c.Want("[subscribe a 1]", "SUBSCRIBE", "a")
	wantLast(t, c, "(error) …NOPERM…", "SUBSCRIBE b")
	c.Want("[subscribe a2 2]", "SUBSCRIBE", "a2")
	direct.Want("1", "PUBLISH", "a", "heard")
	wantNext(t, c, "[message a heard]")
}

func TestSubscriptionsAndWatchesOutliveAFailedSave(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	server := testbed.Redis(t, "--dir", dir)
	pool := testbed.RedisPool("main", server.Addr)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
	channels, publisher := []string{"a"}, testbed.DialRedis(t, proxy.Addr("main"))
	clients := listenInBothVersions(t, proxy.Addr("main"), channels)

	if err := os.Mkdir(filepath.Join(dir, "dump.rdb"), 0o700); err != nil {
		t.Fatal(err)
	}
	direct := testbed.DialRedis(t, server.Addr)
	wantLast(t, direct, "Background saving started", "BGSAVE")
	direct.Want("OK", "CONFIG", "SET", "save", "3600 1")
	testbed.Eventually(t, "PING to be refused", func() bool { return direct.Do("PING").IsError() })

	proxy.SetRouting(testbed.Routing(pool.With("timeout: 20s")))
	clients = append(clients, listenInBothVersions(t, proxy.Addr("main"), channels)...)
	wantEachMessageOnce(publisher, clients, channels, "heard")
	wantLast(t, publisher, "[(nil)]", "WATCH k", "MULTI", "GET k", "EXEC")
}

func TestSlowSubscriberIsClosedAlone(t *testing.T) {
	t.Parallel()
	proxy, _ := limitedProxy(t, "limits: {client_buffer: 1MiB}")
	slow, quick, publisher := testbed.DialRedis(t, proxy.Addr("main")), dialRESP3(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
	slow.Want("[subscribe news 1]", "SUBSCRIBE", "news")
	quick.Want(">[subscribe news 1]", "SUBSCRIBE", "news")
	text := strings.Repeat("x", 128<<10)
	for sent, heard := 0, ""; heard != "1"; sent += len(text) {
		if sent > 64*mebibyte { // far more than the kernel holds
			t.Fatal("the slow subscriber is still there")
		}
		heard = publisher.Do("PUBLISH", "news", text).Text
		wantNext(t, quick, ">[message news "+text+"]")
	}
	proxy.AwaitLogged("its unread messages are over limits.client_buffer")
	slow.Rest()
}

func TestMessagesBehindAConfirmationAreBounded(t *testing.T) {
	const droppedMetric = "cacheproxy_client_connections_dropped_total"
	b := startTxnBed(t, "")
	b.config.Extra = "limits: {client_buffer: 1MiB}"
	proxy, publisher := testbed.StartProxy(t, b.config), b.direct(2)
	subscriber := testbed.DialRedis(t, proxy.Addr("main"))
	subscriber.Want("[subscribe b 1]", "SUBSCRIBE", "b") // so that no dial to its server can time out
	b.servers[0].Pause()
	subscriber.Send(respPipeline("SUBSCRIBE a {b}2"))
	text := strings.Repeat("x", 128<<10)
	testbed.Eventually(t, "the subscriber to be closed", func() bool {
		publisher.Do("PUBLISH", "a", text)
		return proxy.Metric(droppedMetric) > 0
	})
	if stalled := proxy.Metric(droppedMetric, "reason=stalled"); stalled != 1 {
		t.Errorf("%v clients count as stalled", stalled)
	}
}

func TestManyMessagesMayWaitBehindOneReply(t *testing.T) {
	b := startTxnBed(t, "")
	c, publisher := dialRESP3(t, b.proxy.Addr("main")), b.client()
	c.Want(">[subscribe a 1]", "SUBSCRIBE", "a")
	b.direct(0).Want("OK", "CLIENT", "PAUSE", "60000", "WRITE")
	c.Send(respPipeline("INCR b"))
	awaitBlocked(t, b.servers[0], 1)
	const burst = 10_000
	publisher.Send(strings.Repeat(respPipeline("PUBLISH a m"), burst))
	publisher.Expect(strings.Repeat(":1\r\n", burst))
	b.direct(0).Want("OK", "CLIENT", "UNPAUSE")
	wantNext(t, c, "1")
	wantNext(t, c, slices.Repeat([]string{">[message a m]"}, burst)...)
}

func TestSubscriptionsAreBounded(t *testing.T) {
	c := startTxnBed(t, "").client()
	wantLast(t, c, "(error) ERR …at most 100000 …", "SUBSCRIBE "+strings.Join(reshardKeys("", 100_001), " "))
	wantLast(t, c, "(error) ERR …16777216 bytes…", "PSUBSCRIBE "+strings.Repeat("x", 16*mebibyte+1))
	c.Want("[subscribe a 1]", "SUBSCRIBE", "a")
}

func TestKeyspaceNotificationsShowOnlyThePoolsOwnKeys(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t, "--notify-keyspace-events", "KE$")
	addr := proxyOver(t, testbed.RedisPool("main", server.Addr).With("database: 2")).Addr("main")
	c, direct := testbed.DialRedis(t, addr), testbed.DialRedis(t, server.Addr)
	c.Want("[psubscribe __key* 1]", "PSUBSCRIBE", "__key*")
	c.Want("[subscribe __keyevent@0__:append 2]", "SUBSCRIBE", "__keyevent@0__:append")
	wantLast(t, direct, "1", "SET elsewhere 1", "SELECT 2", "SET "+protocol.ReservedPrefix+"copy 1", "APPEND k 1")
	wantNext(t, c, "[pmessage __key* __keyspace@0__:k append]", "[message __keyevent@0__:append k]", "[pmessage __key* __keyevent@0__:append k]")
	wantLast(t, testbed.DialRedis(t, addr), "[2]", "MULTI", "PUBLISH __keyevent@0__:append j", "EXEC")
	wantNext(t, c, "[message __keyevent@0__:append j]")
}
