package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A versionedConn has chosen a version of RESP, and gives replies as they came.
type versionedConn struct{ *testbed.Conn }

func dialVersion(t *testing.T, addr string, version int) versionedConn {
	c := versionedConn{testbed.Dial(t, addr)}
	c.do(fmt.Sprint("HELLO ", version))
	return c
}

const endOfReplies = "end-of-replies"

func (c versionedConn) ask(commands ...string) {
	c.Send(respPipeline(commands...) + testbed.Command("ECHO", endOfReplies))
}

// replies has a space for each CRLF.
func (c versionedConn) replies() string {
	var lines []string
	for line := c.Line(); line != endOfReplies; line = c.Line() {
		lines = append(lines, line)
	}
	return strings.Join(lines[:len(lines)-1], " ")
}

func (c versionedConn) do(commands ...string) string {
	c.ask(commands...)
	return c.replies()
}

func wantRawReplies(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Fatalf("got %q, want %q", got, want)
	}
}

// readInBothVersions has a RESP2 and a RESP3 client make the same reads at once,
// until the metric shows that a stage has answered each of them.
func readInBothVersions(t *testing.T, proxy *testbed.Proxy, hits string) {
	clients := [...]versionedConn{dialVersion(t, proxy.Addr("main"), 2), dialVersion(t, proxy.Addr("main"), 3)}
	for i, step := range []struct {
		write, read string
		want        [2]string
	}{
		{"DEL k", "GET k", [2]string{"$-1", "_"}},
		{"SET other v", "MGET k other none", [2]string{"*3 $-1 $1 v $-1", "*3 _ $1 v _"}},
		{"HSET k f 1", "HGETALL k", [2]string{"*2 $1 f $1 1", "%1 $1 f $1 1"}},
		{"HSET k f 2", "HGETALL k", [2]string{"*2 $1 f $1 2", "%1 $1 f $1 2"}},
		{"HSET k f 3", "HGETALL k", [2]string{"*2 $1 f $1 3", "%1 $1 f $1 3"}},
		{"PING", "HGET k " + strings.Repeat("long", 20), [2]string{"$-1", "_"}},
		{"DEL k", "SMEMBERS k", [2]string{"*0", "~0"}},
		{"ZADD k 1.5 m", "ZSCORE k m", [2]string{"$3 1.5", ",1.5"}},
	} {
		clients[i%2].do(step.write)
		for range 20 {
			for _, c := range clients {
				c.ask(step.read)
			}
			for version, c := range clients {
				wantRawReplies(t, c.replies(), step.want[version])
			}
		}
		for version, c := range clients {
			proxy.UntilGrown(hits, 1, func() {
				for range 20 {
					wantRawReplies(t, c.do(step.read), step.want[version])
				}
			})
		}
	}
}

func TestCopiesKeepVersionsApart(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "k")
	readInBothVersions(t, p.proxy, copyHitsMetric)
}

func TestNearCacheKeepsVersionsApart(t *testing.T) {
	t.Parallel()
	// An MGET whose keys share a server is read from it whole, so they must not.
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr, testbed.Redis(t).Addr).With(longNearCache, pinnedK)
	readInBothVersions(t, proxyOver(t, pool), nearHits)
}

func TestLeaseKeepsVersionsApart(t *testing.T) {
	t.Parallel()
	routing := testbed.Routing(redisValueStore(t).pool.With(longLease))
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing, Threads: 1})
	holder, old, recent := dialVersion(t, p.Addr("main"), 3), dialVersion(t, p.Addr("main"), 2), dialVersion(t, p.Addr("main"), 3)

	wantRawReplies(t, holder.do("GET k"), "_")
	old.ask("GET k")
	p.AwaitMetric(1, leaseWaiting)
	// The holder must not be given the miss that the RESP2 client queued with.
	wantRawReplies(t, holder.do("GET k"), "_")
	recent.ask("MGET k")
	p.AwaitMetric(2, leaseWaiting)
	holder.do("SET k v")
	wantRawReplies(t, old.replies(), "$1 v")
	wantRawReplies(t, recent.replies(), "*1 $1 v")
}

func TestFailedReadIsAMissInEitherVersion(t *testing.T) {
	t.Parallel()
	addr := proxyOver(t, testbed.RedisPool("main", testbed.FreeAddr(t), testbed.FreeAddr(t)).With("on_read_error: miss")).Addr("main")
	wantRawReplies(t, dialVersion(t, addr, 2).do("GET a", "MGET a b c d"), "$-1 *4 $-1 $-1 $-1 $-1")
	wantRawReplies(t, dialVersion(t, addr, 3).do("GET a", "MGET a b c d"), "_ *4 _ _ _ _")
	if got := dialVersion(t, addr, 3).do("CLIENT TRACKING ON", "GET a"); !strings.HasPrefix(got, "+OK -ERR") {
		t.Errorf("a client that would keep the miss got %q", got)
	}
}

func TestDivertedWriteInRESP3Expires(t *testing.T) {
	t.Parallel()
	gutter := testbed.Redis(t)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(
		testbed.RedisPool("main", testbed.FreeAddr(t), testbed.Redis(t).Addr).With("failover: {to: gutter, ttl: 10m}"),
		testbed.RedisPool("gutter", gutter.Addr),
	)})
	c, direct := dialVersion(t, p.Addr("main"), 3), testbed.DialRedis(t, gutter.Addr)
	written := 0
	testbed.Eventually(t, "writes reach the gutter", func() bool {
		written++
		if key := fmt.Sprint("k", written); c.do("HSET "+key+" f v") == ":1" {
			wantRawReplies(t, c.do("HGETALL "+key), "%1 $1 f $1 v")
		}
		return len(direct.Do("KEYS", protocol.ReservedPrefix+"diverted:*").Items) >= 5
	})
	for _, name := range direct.Do("KEYS", protocol.ReservedPrefix+"diverted:*").Items {
		if direct.Do("TTL", name.Text).Text == "-1" {
			t.Errorf("%s never expires", name)
		}
	}
}

func TestReshardServesRESP3(t *testing.T) {
	b := newReshardBed(t, protocol.Redis)
	keys := reshardKeys("k", 300)
	b.write(b.addr(0), keys, "1")
	c := dialVersion(t, b.addr(0), 3)
	revision, count := b.put(b.pool(4)), 1
	testbed.Eventually(t, "the reshard ends", func() bool {
		status := b.proxies[0].Status()
		count++
		for _, key := range keys {
			wantRawReplies(t, c.do("INCR "+key, "GET no"+key), fmt.Sprintf(":%d _", count))
		}
		return status.Settled && status.RoutingRevision == revision
	})
}

func TestReadsThatAServerMustSeeAreNeverShared(t *testing.T) {
	p := startCopiedPool(t, protocol.Redis, "k", longNearCache, longLease)
	addr := p.proxy.Addr("main")
	plain, tracked := dialVersion(t, addr, 3), dialVersion(t, addr, 3)
	warm := func(want string) {
		p.proxy.UntilGrown(nearHits, 1, func() { wantRawReplies(t, plain.do("GET k"), want) })
	}
	plain.do("SET k 1")
	warm("$1 1")
	plain.do("MULTI", "SET k 2", "EXEC")
	warm("$1 2")

	// Only a read that reaches the owner can see this.
	for _, server := range p.servers {
		testbed.DialRedis(t, server.Addr).Do("SET", "k", "3", "XX")
	}
	wantRawReplies(t, tracked.do("CLIENT TRACKING ON"), "+OK")
	for range 10 {
		wantRawReplies(t, tracked.do("GET k"), "$1 3")
		wantRawReplies(t, plain.do("MULTI", "GET k", "EXEC"), "+OK +QUEUED *1 $1 3")
	}

	wantRawReplies(t, plain.do("GET leased"), "_")
	wantRawReplies(t, tracked.do("GET leased"), "_")
	wantRawReplies(t, tracked.do("MULTI", "EXEC"), "+OK *0")
}
