package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const keyCount = 200

// A storeBed is three servers of one protocol, and keys that are all written at once.
type storeBed struct {
	*testing.T
	protocol protocol.Name
	servers  []*testbed.Server
	etcd     *testbed.EtcdServer
}

func eachStoreBed(t *testing.T, test func(b *storeBed)) {
	t.Parallel()
	for _, name := range []protocol.Name{protocol.Redis, protocol.Memcached} {
		t.Run(string(name), func(t *testing.T) { test(newStoreBed(t, name)) })
	}
}

func newStoreBed(t *testing.T, name protocol.Name) *storeBed {
	t.Parallel()
	b := &storeBed{T: t, protocol: name}
	for range 3 {
		b.servers = append(b.servers, testbed.Cache(t, name))
	}
	return b
}

// pool names the servers by their position in it.
func (b *storeBed) pool(servers ...int) testbed.Pool {
	var addresses []string
	for _, i := range servers {
		addresses = append(addresses, b.servers[i].Addr)
	}
	if b.protocol == protocol.Memcached {
		return testbed.MemcachedPool("main", addresses...)
	}
	return testbed.RedisPool("main", addresses...)
}

func (b *storeBed) put(pool testbed.Pool) int64 {
	if b.etcd == nil {
		b.etcd = testbed.Etcd(b)
	}
	return b.etcd.PutRouting(testbed.Routing(pool))
}

func (b *storeBed) member(etcd string) testbed.ProxyConfig {
	return testbed.ProxyConfig{Etcd: etcd, EtcdExtra: expiresSoon, Listeners: []testbed.Listener{{Protocol: string(b.protocol), Pool: "main"}}}
}

// each sends one request for each key, and counts the replies by their gist:
// a value, "ok", "miss" or "error".
func (b *storeBed) each(addr, value string) map[string]int {
	b.Helper()
	counts := map[string]int{}
	if b.protocol == protocol.Redis {
		c := testbed.DialRedis(b, addr)
		for i := range keyCount {
			c.Send(testbed.Command(map[bool][]string{true: {"GET", fmt.Sprint("k", i)}, false: {"SET", fmt.Sprint("k", i), value}}[value == ""]...))
		}
		for range keyCount {
			switch reply := c.Reply(); {
			case reply.IsError():
				counts["error"]++
			case reply.Null:
				counts["miss"]++
			default:
				counts[strings.ToLower(reply.Text)]++
			}
		}
		return counts
	}
	c := testbed.Dial(b, addr)
	for i := range keyCount {
		if value == "" {
			c.Send(fmt.Sprintf("mg k%d v\r\n", i))
		} else {
			c.Send(fmt.Sprintf("ms k%d %d\r\n%s\r\n", i, len(value), value))
		}
	}
	for range keyCount {
		switch line := c.Line(); line[:2] {
		case "VA":
			counts[c.Line()]++
		case "HD":
			counts["ok"]++
		case "EN":
			counts["miss"]++
		default:
			counts["error"]++
		}
	}
	return counts
}

func (b *storeBed) write(p *testbed.Proxy, value string) {
	b.Helper()
	b.wantAll("ok", b.each(p.Addr("main"), value))
}

func (b *storeBed) read(p *testbed.Proxy) map[string]int {
	b.Helper()
	return b.each(p.Addr("main"), "")
}

func (b *storeBed) wantAll(gist string, counts map[string]int) {
	b.Helper()
	if counts[gist] != keyCount {
		b.Fatalf("replies were %v, want all %q", counts, gist)
	}
}

func (b *storeBed) flush() {
	for _, server := range b.servers {
		if b.protocol == protocol.Redis {
			testbed.DialRedis(b, server.Addr).Want("OK", "FLUSHALL")
		} else {
			c := testbed.Dial(b, server.Addr)
			c.Send("flush_all\r\n")
			c.Expect("OK\r\n")
		}
	}
}

func (b *storeBed) awaitError(p *testbed.Proxy, cause string) {
	b.Helper()
	testbed.Eventually(b, "a routing_error with "+cause, func() bool { return strings.Contains(p.Status().RoutingError, cause) })
}

func TestACutOffProxyServesUntilTheOthersMoveOn(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		b.put(b.pool(0, 1))
		relay := testbed.StartRelay(b, b.etcd.Addr)
		connected, cut := testbed.StartProxy(b, b.member(b.etcd.Addr)), testbed.StartProxy(b, b.member(relay.Addr))
		relay.Cut()
		testbed.Eventually(b, "the lease to end", func() bool { return strings.Contains(connected.StatusText(), `"vanished"`) })
		b.write(cut, "before")

		revision := b.put(b.pool(0, 1, 2))
		connected.AwaitRevision(revision)
		b.wantAll("error", b.each(cut.Addr("main"), "unseen"))
		if code, body := cut.Get("/readyz"); code != http.StatusServiceUnavailable || !strings.Contains(body, "detached") {
			b.Errorf("/readyz gave %d %q", code, body)
		}
		relay.Heal()
		cut.AwaitRevision(revision)
		b.wantAll("before", b.read(cut))
	})
}

func TestAPausedProxyNeverAnswersFromItsOldPlan(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	b.put(b.pool(0, 1))
	running, paused := testbed.StartProxy(b, b.member(b.etcd.Addr)), testbed.StartProxy(b, b.member(b.etcd.Addr))
	b.write(paused, "old")
	waiting := testbed.DialRedis(b, paused.Addr("main"))
	waiting.Want("PONG", "PING")
	paused.Pause()
	running.AwaitRevision(b.put(b.pool(2).With("reshard: swap")))
	b.write(running, "new")
	waiting.Send(testbed.Command("GET", "k0"))
	paused.Resume()
	if reply := waiting.Reply(); !reply.IsError() && reply.Text != "new" {
		t.Fatalf("the proxy answered %q", reply)
	}
}

func TestAFleetServesWithoutEtcdThroughFlushes(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		revision := b.put(b.pool(0, 1, 2))
		p := testbed.StartProxy(b, b.member(b.etcd.Addr))
		b.flush()
		b.etcd.Kill()
		serveUntil := func(age float64) {
			testbed.Eventually(b, "the outage to last", func() bool {
				b.write(p, "v")
				return p.Metric("cacheproxy_etcd_contact_age_seconds") > age
			})
		}
		serveUntil(3)
		b.flush()
		serveUntil(6)
		b.etcd.Restart()
		p.AwaitRevision(revision)
		if strings.Contains(p.Log(), "refusing requests") {
			b.Error("the proxy refused requests")
		}
	})
}

func TestANewcomerToAnEmptyEtcdGoesOnFromTheServers(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		b.put(b.pool(0, 1))
		earlier := testbed.StartProxy(b, b.member(b.etcd.Addr))
		b.write(earlier, "kept")
		b.etcd.Kill()

		b.etcd = nil
		revision := b.put(b.pool(0, 1, 2))
		newcomer := testbed.StartProxy(b, b.member(b.etcd.Addr))
		b.wantAll("error", b.each(earlier.Addr("main"), "unseen"))
		b.wantAll("kept", b.read(newcomer))
		testbed.Eventually(b, "the keys to move", func() bool { return newcomer.Status().Settled && strings.Contains(newcomer.Log(), "reshard over") })
		newcomer.AwaitRevision(revision)
		b.wantAll("kept", b.read(newcomer))
	})
}

func TestAnOperatorCanForgetAProxyThatCannotBeFenced(t *testing.T) {
	b := newStoreBed(t, protocol.Memcached)
	b.put(b.pool(0))
	survivor, dead := testbed.StartProxy(b, b.member(b.etcd.Addr)), testbed.StartProxy(b, b.member(b.etcd.Addr))
	id := (&fleetBed{T: t}).status(dead).ID
	runCLI(t, "", "forget", id, "--etcd", b.etcd.Addr).want(1, "has not vanished")
	dead.Signal(syscall.SIGKILL)
	b.servers[0].Kill()
	revision := b.put(b.pool(1).With("reshard: swap"))
	testbed.Eventually(t, "the lease to end", func() bool { return strings.Contains(survivor.StatusText(), `"vanished"`) })
	testbed.Eventually(t, "status to name the remedy", func() bool {
		return strings.Contains(runCLI(t, "", "status", "--etcd", b.etcd.Addr, "--window", "0").stdout, "cacheproxy forget "+id)
	})
	runCLI(t, "", "forget", id, "--etcd", b.etcd.Addr).want(0, "no longer waits")
	survivor.AwaitRevision(revision)
}
