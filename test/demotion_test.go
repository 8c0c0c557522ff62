package e2e

import (
	"net"
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A managedBed is a proxy on one address, which leads to the first of two primaries.
// They share no data, so a read of "whoami" tells them apart.
type managedBed struct {
	*testing.T
	old, next *testbed.Server
	address   *testbed.Relay
	proxy     *testbed.Proxy
}

func startManagedBed(t *testing.T, serverArgs ...string) *managedBed {
	t.Parallel()
	b := &managedBed{T: t, old: testbed.Redis(t, serverArgs...), next: testbed.Redis(t, serverArgs...)}
	testbed.DialRedis(t, b.old.Addr).Want("OK", "SET", "whoami", "old")
	testbed.DialRedis(t, b.next.Addr).Want("OK", "SET", "whoami", "next")
	b.address = testbed.StartRelay(t, b.old.Addr)
	b.proxy = proxyOver(t, testbed.RedisPool("main", b.address.Addr))
	return b
}

func (b *managedBed) client() *testbed.RedisConn { return testbed.DialRedis(b, b.proxy.Addr("main")) }

func (b *managedBed) demote() {
	host, port, _ := net.SplitHostPort(testbed.FreeAddr(b))
	testbed.DialRedis(b, b.old.Addr).Want("OK", "REPLICAOF", host, port)
}

func (b *managedBed) awaitReadsFromNext(c *testbed.RedisConn) {
	b.Helper()
	testbed.Eventually(b, "reads of the new primary", func() bool { return c.Do("GET", "whoami").Text == "next" })
}

func TestReadsAloneFindTheNewPrimary(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{
		"with no right to ROLE or INFO": {"--user", "default", "on", "nopass", "~*", "&*", "+@all", "-role", "-info"},
		"with no HELLO":                 {"--rename-command", "HELLO", ""},
	} {
		t.Run(name, func(t *testing.T) {
			b := startManagedBed(t, args...)
			clients := []*testbed.RedisConn{b.client(), b.client()} // one on each loop
			for _, c := range clients {
				c.Want("old", "GET", "whoami")
			}
			b.address.PointAt(b.next.Addr)
			b.demote()
			for _, c := range clients {
				b.awaitReadsFromNext(c)
				c.Want("OK", "SET", "k", "v")
			}
			if failed := b.proxy.Metric("cacheproxy_server_errors_total"); failed > 0 {
				t.Errorf("%v requests failed", failed)
			}
		})
	}
}

func TestWritesFindTheNewPrimaryOfAServerThatTellsNoRole(t *testing.T) {
	b := startManagedBed(t, "--rename-command", "HELLO", "", "--rename-command", "ROLE", "")
	c := b.client()
	c.Want("old", "GET", "whoami")
	b.address.PointAt(b.next.Addr)
	b.demote()
	retryUntilServed(t, c, "OK", "SET", "k", "v")
	c.Want("next", "GET", "whoami")
}

func TestEveryKindOfConnectionLeavesADemotedPrimary(t *testing.T) {
	b := startManagedBed(t)
	addr := b.proxy.Addr("main")
	writer, popper, reader, watcher, subscriber, tracker := dialRESP3(t, addr), b.client(), b.client(), b.client(), b.client(), dialTracking(t, addr, "")
	writer.Want("old", "GET", "whoami")
	watcher.Want("OK", "WATCH", "k")
	subscriber.Want("[subscribe news 1]", "SUBSCRIBE", "news")
	tracker.Want("old", "GET", "whoami")
	popper.Send(respPipeline("BLPOP jobs 0"))
	awaitBlocked(t, b.old, 1)

	b.demote() // and the address follows late
	wantNext(t, popper, "(error) UNBLOCKED …")
	wantLast(t, writer, "(error) READONLY …", "SET k v")
	reader.Send(respPipeline("XREAD BLOCK 0 STREAMS s 0"))
	awaitBlocked(t, b.old, 1)
	b.address.PointAt(b.next.Addr)

	retryUntilServed(t, writer, "1", "RPUSH", "jobs", "x")
	subscriber.ExpectClosed()
	wantNext(t, tracker, flushPush)
	tracker.Want("next", "GET", "whoami")
	wantNext(t, reader, "(error) …is now a replica…")
	retryUntilServed(t, popper, "[jobs x]", "BLPOP", "jobs", "0")
	wantLast(t, watcher, "(nil)", "MULTI", "GET whoami", "EXEC")
}

func TestAPoolOnAReplicaKeepsItsConnections(t *testing.T) {
	b := startManagedBed(t)
	b.demote()
	c, subscriber, direct := b.client(), b.client(), testbed.DialRedis(t, b.old.Addr)
	subscriber.Want("[subscribe news 1]", "SUBSCRIBE", "news")
	accepted := func() int {
		count, _ := strconv.Atoi(direct.Info("total_connections_received"))
		return count
	}
	const looks = 2
	before, writes := accepted(), 0
	testbed.Eventually(t, "some looks at the address", func() bool {
		for range 20 {
			writes++
			wantLast(t, c, "(error) READONLY …", "SET k v")
		}
		return accepted() >= before+looks
	})
	if writes <= 20 {
		t.Errorf("%d refused writes led to %d connections", writes, accepted()-before)
	}
	c.Want("1", "PUBLISH", "news", "still here")
	if connects := b.proxy.Metric("cacheproxy_server_connects_total"); connects != 3 {
		t.Errorf("%v connections were made, want one for each loop and one for the subscriber", connects)
	}
}
