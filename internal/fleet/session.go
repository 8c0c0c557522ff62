package fleet

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
)

const (
	// verifyInterval bounds how long a dead watch goes unnoticed. It is longer
	// than the default time between renewals, each of which brings a check forward.
	verifyInterval = 2 * time.Second
	// redialTime is the least that gRPC waits after a refused connection.
	redialTime = 800 * time.Millisecond
	// returnTime is ample for running proxies to find that etcd is back.
	returnTime = 5 * time.Second
)

// A session is one unbroken stretch of contact with etcd. Any failure ends it,
// and the next dials, registers and reads everything afresh: one remedy for a
// dead link, an expired token, a lost lease and a restore.
type session struct {
	*Etcd
	ctx     context.Context
	end     context.CancelCauseFunc
	tasks   sync.WaitGroup
	client  *clientv3.Client
	leaseID clientv3.LeaseID
	outage  leader.Outage
	// othersBackAt is zero unless etcd was out of reach just before this session.
	othersBackAt time.Time

	// reported is the member record as last written, at reportedAt.
	reported   string
	reportedAt int64
	// enrolled is set once this session has written the roster entry.
	enrolled bool
	// vetted is set once the witnesses know of no plan later than etcd's, and outdated until then if they do.
	vetted, outdated bool
	// verifyNow brings the next check forward.
	verifyNow chan struct{}
	// pulse gives the leader etcd's revision at each check.
	pulse       chan int64
	campaigning bool
}

// runSession returns the reason that the session ended.
func (e *Etcd) runSession(ctx context.Context) (err error) {
	s := &session{Etcd: e, verifyNow: make(chan struct{}, 1), pulse: make(chan int64, 1)}
	s.ctx, s.end = context.WithCancelCause(ctx)
	defer s.end(nil)
	if s.client, err = e.dial(s.ctx); err != nil {
		return err
	}
	defer s.client.Close()
	s.client.Lease = ownRenewal{s.client.Lease}
	asked := time.Now()
	if err := s.acquireLease(); err != nil {
		return err
	}
	if e.interrupted || time.Since(asked) >= redialTime {
		s.othersBackAt = time.Now().Add(returnTime)
	}
	s.leaseID = e.lease.current()
	if e.interrupted {
		s.outage = leader.Outage{GraceEnds: time.Now().Add(e.config.LeaseTTL), Roster: e.roster}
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
		s.verifySoon()
	}
	return s.ctx.Err()
}

func (s *session) verifySoon() {
	select {
	case s.verifyNow <- struct{}{}:
	default:
	}
}

// read returns keys and the revision they were read at.
func (s *session) read(ctx context.Context, key string, options ...clientv3.OpOption) (map[string]*mvccpb.KeyValue, int64, error) {
	ctx, cancel := context.WithTimeout(ctx, s.timeout())
	defer cancel()
	response, err := s.client.Get(ctx, key, options...)
	if err != nil {
		return nil, 0, fmt.Errorf("reading %s from etcd: %w", key, err)
	}
	s.update(func(state *State) { state.LastContact = time.Now() })
	stored := make(map[string]*mvccpb.KeyValue, len(response.Kvs))
	for _, kv := range response.Kvs {
		stored[string(kv.Key)] = kv
	}
	return stored, response.Header.Revision, nil
}

// write runs op if the conditions hold.
func (s *session) write(op clientv3.Op, conditions ...clientv3.Cmp) (*clientv3.TxnResponse, error) {
	return s.writeAll([]clientv3.Op{op}, conditions...)
}

func (s *session) writeAll(ops []clientv3.Op, conditions ...clientv3.Cmp) (*clientv3.TxnResponse, error) {
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout())
	defer cancel()
	response, err := s.client.Txn(ctx).If(conditions...).Then(ops...).Commit()
	if err != nil {
		return nil, fmt.Errorf("writing %s to etcd: %w", ops[0].KeyBytes(), err)
	}
	return response, nil
}
