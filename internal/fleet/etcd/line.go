package etcd

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// shortLine is the largest fleet whose candidates are cheap to sort.
	shortLine = 16
	// A search looks back over nearLeases IDs, then widening times as many, and so on.
	// Past farLeases they are those of another member of etcd.
	nearLeases, widening, farLeases = 1 << 8, 16, 1 << 44
	// sampleSize bounds what each look reads.
	sampleSize = 8
)

// awaitTurn takes a place in the election under a prefix, and waits while it finds a
// candidate ahead. The library's Campaign, which must follow, has etcd sort them all, and
// for a fleet that starts or reconnects together that grows with the square of its size.
func (s *session) awaitTurn(ctx context.Context, prefix string) error {
	if s.State().Proxies <= shortLine {
		return nil
	}
	own := fmt.Sprintf("%s%x", prefix, s.leaseID)
	if _, err := s.write(when{absent(own)}, clientv3.OpPut(own, s.State().ID, clientv3.WithLease(s.leaseID))); err != nil {
		return err
	}
	for {
		ahead, err := s.findAhead(ctx, prefix, own)
		if ahead == nil {
			return err
		}
		// The watch is from now, which etcd need not search its history for, so a read follows it.
		watching, stop := context.WithCancel(clientv3.WithRequireLeader(ctx))
		gone := s.client.Watch(watching, string(ahead.Key), clientv3.WithFilterPut())
		stored, _, err := s.read(ctx, string(ahead.Key), clientv3.WithKeysOnly())
		ended := false
		if stored[string(ahead.Key)].GetCreateRevision() == ahead.CreateRevision {
			ended = len((<-gone).Events) == 0
		}
		if stop(); err != nil || ended {
			return err
		}
	}
}

// findAhead returns an older candidate, or nil if none is near. Keys are named for their
// leases, whose IDs etcd counts up, so it looks just before its own.
func (s *session) findAhead(ctx context.Context, prefix, own string) (ahead *mvccpb.KeyValue, err error) {
	stored, _, err := s.read(ctx, own, clientv3.WithKeysOnly())
	place := stored[own].GetCreateRevision()
	for back := int64(nearLeases); err == nil && ahead == nil && back <= min(farLeases, int64(s.leaseID)); back *= widening {
		from := fmt.Sprintf("%s%x", prefix, int64(s.leaseID)-back)
		stored, _, err = s.read(ctx, from, clientv3.WithRange(own), clientv3.WithLimit(sampleSize), clientv3.WithKeysOnly())
		for _, kv := range stored {
			if kv.CreateRevision < place && kv.CreateRevision > ahead.GetCreateRevision() {
				ahead = kv
			}
		}
	}
	return ahead, err
}
