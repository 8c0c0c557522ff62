package etcd

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
)

// A lease tracks whether the fleet still waits for this proxy. It counts from
// when a renewal was sent, so it runs out here no later than it does in etcd.
// The client library counts from the reply, which is too late.
type lease struct {
	permit *permit // is told of changes under mu, so they arrive in order

	mu       sync.Mutex
	id       clientv3.LeaseID
	expires  time.Time
	expiry   *time.Timer
	detached bool
}

func (l *lease) current() clientv3.LeaseID {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.id
}

func (l *lease) extend(id clientv3.LeaseID, sent time.Time, seconds int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.id, l.expires = id, sent.Add(time.Duration(seconds)*time.Second)
	if !l.detached {
		l.permit.setLease(l.expires)
	}
	if l.expiry != nil {
		l.expiry.Stop()
	}
	l.expiry = time.AfterFunc(time.Until(l.expires), func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.id != clientv3.NoLease && !time.Now().Before(l.expires) {
			l.set(true)
		}
	})
}

// release forgets the lease and returns its ID.
func (l *lease) release() clientv3.LeaseID {
	l.mu.Lock()
	defer l.mu.Unlock()
	id := l.id
	l.id, l.expires = clientv3.NoLease, time.Time{}
	return id
}

func (l *lease) detach() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.set(true)
}

// attach is for a proxy that has registered and then caught up with the plan.
func (l *lease) attach() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.set(!time.Now().Before(l.expires))
}

func (l *lease) set(detached bool) {
	if detached == l.detached {
		return
	}
	if l.detached = detached; detached {
		l.permit.setLease(time.Now())
		l.permit.Log.Warn("detached from the fleet")
	} else {
		l.permit.setLease(l.expires)
		l.permit.Log.Info("attached to the fleet again")
	}
	l.permit.Update(func(s *fleet.State) { s.Detached = detached })
}

// acquireLease keeps the previous session's lease if etcd still has it, as it
// does after a restart. The proxy then keeps its place in the election too.
func (s *session) acquireLease() error {
	if s.lease.current() != clientv3.NoLease {
		if err := s.renewLease(); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout())
	defer cancel()
	sent := time.Now()
	granted, err := s.client.Grant(ctx, int64(math.Ceil(s.config.LeaseTTL.Seconds())))
	if err != nil {
		return fmt.Errorf("asking for a lease: %w", err)
	}
	s.lease.extend(granted.ID, sent, granted.TTL)
	return nil
}

func (s *session) renewLease() error {
	ctx, cancel := context.WithTimeout(s.ctx, min(s.patience(), max(s.timeout(), s.config.LeaseTTL/2)))
	defer cancel()
	sent := time.Now()
	if id := s.lease.current(); s.leaseID == id {
		if seconds := s.renewals.renew(ctx, s, id); seconds > 0 {
			s.lease.extend(id, sent, seconds)
			return nil
		}
	}
	var renewed *clientv3.LeaseKeepAliveResponse
	err := s.login.around(ctx, s.client.ActiveConnection(), func() error {
		return withLeader(ctx, func(ctx context.Context) (err error) {
			renewed, err = s.client.KeepAliveOnce(ctx, s.lease.current())
			return err
		})
	})
	if errors.Is(err, rpctypes.ErrLeaseNotFound) {
		s.lease.release()
		s.lease.detach()
	}
	if err != nil {
		return fmt.Errorf("renewing the lease: %w", rpctypes.Error(err))
	}
	s.lease.extend(renewed.ID, sent, renewed.TTL)
	return nil
}

// renewals is a stream that stays open, since a new one costs etcd more than the renewal does.
type renewals struct {
	stream etcdserverpb.Lease_LeaseKeepAliveClient
	end    context.CancelFunc
}

// renew returns the lease's TTL. If that is not positive, a call of its own finds the cause.
func (r *renewals) renew(ctx context.Context, s *session, id clientv3.LeaseID) (seconds int64) {
	var lasting context.Context
	if r.stream == nil {
		lasting, r.end = context.WithCancel(clientv3.WithRequireLeader(s.ctx))
	}
	defer context.AfterFunc(ctx, r.end)()
	var err error
	if r.stream == nil {
		r.stream, err = etcdserverpb.NewLeaseClient(s.client.ActiveConnection()).LeaseKeepAlive(lasting)
	}
	if err == nil && r.stream.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: int64(id)}) == nil {
		if reply, err := r.stream.Recv(); err == nil {
			return reply.TTL
		}
	}
	r.end() // so no late reply is taken for that of a later request
	r.stream = nil
	return 0
}

// ownRenewal stands in for the library's keep-alive, which an election starts
// unasked. keepLeaseAlive does that work, and the library's timers would go on
// waking an idle proxy three times a second.
type ownRenewal struct{ clientv3.Lease }

func (ownRenewal) KeepAlive(context.Context, clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	none := make(chan *clientv3.LeaseKeepAliveResponse)
	close(none)
	return none, nil
}

func (s *session) keepLeaseAlive() error {
	renew := time.NewTicker(s.config.LeaseTTL / 3)
	defer renew.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return s.ctx.Err()
		case <-renew.C:
			if err := s.renewLease(); err != nil {
				return err
			}
			s.renewed.Send() // one wake-up serves both
		}
	}
}
