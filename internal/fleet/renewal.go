package fleet

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A renewer sends a session's renewals down one stream. The library's
// KeepAliveOnce opens a stream for each, and logs in again for every stream,
// which costs etcd a password hash and a write.
type renewer struct {
	session context.Context
	leases  pb.LeaseClient

	stream pb.Lease_LeaseKeepAliveClient // nil until the next renewal opens one
	cancel context.CancelFunc
	term   uint64 // the raft term of the last reply
}

// renew returns the seconds that the lease now has. A stream stays with one
// member, so it is given up when that member is behind term, the newest known:
// a deposed etcd leader can go on renewing leases that the others let expire.
func (r *renewer) renew(ctx context.Context, id clientv3.LeaseID, term uint64) (seconds int64, err error) {
	if r.term < term {
		r.hangUp()
	}
	for {
		reused := r.stream != nil
		reply, err := r.exchange(ctx, id)
		if err == nil {
			if r.term = reply.GetHeader().GetRaftTerm(); reply.TTL <= 0 {
				return 0, rpctypes.ErrLeaseNotFound
			}
			return reply.TTL, nil
		}
		r.hangUp()
		if ctx.Err() != nil {
			return 0, ctx.Err()
		}
		if err = rpctypes.Error(err); !reused && status.Code(err) != codes.Unavailable {
			return 0, err
		}
	}
}

func (r *renewer) exchange(ctx context.Context, id clientv3.LeaseID) (reply *pb.LeaseKeepAliveResponse, err error) {
	var lifetime context.Context
	if r.stream == nil {
		lifetime, r.cancel = context.WithCancel(clientv3.WithRequireLeader(r.session))
	}
	defer context.AfterFunc(ctx, r.cancel)()
	if r.stream == nil {
		if r.stream, err = r.leases.LeaseKeepAlive(lifetime, grpc.WaitForReady(true)); err != nil {
			return nil, err
		}
	}
	// After io.EOF, it is Recv that says why the stream has ended.
	if err := r.stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return r.stream.Recv()
}

func (r *renewer) hangUp() {
	if r.cancel != nil {
		r.cancel()
	}
	r.stream = nil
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
