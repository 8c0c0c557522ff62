package e2e

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// The fleet stops waiting for a proxy whose lease is over, so a write that it has
// in flight can land on a server that no longer owns the key.
func TestARefusingProxyAcknowledgesNothingAfterItsLease(t *testing.T) {
	f := newFleetBed(t)
	slow := testbed.StartRelay(t, f.servers["a"].Addr)
	f.etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", slow.Addr)))
	toEtcd := testbed.StartRelay(t, f.etcd.Addr)
	refusing := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: toEtcd.Addr, EtcdExtra: "lease_ttl: 4s, on_detach: refuse"})
	connected := f.join(neverExpires)
	plain, transaction := testbed.DialRedis(t, refusing.Addr("main")), testbed.DialRedis(t, refusing.Addr("main"))
	consumer := testbed.DialRedis(t, refusing.Addr("main"))
	consumer.Send(testbed.Command("BLPOP", "jobs", "0"))
	subscriber, tracker := testbed.DialRedis(t, refusing.Addr("main")), dialTracking(t, refusing.Addr("main"), "")
	subscriber.Want("[subscribe news 1]", "SUBSCRIBE", "news")
	tracker.Want("(nil)", "GET", "cached")
	old := testbed.DialRedis(t, f.servers["a"].Addr)
	awaitBlocked(t, f.servers["a"], 1)
	transaction.Want("OK", "MULTI")
	transaction.Want("QUEUED", "SET", "whereami", "written")

	slow.Stall()
	sent := refusing.Metric("cacheproxy_server_requests_total")
	plain.Send(testbed.Command("SET", "whereami", "written"))
	transaction.Send(testbed.Command("EXEC"))
	refusing.AwaitMetric(sent+2, "cacheproxy_server_requests_total")
	toEtcd.Cut()
	f.moveTo("b", connected)
	slow.Heal()

	for _, c := range []*testbed.RedisConn{plain, transaction} {
		if reply := c.Reply(); !reply.IsError() || !strings.Contains(reply.Text, "may have taken effect") {
			t.Errorf("a write that no reader will see was answered %q", reply)
		}
	}
	// The others may move keys and channels without it.
	// If the server stayed silent past its timeout, the wait was ended by hanging up.
	if reply := consumer.Reply(); !reply.IsError() || !strings.Contains(reply.Text, "lost contact") && !strings.Contains(reply.Text, "was disconnected") {
		t.Errorf("a blocked client was answered %q", reply)
	}
	subscriber.ExpectClosed()
	wantNext(t, tracker, flushPush)
	wantLast(t, old, "last", "RPUSH jobs last", "LPOP jobs")
}
