// Package etcd runs a fleet through etcd: NewNode joins one, and an Operator steers
// one from outside.
//
// A node works in sessions (session.go). Each keeps the lease alive (lease.go),
// registers and follows the plan (membership.go, feed.go), and stands for election
// (leadership.go, line.go, standby.go, publish.go). The leader also fences proxies that have vanished (roster.go),
// recovers a plan that etcd has lost (recovery.go), keeps the history and stores
// the servers found in DNS (discovery.go).
package etcd

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
)

// A node is a member of the fleet. It runs one session after another; the lease
// and the plan in force outlive each of them.
type node struct {
	*fleet.Follower
	dialer
	keys   keys
	lease  lease
	permit permit
	// standby has the member lead only when no proxy can.
	standby bool

	// claim is what the roster should say of this proxy, and claims all that it may say.
	claim  plan.Claim
	claims []plan.Claim
	// rolledBack is set when etcd has gone back in time, until the roster says so.
	rolledBack bool
	// latestEpoch is one that the witnesses showed and the plan lacked.
	latestEpoch atomic.Int64

	// current is the session that is registered, if any.
	current atomic.Pointer[session]
	// interrupted is set once a session has failed, which to a leader is an outage.
	interrupted bool
	// lastMembers is the last member list trusted as leader.
	lastMembers []string
	// predecessorPending is set until the records of a killed predecessor have been removed.
	predecessorPending bool
}

// NewNode returns a node that has not yet contacted etcd.
func NewNode(cfg config.Etcd, o fleet.Options) (fleet.Node, error) {
	d, err := newDialer(cfg, credentials.FromContext(pool.OrUnscoped(o.Scope)))
	if err != nil {
		return nil, err
	}
	n := &node{dialer: d, keys: newKeys(cfg.Prefix), standby: o.Standby, predecessorPending: !o.Successor && o.Self.AdminSocket != ""}
	n.Follower = fleet.NewFollower(o, stamp.Fleet(n.keys.root+"/"))
	n.permit.Follower, n.lease.permit = n.Follower, &n.permit
	if cfg.OnDetach == config.DetachServe {
		n.permit.headStart = min(cfg.LeaseTTL/2, maxHeadStart)
	}
	n.Update(func(s *fleet.State) { s.LastContact = time.Now() })
	return n, nil
}

// Run implements fleet.Node.
func (n *node) Run(ctx context.Context) {
	retry := backoff.NewExponentialBackOff()
	retry.InitialInterval, retry.MaxInterval = 50*time.Millisecond, time.Second
	var lastLogged time.Time
	for ctx.Err() == nil {
		started := time.Now()
		err := n.runSession(ctx)
		if ctx.Err() != nil {
			break
		}
		n.interrupted, n.rolledBack = true, n.rolledBack || errors.Is(err, errWentBack)
		registered := n.current.Swap(nil) != nil
		changed := false
		n.Update(func(s *fleet.State) { changed, s.OutOfTouch = s.OutOfTouch != err.Error(), err.Error() })
		if changed || time.Since(lastLogged) > 30*time.Second {
			lastLogged = time.Now()
			n.Log.Warn("out of touch with etcd; the plan in force stays", zap.Strings("endpoints", n.config.Endpoints), zap.Error(err))
		}
		if registered && time.Since(started) > retry.MaxInterval {
			retry.Reset()
		}
		wakeup.Sleep(ctx, retry.NextBackOff())
	}
	n.leave()
}

// leave gives up the lease and the roster entry, so that neither a barrier nor the
// next leader waits for this proxy.
func (n *node) leave() {
	id := n.lease.release()
	if n.permit.setClaims(nil); id == clientv3.NoLease && len(n.claims) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), n.timeout())
	defer cancel()
	client, err := n.dial(ctx)
	if err == nil {
		defer client.Close()
		if _, err = client.Delete(ctx, n.keys.roster+n.Member.ID); err == nil && id != clientv3.NoLease {
			_, err = client.Revoke(ctx, id)
		}
	}
	if err != nil {
		n.Log.Warn("could not leave the fleet; the lease will expire", zap.Error(err))
	}
}

// Survey implements fleet.Node. It reads etcd, since only the leader watches members.
func (n *node) Survey(ctx context.Context) (fleet.Survey, error) {
	s := n.current.Load()
	if s == nil {
		return fleet.Survey{}, n.State().Explain("out of touch with etcd")
	}
	stored, _, err := s.read(ctx, n.keys.election, clientv3.WithRange(through(n.keys.routing)))
	if err != nil {
		return fleet.Survey{}, err
	}
	d := decoder{keys: n.keys}
	d.refresh(stored)
	return d.Survey, nil
}
