package etcd

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	// verifyInterval bounds how long a dead watch goes unnoticed. It is longer
	// than the default time between renewals, each of which brings a check forward.
	verifyInterval = 2 * time.Second
	// redialTime is the least that gRPC waits after a refused connection.
	redialTime = 800 * time.Millisecond
	// queuePerMember is how long each member may keep etcd busy, up to maxQueue for all.
	queuePerMember, maxQueue = 2 * time.Millisecond, 10 * time.Second
	// deliveryPerMember is about how long etcd takes to send one a plan, up to maxDelivery for all.
	deliveryPerMember, maxDelivery = 150 * time.Microsecond, time.Second
	// returnTime is ample for running proxies to find that etcd is back.
	returnTime = 5 * time.Second
)

// A session is one unbroken stretch of contact with etcd. Any failure ends it,
// and the next dials, registers and reads everything afresh: one remedy for a
// dead link, an expired token, a lost lease and a restore.
type session struct {
	*node
	ctx     context.Context
	end     context.CancelCauseFunc
	tasks   sync.WaitGroup
	client  *clientv3.Client
	leaseID clientv3.LeaseID
	outage  leader.Reconnection
	// othersBackAt is zero unless etcd was out of reach just before this session.
	othersBackAt time.Time

	// reported is the member record as last written, at reportedAt.
	reported   string
	reportedAt int64
	// onRoster is set once this session has written the roster entry.
	onRoster bool
	// planCurrent is set once the witnesses know of no plan later than etcd's. Until
	// then planLost is set if they do.
	planCurrent, planLost bool
	// verifyNow brings the next check forward, and so does renewed if it may find something.
	verifyNow, renewed wakeup.Signal
	// checked gives the leader etcd's revision at each check.
	checked     chan int64
	campaigning bool
	renewals    renewals
}

// runSession returns the reason that the session ended.
func (n *node) runSession(ctx context.Context) (err error) {
	s := &session{node: n, verifyNow: wakeup.New(), renewed: wakeup.New(), checked: make(chan int64, 1)}
	s.ctx, s.end = context.WithCancelCause(ctx)
	defer s.end(nil)
	if s.client, err = n.dial(s.ctx); err != nil {
		return err
	}
	defer s.client.Close()
	s.client.Lease = ownRenewal{s.client.Lease}
	asked := time.Now()
	if err := s.acquireLease(); err != nil {
		return err
	}
	if n.interrupted || time.Since(asked) >= redialTime {
		s.othersBackAt = time.Now().Add(returnTime)
	}
	s.leaseID = n.lease.current()
	if n.interrupted {
		s.outage = leader.Reconnection{GraceEnds: time.Now().Add(n.config.LeaseTTL), Roster: n.lastMembers}
	}
	s.start(s.keepLeaseAlive)
	s.start(s.watchConnection)
	s.start(s.follow)
	s.tasks.Wait()
	return context.Cause(s.ctx)
}

// start runs a task whose return ends the session.
func (s *session) start(task func() error) {
	s.tasks.Go(func() { s.end(task()) })
}

// watchConnection asks for a check when etcd goes or returns, since it may not
// have kept its data.
func (s *session) watchConnection() error {
	conn := s.client.ActiveConnection()
	for conn.WaitForStateChange(s.ctx, conn.GetState()) {
		s.verifyNow.Send()
	}
	return s.ctx.Err()
}

// patience bounds a read or a write. At a barrier each waits behind those of the whole
// fleet, and to give up then would have every member start a new session at once.
func (s *session) patience() time.Duration {
	return s.timeout() + min(time.Duration(s.State().Proxies)*queuePerMember, maxQueue)
}

// read returns keys and the revision they were read at.
func (s *session) read(ctx context.Context, key string, options ...clientv3.OpOption) (map[string]*mvccpb.KeyValue, int64, error) {
	ctx, cancel := context.WithTimeout(ctx, s.patience())
	defer cancel()
	response, err := s.client.Get(ctx, key, options...)
	if err != nil {
		return nil, 0, fmt.Errorf("reading %s from etcd: %w", key, err)
	}
	s.Update(func(state *fleet.State) { state.LastContact = time.Now() })
	return byKey(response.Kvs), response.Header.Revision, nil
}

// when lists the conditions of a write.
type when []clientv3.Cmp

// write runs all of ops, or none if a condition fails.
func (s *session) write(conditions when, ops ...clientv3.Op) (*clientv3.TxnResponse, error) {
	ctx, cancel := context.WithTimeout(s.ctx, s.patience())
	defer cancel()
	response, err := s.client.Txn(ctx).If(conditions...).Then(ops...).Commit()
	if err != nil {
		return nil, fmt.Errorf("writing %s to etcd: %w", ops[0].KeyBytes(), err)
	}
	return response, nil
}
