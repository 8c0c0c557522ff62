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
		b.etcd.PutRouting(b.document(toGutter))
		slowLink := testbed.StartRelay(b, b.etcd.Addr)
		b.join(testbed.ProxyConfig{Etcd: b.etcd.Addr, EtcdExtra: neverExpires})
		b.join(testbed.ProxyConfig{Etcd: slowLink.Addr, EtcdExtra: neverExpires})

		// One proxy hears of each plan late, so the two straddle every step of an edit.
		slowLink.Delay(20 * time.Millisecond)
		for i, settings := range [][]string{{toGutter, fleetNamespaces}, {toGutter}, {toGutter, fleetNamespaces}} {
			b.users[0].write(fmt.Sprint("before ", i), "user:1:quiet", "outside")
			b.editUnderTraffic(b.document(settings...), false)
			b.expect(outageMiss, "user:1:quiet")
			b.expect(fmt.Sprint("before ", i), "outside")
		}
		slowLink.Delay(0)

		// The version's server fails and returns, and so does that of some keys.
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
		b.editUnderTraffic(b.document(toGutter, fleetNamespaces), true)
		b.expect("moved", all...)
	})
}
