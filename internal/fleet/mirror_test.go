package fleet

import (
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// These faults leave the connection to etcd healthy, so no new session hides them.
func TestMirrorRecoversFromBrokenWatch(t *testing.T) {
	const key = testbed.Prefix + "/routing"
	etcd := testbed.Etcd(t)
	node := &Etcd{follower: &follower{}, dialer: dialer{config: config.Etcd{LeaseTTL: time.Minute}}}
	m, err := (&session{Etcd: node, ctx: t.Context(), client: etcd.Client}).newMirror(key, key)
	if err != nil {
		t.Fatal(err)
	}
	receive := func() {
		t.Helper()
		select {
		case response, open := <-m.changes:
			m.absorb(response, open)
		case <-time.After(testbed.Patience):
			t.Fatal("the watch delivered nothing")
		}
	}
	wantRecovered := func(text string) {
		t.Helper()
		_, current, _ := m.read()
		if err := m.verifyIfPast(current); err != nil || string(m.stored[key].GetValue()) != text {
			t.Fatalf("the mirror has %v, want %q; error %v", m.stored, text, err)
		}
		revision := etcd.PutRouting("watched")
		if receive(); m.stored[key].GetModRevision() != revision {
			t.Fatalf("the new watch missed revision %d", revision)
		}
	}

	m.changes = make(clientv3.WatchChan)
	etcd.PutRouting("missed in silence")
	wantRecovered("missed in silence")

	if _, err := etcd.Client.Compact(t.Context(), etcd.PutRouting("compacted")); err != nil {
		t.Fatal(err)
	}
	m.changes = etcd.Client.Watch(t.Context(), key, clientv3.WithRev(1))
	receive()
	wantRecovered("compacted")

	m.revision += 100
	if err := m.verify(); err == nil || !strings.Contains(err.Error(), "went back") {
		t.Fatalf("a revision that went backwards gave %v", err)
	}
}
