package e2e

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	fleetNamespaces = `namespaces: [{pattern: "user:*:"}]`
	toGutter        = "failover: {to: gutter}"
)

// namespaceOn returns a namespace whose version a server has, and keys of it on another.
func (b *outageBed) namespaceOn(versionServer, keyServer int) (name string, keys []string) {
	table, err := routing.Parse([]byte(b.document()))
	if err != nil {
		b.Fatal(err)
	}
	place := func(key string) int { return table.Pool("main").Place([]byte(key)) }
	for i := 0; name == "" || place(name) != versionServer; i++ {
		name = fmt.Sprintf("user:%d%d%d:", versionServer, keyServer, i)
	}
	for i := 0; len(keys) < 3; i++ {
		if key := fmt.Sprint(name, i); place(key) == keyServer {
			keys = append(keys, key)
		}
	}
	return name, keys
}

// editUnderTraffic writes through each proxy in turn and reads through the other, until
// both have settled. Every third write is a delete of the namespace, if there is one throughout.
func (b *outageBed) editUnderTraffic(document string, staysNamespace bool) {
	b.Helper()
	revision := b.etcd.PutRouting(document)
	round := 0
	testbed.Eventually(b, "the edit", func() bool {
		for range 6 {
			round++
			name := fmt.Sprintf("user:traffic%d:", round%5)
			value, written := fmt.Sprint(revision, ".", round), name+"k"
			if staysNamespace && round%3 == 0 {
				value, written = outageMiss, name
			}
			b.users[round%2].write(value, written)
			if got := b.users[1-round%2].read(name + "k"); got != value && (got != outageMiss || staysNamespace) {
				b.Fatalf("%sk is %s after a write of %s", name, got, value)
			}
			b.users[1-round%2].write(value, written) // so that the next round has something to be stale with
		}
		return !slices.ContainsFunc(b.proxies, func(p *testbed.Proxy) bool {
			status := p.Status()
			return status.RoutingRevision != revision || !status.Settled
		})
	})
}

func TestNamespacesInAFleet(t *testing.T) {
	eachOutageBed(t, func(b *outageBed) {
		b.etcd = testbed.Etcd(b)
		patient := func(settings ...string) string { return testbed.Routing(b.pool.With(settings...), b.gutterPool) }
		b.etcd.PutRouting(patient())
		slowLink := testbed.StartRelay(b, b.etcd.Addr)
		b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
		b.join(testbed.ProxyConfig{Etcd: slowLink.Addr, EtcdExtra: neverExpires})

		// One proxy hears of each plan late, so the two straddle every step of an edit.
		slowLink.Delay(20 * time.Millisecond)
		for i, settings := range [][]string{{fleetNamespaces}, nil, {fleetNamespaces}} {
			b.users[0].write(fmt.Sprint("before ", i), "user:1:quiet", "outside")
			b.editUnderTraffic(patient(settings...), false)
			b.expect(outageMiss, "user:1:quiet")
			b.expect(fmt.Sprint("before ", i), "outside")
		}
		slowLink.Delay(0)

		// The version's server fails and returns, and so does that of some keys.
		revision := b.etcd.PutRouting(b.document(toGutter, fleetNamespaces))
		for _, p := range b.proxies {
			p.AwaitRevision(revision)
		}
		deleted, deletedKeys := b.namespaceOn(0, 1)
		other, divertedKeys := b.namespaceOn(1, 0)
		_, rewrittenKeys := b.namespaceOn(0, 2)
		all := slices.Concat(deletedKeys, divertedKeys, rewrittenKeys)
		b.users[0].write("old", all...)
		b.servers[0].Pause()
		b.awaitState("diverted")
		b.users[0].write(outageMiss, deleted)
		b.users[1].write("diverted", slices.Concat(divertedKeys, rewrittenKeys)...)
		b.expect("diverted", slices.Concat(divertedKeys, rewrittenKeys)...)
		b.users[0].write(outageMiss, other)
		b.expect(outageMiss, divertedKeys...)
		b.servers[0].Resume()
		b.awaitState("up")
		b.expect(outageMiss, all...)

		// A reshard moves versions and keys alike.
		b.users[0].write("moved", all...)
		b.pool.Servers = b.pool.Servers[1:]
		b.editUnderTraffic(patient(fleetNamespaces), true)
		b.expect("moved", all...)
	})
}

func TestNamespacesFollowARoutingFileThroughRestarts(t *testing.T) {
	t.Parallel()
	s := redisValueStore(t)
	p := s.proxy()
	for _, settings := range [][]string{{fleetNamespaces}, nil, {fleetNamespaces}} {
		s.dial(p.Addr("main")).set("user:1:a", "old")
		p.Kill()
		p.WriteRouting(testbed.Routing(s.pool.With(settings...)))
		p.Restart()
		testbed.Eventually(t, "the file to be in force", func() bool { s := p.Status(); return s.Settled && s.RoutingError == "" })
		s.dial(p.Addr("main")).want("user:1:a", noValue)
	}
}

func TestHotAndReplicatedNamespaces(t *testing.T) {
	b := newZoneBed(t, 2, twoZones, fleetNamespaces, "hot_keys: {min_rate: 1, copy_ttl: 10m}", "timeout: 10s")
	keys := []string{"user:1:a", "user:1:b", "user:1:c"}
	b.setAll(0, keys, "old")
	reader := b.dial(1)
	// No one key is read often, but their version is.
	n := 0
	untilCounted(b.proxies[1], copyHitsMetric, func() {
		n++
		reader.Get(fmt.Sprint("user:1:", n))
	})
	writer := b.dial(0)
	for round := range 20 {
		writer.Do("delete user:1:")
		if value, found := reader.Get(keys[0]); found {
			t.Fatalf("%s is %q after its namespace was deleted", keys[0], value)
		}
		b.setAll(0, keys, fmt.Sprint(round))
		b.wantAll(keys, fmt.Sprint(round))
	}

	// A namespace outlives the primary of its version.
	b.servers[b.holders("user:1:")[0]].Kill()
	b.awaitShort(true)
	b.wantAll(keys, "19")
}
