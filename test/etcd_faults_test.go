package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// leaderlessEtcd returns a member that accepts calls but has lost its quorum, as
// one does that is cut off from its peers and not from its clients.
func leaderlessEtcd(t *testing.T) string {
	member := testbed.Etcd(t)
	// A second member that never starts leaves it without a quorum.
	if _, err := member.Client.MemberAdd(t.Context(), []string{"http://" + testbed.FreeAddr(t)}); err != nil {
		t.Fatal(err)
	}
	testbed.Eventually(t, "the member to lose its leader", func() bool {
		status, err := member.Client.Status(t.Context(), member.Addr)
		return err == nil && status.Leader == 0
	})
	return member.Addr
}

func TestCLIPassesOverAnEtcdMemberWithNoLeader(t *testing.T) {
	t.Parallel()
	endpoints := leaderlessEtcd(t) + "," + testbed.Etcd(t).Addr
	for i := range 2 {
		document := testbed.Routing(testbed.RedisPool("main", fmt.Sprint("unused:", i+1)))
		runCLI(t, document, "apply", "-", "--etcd", endpoints).want(0, "Stored as revision")
	}
}

func TestFleetWorksPastAnEtcdMemberThatHasNoLeader(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	config := testbed.ProxyConfig{Etcd: leaderlessEtcd(t) + "," + f.etcd.Addr, EtcdExtra: "lease_ttl: 9s"}
	leader, follower := testbed.StartProxy(t, config), testbed.StartProxy(t, config)
	f.awaitChecks(leader, 4) // and so for a renewal of the lease
	f.moveTo("b", leader, follower)
	leader.Signal(syscall.SIGTERM)
	f.must(leader.Wait(testbed.Patience))
	f.moveTo("a", follower)
	if strings.Contains(leader.Log()+follower.Log(), "out of touch") {
		t.Error("a proxy lost touch with etcd")
	}
}

func TestNewcomerLetsEarlierProxiesRestoreThePlanToAnEmptyEtcd(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	relay := testbed.StartRelay(t, f.etcd.Addr)
	earlier := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: relay.Addr, EtcdExtra: expiresSoon})
	relay.Cut()
	f.etcd.Kill()
	newcomer := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: "lease_ttl: 6s", Unready: true})
	newcomer.AwaitLogged("out of touch")
	f.replaceEtcd(func(string) {})
	f.etcd.PutRouting(f.routingTo("b"))
	newcomer.AwaitLogged("waiting for running proxies to put their plan back")

	relay.Heal()
	earlier.AwaitLogged("put it back")
	f.moveTo("b", earlier, newcomer)
}
