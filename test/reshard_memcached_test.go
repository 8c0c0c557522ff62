package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestMemcachedWithoutRoomHasTheEditRejected(t *testing.T) {
	t.Parallel()
	b := &reshardBed{T: t, speaks: protocol.Memcached, servers: []*testbed.Server{testbed.Memcached(t), testbed.Memcached(t, "-m", "2")}}
	p := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(b.pool(1)), Threads: 1, Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main"}},
	})
	b.proxies = []*testbed.Proxy{p, p}
	keys, value := reshardKeys("k", 600), strings.Repeat("v", 10_000)
	edit := func(settings ...string) string {
		return testbed.Routing(b.pool(2, append(settings, "reshard: move")...))
	}

	// These fit, until the new server fills up while they move.
	b.write(b.addr(0), keys, "v")
	p.WriteRouting(edit("reshard_rate: 30"))
	b.awaitSweep()
	b.write(b.servers[1].Addr, reshardKeys("large", 12), strings.Repeat("v", 400_000))
	b.awaitRejection("it evicted items")
	testbed.DialMemcached(t, b.servers[1].Addr).Do("flush_all")
	b.write(b.addr(0), keys, value)

	writes := func() (count int) {
		_, rest, _ := strings.Cut(testbed.DialMemcached(t, b.servers[1].Addr).Do("stats"), "STAT cmd_set ")
		if _, err := fmt.Sscan(rest, &count); err != nil {
			t.Fatal(err)
		}
		return count
	}
	before := writes()
	p.WriteRouting(edit())
	b.awaitRejection("its new keys need about")
	if after := writes(); after > before+1 { // the one that tells which server it is
		t.Errorf("the server was tried: its writes went from %d to %d", before, after)
	}
	b.want(b.addr(0), keys, value)

	p.SetRouting(edit("when_full: evict"))
	if counts := b.read(b.addr(0), b.movingTo(b.pool(2), keys)); counts[value] == 0 || counts[""] == 0 {
		t.Errorf("of the keys that were let evict, %d hit and %d missed", counts[value], counts[""])
	}
}

func TestMemcachedWriteThatMissesTheNewServerIsNotAcknowledged(t *testing.T) {
	b := newReshardBed(t, protocol.Memcached)
	relay := testbed.StartRelay(t, b.servers[3].Addr)
	grown := b.pool(3, "reshard_rate: 200")
	grown.Servers = append(grown.Servers, relay.Addr)
	keys := reshardKeys("k", 2000)
	moving := b.movingTo(grown, keys)
	b.write(b.addr(0), keys, "old")
	revision := b.put(grown)
	b.awaitSweep()
	relay.Cut()
	c := testbed.DialMemcached(t, b.addr(1))
	for _, key := range moving[:20] {
		if reply := c.Do(fmt.Sprintf("set %s 0 0 3", key), "new"); !strings.HasPrefix(reply, "SERVER_ERROR") {
			t.Fatalf("with the new server cut off, a write gave %q", reply)
		}
	}
	relay.Heal()
	b.await(revision)
	if counts := b.read(b.addr(0), moving[:20]); counts["old"]+counts["new"] != 20 {
		t.Errorf("keys whose writes failed read as %v", counts)
	}
	b.want(b.addr(1), moving[20:], "old")
}
