package fleet

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Etcd is a member of a fleet that coordinates through etcd. It runs one
// session after another; the lease and the plan in force outlive each of them.
type Etcd struct {
	*follower
	dialer
	keys     keys
	lease    lease
	standing standing

	// claim is what the roster should say of this proxy, and claims all that it may say.
	claim  plan.Claim
	claims []plan.Claim
	// forgotten is set when etcd has gone back in time, until the roster says so.
	forgotten bool

	// current is the session that is registered, if any.
	current atomic.Pointer[session]
	// interrupted is set once a session has failed, which to a leader is an outage.
	interrupted bool
	// roster is the last member list trusted as leader.
	roster      []string
	seatCleared bool
}

// NewEtcd returns a node that has not yet contacted etcd.
func NewEtcd(cfg config.Etcd, self plan.Member, path DataPath, log *zap.Logger) (*Etcd, error) {
	e := &Etcd{follower: newFollower(self, stamp.Fleet(newKeys(cfg.Prefix).root+"/"), path, log), keys: newKeys(cfg.Prefix)}
	if e.standing.follower = e.follower; cfg.OnDetach == config.DetachServe {
		e.standing.headStart = min(cfg.LeaseTTL/2, maxHeadStart)
	}
	e.state.LastContact = time.Now()
	e.lease.onChange, e.lease.onDeadline = e.setDetached, e.setDeadline
	var err error
	e.dialer, err = newDialer(cfg)
	return e, err
}

// ShareSeat implements Node. The predecessor's lease must be left alone.
func (e *Etcd) ShareSeat() { e.seatCleared = true }

// Run implements Node.
func (e *Etcd) Run(ctx context.Context) {
	retry := backoff.NewExponentialBackOff()
	retry.InitialInterval, retry.MaxInterval = 50*time.Millisecond, time.Second
	var lastLogged time.Time
	for ctx.Err() == nil {
		started := time.Now()
		err := e.runSession(ctx)
		if ctx.Err() != nil {
			break
		}
		e.interrupted, e.forgotten = true, e.forgotten || errors.Is(err, errWentBack)
		registered := e.current.Swap(nil) != nil
		changed := false
		e.update(func(s *State) { changed, s.OutOfTouch = s.OutOfTouch != err.Error(), err.Error() })
		if changed || time.Since(lastLogged) > 30*time.Second {
			lastLogged = time.Now()
			e.log.Warn("out of touch with etcd; the plan in force stays", zap.Strings("endpoints", e.config.Endpoints), zap.Error(err))
		}
		if registered && time.Since(started) > retry.MaxInterval {
			retry.Reset()
		}
		select {
		case <-ctx.Done():
		case <-time.After(retry.NextBackOff()):
		}
	}
	e.leave()
}

// leave gives up the lease and the roster entry, so that neither a barrier nor the
// next leader waits for this proxy.
func (e *Etcd) leave() {
	id := e.lease.release()
	if e.standing.setClaims(nil); id == clientv3.NoLease && len(e.claims) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), e.timeout())
	defer cancel()
	client, err := e.dial(ctx)
	if err == nil {
		defer client.Close()
		if _, err = client.Delete(ctx, e.keys.roster+e.member.ID); err == nil && id != clientv3.NoLease {
			_, err = client.Revoke(ctx, id)
		}
	}
	if err != nil {
		e.log.Warn("could not leave the fleet; the lease will expire", zap.Error(err))
	}
}

// Survey implements Node. It reads etcd, since only the leader watches members.
func (e *Etcd) Survey(ctx context.Context) (Survey, error) {
	s := e.current.Load()
	if s == nil {
		return Survey{}, e.State().Explain("out of touch with etcd")
	}
	stored, _, err := s.read(ctx, e.keys.election, clientv3.WithRange(through(e.keys.routing)))
	if err != nil {
		return Survey{}, err
	}
	c := census{keys: e.keys}
	c.refresh(stored)
	return c.Survey, nil
}

func (e *Etcd) setDetached(detached bool) {
	e.update(func(s *State) { s.Detached = detached })
	if detached {
		e.log.Warn("detached from the fleet")
	} else {
		e.log.Info("attached to the fleet again")
	}
}

func (e *Etcd) setDeadline(deadline time.Time) {
	e.update(func(s *State) { s.AttachedUntil = deadline })
	e.standing.setLease(deadline)
}

func (e *Etcd) timeout() time.Duration { return callTimeout(e.config) }
