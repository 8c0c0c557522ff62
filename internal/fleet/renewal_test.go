package fleet

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/testbed"
)

func TestRenewalsShareAStreamWhileItCanBeTrusted(t *testing.T) {
	etcd := testbed.Etcd(t)
	relay := testbed.StartRelay(t, etcd.Addr)
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{relay.Addr}, Logger: etcd.Client.GetLogger()})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	granted, err := client.Grant(t.Context(), 600)
	if err != nil {
		t.Fatal(err)
	}
	r := renewer{session: t.Context(), leases: clientv3.RetryLeaseClient(client)}
	renew := func(when string, term uint64, wantStreams float64) {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
		defer cancel()
		seconds, err := r.renew(ctx, granted.ID, term)
		if streams := etcd.Calls("LeaseKeepAlive"); err != nil || seconds != 600 || streams != wantStreams {
			t.Fatalf("%s: %d s after %v streams, want 600 after %v; error %v", when, seconds, streams, wantStreams, err)
		}
	}

	renew("at first", granted.RaftTerm, 1)
	renew("in the same term", granted.RaftTerm, 1)
	renew("once another member is in a later term", granted.RaftTerm+1, 2)
	relay.Cut()
	relay.Heal()
	renew("after a cut", 0, 3)

	relay.Stall()
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := r.renew(brief, granted.ID, 0); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a stalled renewal gave %v", err)
	}
	relay.Heal()
	// The late reply to that renewal must not pass for this one's.
	if _, err := r.renew(t.Context(), granted.ID+1, 0); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Fatalf("renewing an unknown lease gave %v", err)
	}
}
