//go:build upgrade

package upgrade

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// newKey is a setting that the previous release cannot read, and that changes no reply.
const newKey = "when_full: evict"

// wantWaiting requires that an edit with newKey and a fourth server waits for those
// proxies, and that an upgraded one says so.
func (f *fleet) wantWaiting(edit int64, upgraded *proxy, outdated ...*proxy) {
	f.Helper()
	ids := f.ids(outdated...)
	named := strings.Join(ids, ", ") + " run"
	f.awaitPrinted("Upgrade: while prox", "serving without etcd", "the stored document waits", named, "would not honour: when_full, moving keys")
	f.awaitCopiesInUse() // the leader has had its chances
	status := f.status(upgraded)
	if status.Upgrade == nil || !slices.Equal(status.Upgrade.Outdated, ids) || !strings.Contains(status.RoutingWaits, named) {
		f.Errorf("/v1/status has %+v and %q, want %v", status.Upgrade, status.RoutingWaits, ids)
	}
	if status.RoutingRevision == edit || status.Reshard != nil || f.keptOn(f.servers[3].Addr) > 0 {
		f.Fatalf("the edit has not waited: %+v", status)
	}
}

// wantUpgraded requires that the edit comes in force by itself, and the keys move.
func (f *fleet) wantUpgraded(edit int64) {
	f.Helper()
	f.awaitInForce(edit)
	f.awaitCopiesInUse()
	if status := f.status(f.proxies[0]); status.Upgrade != nil || f.keptOn(f.servers[3].Addr) == 0 {
		f.Errorf("the new server has %d keys, and the upgrade is %+v", f.keptOn(f.servers[3].Addr), status.Upgrade)
	}
}

func TestUpgradeLeaderFirst(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		a, b, c := f.proxies[0], f.proxies[1], f.proxies[2]
		f.awaitLeaderAmong(a)
		f.replace(a, testbed.Binary(f))
		f.awaitLeaderAmong(a)
		edit := f.apply(4, newKey)
		f.wantWaiting(edit, a, b, c)

		f.replace(b, testbed.Binary(f))
		f.wantWaiting(edit, a, c)
		// The lead passes over the proxy that has stood longest, as that is outdated.
		f.stop(a, testbed.Binary(f))
		f.awaitLeaderAmong(b)
		f.replace(a, testbed.Binary(f))
		f.wantWaiting(edit, a, c)

		f.replace(c, testbed.Binary(f))
		f.wantUpgraded(edit)
	})
}

func TestUpgradeLeaderLastByReloading(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		a, b, c := f.proxies[0], f.proxies[1], f.proxies[2]
		f.awaitLeaderAmong(a)
		// The edit comes too early, and is taken up again by a leader that can read it.
		edit := f.apply(4, newKey)
		f.awaitPrinted("the stored document is rejected", "when_full")

		f.reload(c, testbed.Binary(f))
		f.awaitLeaderAmong(c)
		f.wantWaiting(edit, c, a, b)
		f.reload(b, testbed.Binary(f))
		f.wantWaiting(edit, c, a)
		f.reload(a, testbed.Binary(f))
		f.wantUpgraded(edit)
	})
}

func TestRollBackAndUpgradeAgain(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		for _, p := range f.proxies {
			f.replace(p, testbed.Binary(f))
		}
		f.wantUpgraded(f.apply(4, newKey))

		// It cannot serve while the document has the key, and holds no edit up.
		a := f.proxies[0]
		f.restart(a, previous)
		f.awaitPrinted(f.status(a).ID+" runs an earlier release, which cannot join a fleet that has: when_full", "written by a newer cacheproxy")
		f.awaitCopiesInUse()
		if status := f.status(a); status.Ready || status.RoutingRevision != 0 {
			f.Fatalf("the previous release has taken the plan: %+v", status)
		}
		// Without the key it is let in, once the keys have moved.
		edit := f.apply(3)
		f.startTraffic(a)
		if status := f.status(a); status.RoutingRevision != edit || status.Reshard != nil {
			f.Fatalf("it was let in too early: %+v", status)
		}
		f.awaitCopiesInUse()

		for _, p := range f.proxies[1:] {
			f.replace(p, previous)
		}
		// The servers' stamps and summaries are now out of date, and must not count later.
		f.awaitInForce(f.apply(2))
		for _, p := range f.proxies {
			f.replace(p, testbed.Binary(f))
		}
		f.wantUpgraded(f.apply(4, newKey))
	})
}

func TestUpgradeDuringAReshardOfThePreviousRelease(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		a, b, c := f.proxies[0], f.proxies[1], f.proxies[2]
		edit := f.apply(4, "reshard_rate: 12")
		phase := map[protocol.Name]string{protocol.Redis: "moving", protocol.Memcached: "copying"}[f.protocol]
		testbed.Eventually(f, "keys to be on their way", func() bool {
			r := f.status(a).Reshard
			return r != nil && string(r.Phase) == phase && f.keptOn(f.servers[3].Addr) > 0
		})
		// A Redis move has switched, so the old proxies finish it. A memcached move is undone.
		f.replace(c, testbed.Binary(f))
		if f.protocol == protocol.Memcached {
			f.awaitPrinted("would not honour: moving keys")
		}
		f.replace(b, testbed.Binary(f))
		f.replace(a, testbed.Binary(f))
		f.wantUpgraded(edit)
	})
}

func TestAProxyThatWasTakenForGoneIsLetBackIn(t *testing.T) {
	eachFleet(t, func(f *fleet) {
		a, b, c := f.proxies[0], f.proxies[1], f.proxies[2]
		text, err := os.ReadFile(c.ProcessFile)
		must(f.T, err)
		must(f.T, os.WriteFile(c.ProcessFile, []byte(strings.Replace(string(text), longLease, "lease_ttl: 5s, on_detach: refuse", 1)), 0o600))
		f.replace(c, previous)
		f.replace(a, testbed.Binary(f))
		f.replace(b, testbed.Binary(f))
		edit := f.apply(4)
		f.awaitPrinted(f.status(c).ID + " runs an earlier release, which would not honour: moving keys")

		c.endTraffic()
		c.Pause()
		f.proxies = f.proxies[:2]
		f.wantUpgraded(edit)

		c.Resume()
		f.proxies = append(f.proxies, c)
		f.awaitInForce(edit)
		f.startTraffic(c)
		f.awaitCopiesInUse()
	})
}
