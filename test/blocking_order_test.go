package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// blockInTurn has twelve clients wait on a list, each after the last.
func blockInTurn(t *testing.T, addr string, server *testbed.Server, key string) (waiters []*testbed.RedisConn) {
	for i := range 12 {
		waiters = append(waiters, testbed.DialRedis(t, addr))
		waiters[i].Send(respPipeline("BLPOP " + key + " 0"))
		awaitBlocked(t, server, i+1)
	}
	return waiters
}

func wantOldestFirst(t *testing.T, addr, key string, waiters []*testbed.RedisConn) {
	t.Helper()
	testbed.DialRedis(t, addr).Want(strconv.Itoa(len(waiters)), append([]string{"RPUSH", key}, reshardKeys("", len(waiters))...)...)
	for i, c := range waiters {
		wantNext(t, c, fmt.Sprintf("[%s %d]", key, i))
	}
}

var blockedClient = regexp.MustCompile(`(?m)^id=(\d+) .* flags=b `)

func blockedIDs(direct *testbed.RedisConn) (ids []string) {
	for _, match := range blockedClient.FindAllStringSubmatch(direct.Do("CLIENT", "LIST").Text, -1) {
		ids = append(ids, match[1])
	}
	return slices.Sorted(slices.Values(ids))
}

func TestBlockedClientsStayThroughPlansThatLeaveTheirKey(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	keys := reshardKeys("k", 100)
	moving := b.movingTo(b.pool(4), keys)
	key := slices.DeleteFunc(b.movingTo(b.pool(3), keys), func(key string) bool { return slices.Contains(moving, key) })[0]
	b.write(b.addr(0), moving, "v")
	waiters, direct := blockInTurn(t, b.addr(0), b.servers[2], key), testbed.DialRedis(t, b.servers[2].Addr)
	watcher := testbed.DialRedis(t, b.addr(0))
	watcher.Want("OK", "WATCH", "{"+key+"}watched")
	before := blockedIDs(direct)

	b.await(b.put(b.pool(3, "timeout: 20s")))
	b.await(b.put(b.pool(3, "hot_keys: {mode: copy, pinned: ["+key+"]}")))
	b.await(b.put(b.pool(4)))
	b.await(b.etcd.PutRouting(strings.Replace(testbed.Routing(b.pool(4)), "name: s2", "name: renamed", 1)))

	if after := blockedIDs(direct); len(before) != len(waiters) || !slices.Equal(before, after) {
		t.Errorf("the blocked connections were %v, and are %v", before, after)
	}
	if unblocks := direct.Info("cmdstat_client|unblock"); unblocks != "" {
		t.Errorf("CLIENT UNBLOCK was sent: %s", unblocks)
	}
	wantOldestFirst(t, b.addr(1), key, waiters)
	wantLast(t, watcher, "[1]", "MULTI", "INCR {"+key+"}watched", "EXEC")
}

func TestBlockedClientsKeepTheirOrderWhenTheirKeyMoves(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	key := slices.DeleteFunc(b.movingTo(b.pool(4), reshardKeys("k", 200)), func(key string) bool { return len(b.movingTo(b.pool(3), []string{key})) == 0 })[0]
	waiters := blockInTurn(t, b.addr(0), b.servers[2], key)
	b.await(b.put(b.pool(3, "timeout: 20s")))
	b.await(b.put(b.pool(4)))
	awaitBlocked(t, b.servers[3], len(waiters))
	b.await(b.put(b.pool(3, "reshard: swap")))
	awaitBlocked(t, b.servers[2], len(waiters))
	wantOldestFirst(t, b.addr(1), key, waiters)
}

func TestBlockedPopClearsCopiesThatCameWhileItWaited(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	tag := "{" + b.movingTo(b.pool(3), reshardKeys("h", 50))[0] + "}"
	mover, other := testbed.DialRedis(t, b.addr(0)), testbed.DialRedis(t, b.addr(1))
	other.Want("1", "RPUSH", tag+"to", "first")
	mover.Send(respPipeline("BLMOVE " + tag + "from " + tag + "to LEFT LEFT 0"))
	awaitBlocked(t, b.servers[2], 1)
	b.await(b.put(b.pool(3, "hot_keys: {mode: copy, copy_ttl: 10m, pinned: ['"+tag+"to']}")))
	untilCounted(b.proxies[1], copyHitsMetric, func() { other.Want("1", "LLEN", tag+"to") })
	other.Want("1", "RPUSH", tag+"from", "second")
	wantNext(t, mover, "second")
	for range 50 {
		other.Want("2", "LLEN", tag+"to")
	}
}

func TestAPlanWaitsForTheBlockedCommandsThatItDisplaces(t *testing.T) {
	t.Parallel()
	old, next := testbed.Redis(t), testbed.Redis(t)
	front, slow := testbed.StartRelay(t, old.Addr), testbed.StartRelay(t, old.Addr)
	pool := testbed.RedisPool("main", front.Addr).With("reshard: swap")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Threads: 1})
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("(nil)", "GET", "jobs")
	front.PointAt(slow.Addr) // for the blocked command's connection alone
	c.Send(respPipeline("BLPOP jobs 0"))
	awaitBlocked(t, old, 1)
	front.PointAt(old.Addr)
	proxy.SetRouting(testbed.Routing(pool.With("timeout: 20s")))

	slow.Stall()
	direct, revision := testbed.DialRedis(t, old.Addr), proxy.Status().RoutingRevision
	direct.Want("1", "RPUSH", "jobs", "on its way")
	pool.Servers = []string{next.Addr}
	proxy.WriteRouting(strings.Replace(testbed.Routing(pool), "name: s0", "name: s1", 1))
	proxy.Signal(syscall.SIGHUP)
	testbed.Eventually(t, "many tries to wake the command", func() bool {
		var tries int
		_, _ = fmt.Sscanf(direct.Info("cmdstat_client|unblock"), "calls=%d", &tries)
		if status := proxy.Status(); status.Settled && status.RoutingRevision != revision {
			t.Fatal("the plan settled with a pop still to be heard of")
		}
		return tries > 50
	})
	slow.Heal()
	wantNext(t, c, "[jobs on its way]")
	proxy.AwaitRevision(revision + 1)
}
