package e2e

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func (b *storeBed) fleetOn(pool testbed.Pool) *testbed.Proxy {
	b.put(pool)
	return testbed.StartProxy(b, b.member(b.etcd.Addr))
}

// awaitStamps waits for the leader's first visit, which follows the first plan.
func (b *storeBed) awaitStamps(servers ...int) {
	b.Helper()
	key := fmt.Sprintf("%sstamp:%.8x", protocol.ReservedPrefix, sha256.Sum256([]byte(testbed.Prefix+"/")))
	for _, i := range servers {
		c := dialKeyClient(b.T, b.protocol, b.servers[i].Addr)
		testbed.Eventually(b, "a server to be stamped", func() bool { return strings.Contains(c.get(key), `"token"`) })
	}
}

func TestAnAddressEditAndItsRollbackMoveTheKeys(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		p := b.fleetOn(b.pool(0, 1))
		b.write(p, "old")
		p.AwaitRevision(b.put(b.pool(0, 2)))
		b.wantAll("old", b.read(p))
		b.write(p, "new")
		p.AwaitRevision(b.put(b.pool(0, 1)))
		b.wantAll("new", b.read(p))
	})
}

func TestAnotherAddressOfTheSameServerMovesNothing(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		p := b.fleetOn(b.pool(0, 1))
		b.write(p, "kept")
		relay, direct := testbed.StartRelay(b, b.servers[1].Addr), testbed.Routing(b.pool(0, 1))
		for _, document := range []string{strings.Replace(direct, b.servers[1].Addr, relay.Addr, 1), direct} {
			p.AwaitRevision(b.etcd.PutRouting(document))
			b.wantAll("kept", b.read(p))
		}
		if strings.Contains(p.Log(), "reshard") {
			b.Error("the edit began a reshard")
		}
	})
}

func TestAPromotedReplicaKeepsItsKeysAndTheOldPrimaryLosesItsOwn(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	toPrimary := testbed.StartRelay(t, b.servers[0].Addr)
	onPrimary := testbed.RedisPool("main", toPrimary.Addr)
	p := b.fleetOn(onPrimary)
	b.write(p, "old")
	b.awaitStamps(0)
	primary, replica := testbed.DialRedis(t, b.servers[0].Addr), testbed.DialRedis(t, b.servers[1].Addr)
	primary.Want("OK", "CONFIG", "SET", "repl-diskless-sync-delay", "0")
	host, port, _ := strings.Cut(b.servers[0].Addr, ":")
	replica.Want("OK", "REPLICAOF", host, port)
	testbed.Eventually(t, "the replica to have the keys and the stamp", func() bool {
		return replica.Do("GET", "k0").Text == "old"
	})
	replica.Want("OK", "REPLICAOF", "NO", "ONE")
	toPrimary.Cut()
	p.AwaitRevision(b.put(b.pool(1)))
	b.wantAll("old", b.read(p))

	b.write(p, "new")
	toPrimary.Heal()
	p.AwaitRevision(b.put(onPrimary))
	b.wantAll("new", b.read(p))
}

func TestOnlyTheFleetsOwnLeftoversAreDeleted(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		p := b.fleetOn(b.pool(0, 1))
		b.write(p, "old")
		b.awaitStamps(1)
		b.wantAll("ok", b.each(b.servers[2].Addr, "theirs"))
		b.put(b.pool(0, 1, 2))
		b.awaitError(p, "stray")
		b.wantAll("theirs", b.each(b.servers[2].Addr, ""))

		p.AwaitRevision(b.put(b.pool(0).With("reshard: swap")))
		b.write(p, "new")
		p.AwaitRevision(b.put(b.pool(0, 1)))
		b.wantAll("new", b.read(p))
	})
}

func TestAServerThatLeftCleanAndWasReusedIsNotTheFleets(t *testing.T) {
	b := newStoreBed(t, protocol.Memcached)
	p := b.fleetOn(b.pool(0, 1))
	p.AwaitRevision(b.put(b.pool(0)))
	b.wantAll("ok", b.each(b.servers[1].Addr, "theirs"))
	b.put(b.pool(0, 1))
	b.awaitError(p, "stray")
	b.wantAll("theirs", b.each(b.servers[1].Addr, ""))
}

func TestAnotherFleetsServerIsNotTakenForACopyOfOurs(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	ours, theirs := b.onFile(b.pool(0)), b.onFile(b.pool(1))
	b.write(theirs, "theirs")
	// As if both fleets knew their own server by one address, such as 127.0.0.1:6379.
	direct := testbed.DialRedis(t, b.servers[1].Addr)
	theirs.Kill()
	key := direct.Do("KEYS", "__cacheproxy:stamp:*").Items[0].Text
	direct.Want("OK", "SET", key, strings.ReplaceAll(direct.Do("GET", key).Text, b.servers[1].Addr, b.servers[0].Addr))

	ours.WriteRouting(testbed.Routing(b.pool(0, 1)))
	b.awaitError(ours, "stray")
	b.wantAll("theirs", b.each(b.servers[1].Addr, ""))
}

func TestAPoolsKeysMoveWhileItsProxiesAreDown(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	other := testbed.MemcachedPool("other", testbed.Memcached(t).Addr)
	b.etcd = testbed.Etcd(t)
	b.etcd.PutRouting(testbed.Routing(b.pool(0), other))
	bystander := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: b.etcd.Addr, Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "other"}}})
	p := testbed.StartProxy(t, b.member(b.etcd.Addr))
	b.write(p, "kept")
	p.AwaitRevision(p.Status().RoutingRevision)
	p.Stop()
	bystander.AwaitRevision(b.etcd.PutRouting(testbed.Routing(b.pool(0, 1), other)))
	b.wantAll("kept", b.read(testbed.StartProxy(t, b.member(b.etcd.Addr))))
}

func TestAServerThatWasRemovedWhileOutReturnsWithNoOldValue(t *testing.T) {
	b := newStoreBed(t, protocol.Memcached)
	relay := testbed.StartRelay(t, b.servers[1].Addr)
	both := testbed.MemcachedPool("main", b.servers[0].Addr, relay.Addr).With("failover: {to: next}")
	p := b.fleetOn(both)
	b.write(p, "old")
	b.awaitStamps(1)
	relay.Cut()
	testbed.Eventually(t, "writes to be diverted", func() bool { return b.each(p.Addr("main"), "diverted")["ok"] == keyCount })
	p.AwaitRevision(b.put(b.pool(0)))
	b.write(p, "new")
	relay.Heal()
	p.AwaitRevision(b.put(both))
	b.wantAll("new", b.read(p))
}
