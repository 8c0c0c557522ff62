package e2e

import (
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func awaitBlocked(t testing.TB, server *testbed.Server, clients int) {
	t.Helper()
	direct := testbed.DialRedis(t, server.Addr)
	defer direct.Close()
	testbed.Eventually(t, strconv.Itoa(clients)+" blocked clients", func() bool { return direct.Info("blocked_clients") == strconv.Itoa(clients) })
}

// wantNext requires the next replies or pushes, as patterns in which … is any text.
func wantNext(t testing.TB, c *testbed.RedisConn, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if got := c.Reply().String(); !fitsPattern(got, want) {
			t.Fatalf("got %.400q, want %q", got, want)
		}
	}
}

func TestBlockingCommandsMatchOneRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	commands := []string{
		"BLPOP l 0.01", "BLMOVE l {l}2 LEFT LEFT 0.01", "BZMPOP 0.01 1 z MIN", "XREAD BLOCK 10 STREAMS s $",
		"RPUSH l a b c d e", "BLPOP {l}none l 0", "BRPOP l 1", "BRPOPLPUSH l {l}2 0", "BLMOVE l {l}2 LEFT RIGHT 0", "BLMPOP 0 2 l {l}2 LEFT COUNT 5",
		"ZADD z 1 a 2 b 3 c", "BZPOPMIN z 0", "BZPOPMAX z 0", "BZMPOP 0 1 z MIN",
		"XADD s 1-1 f v", "XREAD COUNT 1 BLOCK 0 STREAMS s 0", "XGROUP CREATE s block 0",
		"XREADGROUP GROUP block streams BLOCK 0 STREAMS s >", "XREADGROUP GROUP none c BLOCK 0 STREAMS s >",
		"BLPOP l -1", "BLPOP l soon", "BLPOP l nan", "BLPOP s 0", "BLMPOP 0 9 l LEFT", "XREAD BLOCK 0.5 STREAMS s $",
		"XREAD BLOCK 0 STREAMS {l}2 $", "XREAD BLOCK 0 STREAMS s {s}2 $", "XREAD COUNT 1 BLOCK",
	}
	for _, version := range []int{2, 3} {
		twins.play(twins.real) // which empties every server
		wantRawReplies(t, dialVersion(t, twins.proxy, version).do(commands...), dialVersion(t, twins.real, version).do(commands...))
	}
}

func TestBlockedClientsStallNobody(t *testing.T) {
	b := startTxnBed(t, "")
	other := b.client()
	other.Want("OK", "XGROUP", "CREATE", "{a}s", "g", "$", "MKSTREAM")
	waiters := map[*testbed.RedisConn]string{}
	for command, want := range map[string]string{
		"BLPOP {a}l 0": "[{a}l x]", "BLMOVE {a}m {a}to LEFT LEFT 0": "y", "BZPOPMIN {a}z 0": "[{a}z m 1]",
		"XREAD BLOCK 0 STREAMS {a}s $": "[[{a}s [[1-1 [f v]]]]]", "XREADGROUP GROUP g c BLOCK 0 STREAMS {a}s >": "[[{a}s [[1-1 [f v]]]]]",
	} {
		c := b.client()
		c.Send(respPipeline("GET a", command, "GET a"))
		wantNext(t, c, "(nil)")
		waiters[c] = want
	}
	awaitBlocked(t, b.servers[2], len(waiters))
	wantLast(t, other, "(error) CROSSSLOT …", "BLPOP a b 0")
	wantLast(t, other, "1-1", "SET a later", "RPUSH {a}l x", "RPUSH {a}m y", "ZADD {a}z 1 m", "XADD {a}s 1-1 f v")
	for c, want := range waiters {
		wantNext(t, c, want, "later")
	}
}

func TestBlockedClientThatLeavesTakesNothing(t *testing.T) {
	b := startTxnBed(t, "")
	other := b.client()
	for name, behind := range map[string]string{
		"nothing": "", "another": respPipeline("BLPOP a 0"), "another, whose timeout only Redis can read": respPipeline("BLPOP a 0xFFFF"),
		"a long pipeline": strings.Repeat(respPipeline("ECHO "+strings.Repeat("x", 1000)), 300),
	} {
		t.Log("behind the command is", name)
		c := b.client()
		c.Send(respPipeline("BLPOP a 0") + behind)
		awaitBlocked(t, b.servers[2], 1)
		_ = c.Close()
		b.proxy.AwaitMetric(1, "cacheproxy_client_connections")
		awaitBlocked(t, b.servers[2], 0)
		wantLast(t, other, "x", "RPUSH a x", "LPOP a")
	}
}

func TestPrivateConnectionsAreBoundedAndComeBack(t *testing.T) {
	t.Parallel()
	proxy, server := limitedProxy(t, "limits: {max_clients: 61}")
	other := testbed.DialRedis(t, proxy.Addr("main"))
	direct := testbed.DialRedis(t, server.Addr)
	for range 2 {
		var waiters []*testbed.RedisConn
		for range 30 {
			c := testbed.DialRedis(t, proxy.Addr("main"))
			c.Send(respPipeline("BLPOP k 0"))
			waiters = append(waiters, c)
		}
		awaitBlocked(t, server, 30)
		wantLast(t, other, "(error) …limits.max_clients…", "BLPOP k 0")
		other.Want("(nil)", "GET", "k")
		for _, c := range waiters {
			_ = c.Close()
		}
		proxy.AwaitMetric(1, "cacheproxy_client_connections")
		testbed.Eventually(t, "all but 16 private connections to close", func() bool {
			const sharedProbeAndDirect = 3
			connected, _ := strconv.Atoi(direct.Info("connected_clients"))
			return connected <= 16+sharedProbeAndDirect && direct.Info("blocked_clients") == "0"
		})
	}
}

func TestBlockingOutlastsThePoolTimeoutButNotItsServer(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	c := testbed.DialRedis(t, proxyOver(t, testbed.RedisPool("main", server.Addr).With("timeout: 300ms")).Addr("main"))
	c.Want("(nil)", "BLPOP", "k", "1.5")
	c.Send(respPipeline("BLPOP k 0"))
	awaitBlocked(t, server, 1)
	server.Restart()
	wantNext(t, c, "(error) …may have taken effect")
	retryUntilServed(t, c, "(nil)", "BLPOP", "k", "0.01")
	server.Pause()
	wantLast(t, c, "(error) …timed out…", "BLPOP k 0.01")
}

func TestBlockingFollowsItsKey(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	keys := b.movingTo(b.pool(4), reshardKeys("k", 100))
	list, stream, timed := keys[0], keys[1], keys[2]
	writer, popper, reader := testbed.DialRedis(t, b.addr(1)), testbed.DialRedis(t, b.addr(0)), testbed.DialRedis(t, b.addr(0))
	writer.Want("1-1", "XADD", stream, "1-1", "f", "old")
	popper.Send(respPipeline("BLPOP " + list + " 0"))
	reader.Send(respPipeline("XREAD BLOCK 0 STREAMS " + stream + " $"))

	b.await(b.put(b.pool(4)))
	awaitBlocked(t, b.servers[3], 2)
	wantLast(t, writer, "2-1", "RPUSH "+list+" x", "XADD "+stream+" 2-1 f new")
	wantNext(t, popper, "["+list+" x]")
	wantNext(t, reader, "[["+stream+" [[2-1 [f new]]]]]")

	// Plans that keep coming neither end a wait early nor start it afresh.
	began, ended := time.Now(), make(chan string, 1)
	go func() {
		reply, _ := popper.Try("BLPOP", timed, "0.5")
		ended <- reply.String()
	}()
	rate := 1000
	testbed.Eventually(t, "the wait to end", func() bool {
		rate++
		b.await(b.put(b.pool(4, "reshard_rate: "+strconv.Itoa(rate))))
		return len(ended) > 0
	})
	if reply, took := <-ended, time.Since(began); reply != "(nil)" || took < 500*time.Millisecond {
		t.Errorf("got %s after %v", reply, took)
	}
}

func TestQueuesLoseAndRepeatNothingInAReshard(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	keys := b.movingTo(b.pool(4), reshardKeys("q", 100))[:4]
	b.write(b.addr(0), reshardKeys("idle", 500), "idle")
	var clients sync.WaitGroup
	stop := make(chan struct{})
	for i, key := range keys {
		producer, consumer := testbed.DialRedis(t, b.addr(0)), testbed.DialRedis(t, b.addr(i%2))
		clients.Go(func() {
			for n := 0; ; n++ {
				item := strconv.Itoa(n)
				_, _ = consumer.Write([]byte(respPipeline("BLPOP " + key + " 0"))) // a failure shows in the reply
				pushed, err := producer.Try("RPUSH", key, item)
				// This reads the reply to BLPOP, and sends an empty request, which has none.
				if popped, _ := consumer.Try(); err != nil || popped.String() != "["+key+" "+item+"]" {
					t.Errorf("item %d: RPUSH gave %v, %v and BLPOP %v", n, pushed, err, popped)
					return
				}
				select {
				case <-stop:
					return
				case <-time.After(2 * loadPause):
				}
			}
		})
	}
	defer func() { close(stop); clients.Wait() }()
	b.await(b.put(b.pool(4, "reshard_rate: 700")))
	b.await(b.put(b.pool(3, "hot_keys: {mode: copy, pinned: ["+keys[0]+"]}")))
	b.await(b.put(b.pool(4)))
}

func TestBlockingPopLeavesNoStaleCopy(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	b.await(b.put(b.pool(3, "hot_keys: {mode: copy, copy_ttl: 10m, pinned: ['{h}to']}")))
	mover, other := testbed.DialRedis(t, b.addr(0)), testbed.DialRedis(t, b.addr(1))
	other.Want("1", "RPUSH", "{h}to", "first")
	mover.Send(respPipeline("BLMOVE {h}from {h}to LEFT LEFT 0"))
	testbed.Eventually(t, "copies to be in use", func() bool {
		other.Want("1", "LLEN", "{h}to")
		return b.proxies[1].Metric(copyHitsMetric) > 10
	})
	other.Want("1", "RPUSH", "{h}from", "second")
	wantNext(t, mover, "second")
	for range 50 {
		other.Want("2", "LLEN", "{h}to")
	}
}

func TestStoppingEndsAWaitAsATimeout(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	c.Send(respPipeline("BLPOP a 0"))
	awaitBlocked(t, b.servers[2], 1)
	b.proxy.Signal(syscall.SIGTERM)
	wantNext(t, c, "(nil)")
	c.ExpectClosed()
}

func TestBlockingWhereTheServerRefusesToUnblock(t *testing.T) {
	t.Parallel()
	for _, denied := range []string{"id", "unblock"} {
		server := testbed.Redis(t)
		direct, pool := testbed.DialRedis(t, server.Addr), testbed.RedisPool("main", server.Addr)
		direct.Want("OK", "ACL", "SETUSER", "default", "-client|"+denied)
		proxy := proxyOver(t, pool)
		popper, reader := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("main"))
		popper.Send(respPipeline("BLPOP l 0"))
		reader.Send(respPipeline("XREAD BLOCK 0 STREAMS s $"))
		awaitBlocked(t, server, 2)

		next := testbed.Redis(t)
		proxy.SetRouting(strings.Replace(testbed.Routing(testbed.RedisPool("main", next.Addr).With("reshard: swap")), "name: s0", "name: s1", 1))
		wantNext(t, popper, "(error) …may have taken effect…CLIENT "+strings.ToUpper(denied)+": NOPERM…")
		testbed.DialRedis(t, next.Addr).Want("1-1", "XADD", "s", "1-1", "f", "v")
		wantNext(t, reader, "[[s [[1-1 [f v]]]]]")
	}
}

func TestAServerAtItsMaxclientsIsNamed(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.RedisPool("main", server.Addr))})
	client := testbed.DialRedis(t, proxy.Addr("main"))
	client.Want("(nil)", "GET", "k")
	testbed.DialRedis(t, server.Addr).Want("OK", "CONFIG", "SET", "maxclients", "1")
	for _, command := range []string{"BLPOP k 1", "SUBSCRIBE k", "WATCH k"} {
		// The server's reset can overtake its reason.
		testbed.Eventually(t, command+" to name the limit", func() bool { return fitsPattern(lastReply(client, command), "(error) …maxclients…") })
	}
}
