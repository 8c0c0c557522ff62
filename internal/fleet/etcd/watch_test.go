package etcd

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// These faults leave the connection to etcd healthy, so no new session hides them.
func TestWatchCacheRecoversFromBrokenWatch(t *testing.T) {
	const key = testbed.Prefix + "/routing"
	etcd := testbed.Etcd(t)
	n := &node{Follower: &fleet.Follower{}, dialer: dialer{config: config.Etcd{LeaseTTL: time.Minute}}}
	c, err := (&session{node: n, ctx: t.Context(), client: etcd.Client}).watch(key, key)
	if err != nil {
		t.Fatal(err)
	}
	receive := func() {
		t.Helper()
		select {
		case response, open := <-c.changes:
			c.apply(response, open)
		case <-time.After(testbed.Patience):
			t.Fatal("the watch delivered nothing")
		}
	}
	wantRecovered := func(text string) {
		t.Helper()
		_, current, _ := c.read()
		if err := c.verifyIfPast(current); err != nil || string(c.stored[key].GetValue()) != text {
			t.Fatalf("the cache has %v, want %q; error %v", c.stored, text, err)
		}
		revision := etcd.PutRouting("watched")
		if receive(); c.stored[key].GetModRevision() != revision {
			t.Fatalf("the new watch missed revision %d", revision)
		}
	}

	c.changes = make(clientv3.WatchChan)
	etcd.PutRouting("missed in silence")
	wantRecovered("missed in silence")

	if _, err := etcd.Client.Compact(t.Context(), etcd.PutRouting("compacted")); err != nil {
		t.Fatal(err)
	}
	c.changes = etcd.Client.Watch(t.Context(), key, clientv3.WithRev(1))
	receive()
	wantRecovered("compacted")

	c.revision += 100
	if err := c.verify(); err == nil || !strings.Contains(err.Error(), "went back") {
		t.Fatalf("a revision that went backwards gave %v", err)
	}
}
