package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// follow registers, then reads the plan, then applies it and each later one.
// In that order no barrier can miss the proxy: a plan published after the
// registration waits for it, and one published before is what it reads.
func (s *session) follow() error {
	if err := s.removePredecessor(); err != nil {
		return err
	}
	if err := s.report(); err != nil {
		return err
	}
	published, err := s.newPlanFeed()
	if err != nil {
		return err
	}
	s.current.Store(s)
	s.Update(func(state *fleet.State) { state.OutOfTouch = "" })
	s.Log.Info("registered with the fleet", zap.String("id", s.Member.ID), zap.String("prefix", s.config.Prefix))

	verify := time.NewTicker(verifyInterval)
	defer verify.Stop()
	considered, drained, unawaited := &mvccpb.KeyValue{}, &plan.Plan{}, false
	for {
		if stored := published.stored; stored != considered {
			considered = stored
			mayLead, err := s.consider(published)
			if err != nil {
				return err
			}
			published.noteRole(s.State().Plan)
			if mayLead && !s.campaigning {
				s.campaigning = true
				s.start(s.stand)
			}
			continue // consider may have read the plan again
		}
		if s.Draining == nil && s.Member.Fault == "" && !s.planLost {
			if p := s.State().Plan; p != nil {
				s.setClaim(p)
			}
			s.lease.attach()
		}
		if unawaited {
			unawaited = false // the next check writes it, if no plan comes first
		} else if err := s.report(); err != nil {
			return err
		}
		select {
		case <-s.ctx.Done():
			return s.ctx.Err()
		case <-s.Draining:
			unawaited = s.State().Plan.OnlyExtends(s.Member.Drained)
			drained = s.yieldToDelivery(drained)
			s.Drained()
		case <-s.News:
			s.TakeNews()
		case response, open := <-published.changes:
			err = published.apply(response, open)
		case <-s.renewed:
			verify.Reset(verifyInterval)
			err = s.verifyUnlessBusy(published)
		case <-s.verifyNow:
			verify.Reset(verifyInterval)
			err = s.verify(published)
		case <-verify.C:
			err = s.verify(published)
		}
		if err != nil {
			return err
		}
	}
}

// yieldToDelivery keeps back the answer to a plan that ends a hold or spreads a key, so that
// etcd first gets it to the members that still wait for it. It returns that plan.
func (s *session) yieldToDelivery(before *plan.Plan) *plan.Plan {
	holds := func(p *plan.Plan) bool { return p.Reshard != nil && p.Reshard.Phase == plan.PhaseHold }
	announces := func(key plan.HotKey) bool {
		return slices.ContainsFunc(key.Copies, func(c plan.Copy) bool { return c.State == plan.CopyAnnounced })
	}
	state := s.State()
	// Writes wait for a retiring copy's barrier.
	spreads := slices.ContainsFunc(before.HotKeys, announces) && !slices.ContainsFunc(state.Plan.HotKeys, plan.HotKey.Retiring)
	if !holds(state.Plan) && (holds(before) || spreads) {
		wakeup.Sleep(s.ctx, min(time.Duration(state.Proxies)*deliveryPerMember, maxDelivery))
	}
	return state.Plan
}

// verifyUnlessBusy spares etcd the check during barriers, when it has most to do. A plan
// that came and was answered has just shown that the watch works and the record is there.
func (s *session) verifyUnlessBusy(published *planFeed) error {
	if !published.delivered || published.changes == nil || s.reportedAt < published.revision || s.State().Leading {
		return s.verify(published)
	}
	published.delivered = false
	s.Update(func(state *fleet.State) { state.LastContact = time.Now() })
	return nil
}

// verify makes one small read while nothing in etcd changes.
func (s *session) verify(published *planFeed) error {
	revision, err := s.verifyRecord()
	if err != nil {
		return err
	}
	select {
	case s.checked <- revision:
	default:
	}
	return published.verify(revision)
}

// consider acts on a new value of the plan key. A proxy may lead unless it cannot
// follow the plan, which a later release may have written.
func (s *session) consider(published *planFeed) (mayLead bool, err error) {
	stored, err := decodePlan(published.stored)
	if errors.Is(err, plan.ErrNewerFormat) {
		return false, s.leaveElection(err)
	}
	if own := s.State().Plan; own != nil && isBehind(stored, own) {
		return false, s.restorePlan(own, published)
	}
	if stored == nil {
		return true, nil
	}
	view, err := s.Compile(stored)
	if err != nil {
		return false, s.leaveElection(err)
	}
	if s.planLost = s.isPlanLost(view); s.planLost {
		return true, nil // as leader it can set that right
	}
	if s.State().View == nil { // etcd may go the moment that the listeners open
		s.setClaim(stored)
		if err := s.report(); err != nil {
			return false, err
		}
	}
	s.Adopt(stored, view)
	if s.Member.Fault != "" {
		// Barriers have been passing this proxy by, so it registers and reads again.
		s.setFault(nil)
		if err := s.report(); err != nil {
			return false, err
		}
		return true, published.load()
	}
	return true, nil
}

// isPlanLost asks the witnesses, once in a session, whether etcd has lost a later plan.
func (s *session) isPlanLost(view *plan.View) bool {
	if s.planCurrent || view == nil {
		return false
	}
	latest := s.Stamps.Latest(view.Plan.Claim, s.Links.To(view.Table))
	if s.planCurrent = latest <= view.Plan.Epoch; !s.planCurrent {
		s.Log.Warn("the servers know of a later plan than etcd has; waiting for it")
		s.latestEpoch.Store(latest)
		s.stopServing()
	}
	return !s.planCurrent
}

// stopServing overrides whatever the lease and the witnesses would allow.
func (s *session) stopServing() {
	s.claim = plan.Claim{}
	s.permit.setClaims(nil)
	s.lease.detach()
}

// leaveElection is for a proxy that cannot follow the plan. This session or an earlier
// one on the same lease may have a place. Only the session's end stops a campaign.
func (s *session) leaveElection(fault error) error {
	s.setFault(fault)
	err := s.resign()
	if s.campaigning {
		return errors.Join(fault, err)
	}
	return err
}

// restorePlan puts the plan back after etcd has lost it or gone back to an older one.
// Plans thus only move forward, and a restored routing document is handled like
// any edit. It is the one write of the plan that is not the leader's, who may be
// a newcomer that never saw the lost plan.
func (s *session) restorePlan(own *plan.Plan, published *planFeed) error {
	response, err := s.write(when{published.unchanged()}, clientv3.OpPut(s.keys.plan, plan.Encode(own)), s.keys.putUnlisted(own.Claim))
	if err != nil {
		return err
	}
	if response.Succeeded {
		s.Log.Warn("etcd had lost the plan in force; put it back", zap.Int64("plan", own.Generation.Number))
	}
	return published.load()
}

func (s *session) setFault(err error) {
	s.Member.Fault = ""
	if err != nil {
		s.Member.Fault = fmt.Sprintf("cannot follow the plan: %v", err)
		if !errors.Is(err, plan.ErrMovingOnAccess) { // that plan alone knows where the keys are
			s.Member.Fault += fmt.Sprintf(" (if no proxy can, delete %s)", s.keys.plan)
		}
		s.Log.Error("cannot follow the plan", zap.Error(err))
		s.stopServing()
	}
	s.Update(func(state *fleet.State) { state.Fault = s.Member.Fault })
}

// report writes the member record and the roster entry if either has changed.
func (s *session) report() error {
	record := plan.Encode(&s.Member)
	ops, written := s.addRosterEntry([]clientv3.Op{clientv3.OpPut(s.keys.members+s.Member.ID, record, clientv3.WithLease(s.leaseID))})
	if record == s.reported && len(ops) == 1 {
		return nil
	}
	response, err := s.write(nil, ops...)
	if err != nil {
		return err
	}
	written()
	s.reported, s.reportedAt = record, response.Header.Revision
	return nil
}

// verifyRecord detects a restore even when etcd's revision has caught up again,
// since only this session writes the record, and does so for every plan.
func (s *session) verifyRecord() (revision int64, err error) {
	key := s.keys.members + s.Member.ID
	stored, revision, err := s.read(s.ctx, key, clientv3.WithKeysOnly())
	if err == nil && stored[key].GetModRevision() != s.reportedAt {
		s.lease.detach()
		return 0, errors.New("etcd has lost this proxy's member record")
	}
	return revision, err
}

// removePredecessor deletes the records of a killed process that had this admin
// socket. It would otherwise hold up barriers, and perhaps the leadership, until its
// lease expired and it was fenced. Its ID began with the same host, so no others are read.
func (s *session) removePredecessor() error {
	if !s.predecessorPending {
		return nil
	}
	host := s.Member.ID[:strings.LastIndexByte(s.Member.ID, '-')+1]
	roster, _, err := s.read(s.ctx, s.keys.roster+host, clientv3.WithPrefix())
	if err != nil {
		return err
	}
	for key, kv := range roster {
		if decodeRosterEntry(key, kv).AdminSocket == s.Member.AdminSocket {
			if _, err := s.write(nil, clientv3.OpDelete(key)); err != nil {
				return err
			}
		}
	}
	stored, _, err := s.read(s.ctx, s.keys.members+host, clientv3.WithPrefix())
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout())
	defer cancel()
	for key, kv := range stored {
		if old := decodeMember(key, kv); old.AdminSocket == s.Member.AdminSocket {
			if _, err := s.client.Revoke(ctx, clientv3.LeaseID(kv.Lease)); err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
				return fmt.Errorf("revoking the lease of %s: %w", old.ID, err)
			}
			s.Log.Info("took over from a dead predecessor", zap.String("id", old.ID))
		}
	}
	s.predecessorPending = false
	return nil
}
