package fleet

import (
	"context"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// fencePatience is how long a leader tries to raise the stamps before it lets another.
	fencePatience = 4 * stamp.Period
	// maxClaims bounds the writes of unknown outcome that a proxy keeps track of.
	maxClaims = 8
)

// setClaim leaves a proxy under on_detach: refuse with none, so the fleet need not fence it.
func (s *session) setClaim(p *plan.Plan) {
	if s.config.OnDetach == config.DetachServe {
		s.claim = p.Claim
	}
}

// enrol adds this proxy's roster entry to a write, if it has changed. The returned
// function must be called if the write succeeds.
func (s *session) enrol(ops []clientv3.Op) (all []clientv3.Op, written func()) {
	claim := s.claim
	if s.enrolled && len(s.claims) == 1 && s.claims[0].Equal(claim) {
		return ops, func() {}
	}
	if n := len(s.claims); n == 0 || !s.claims[n-1].Equal(claim) {
		if s.claims = append(slices.Clip(s.claims), claim); n >= maxClaims {
			s.claims = []plan.Claim{{}, claim} // which nothing confirms
		}
		s.standing.setClaims(s.claims)
	}
	ops = append(ops, s.keys.enrol(plan.RosterEntry{ID: s.member.ID, AdminSocket: s.member.AdminSocket, Claim: claim}))
	if s.forgotten {
		ops = append(ops, s.keys.enrolUnlisted(claim))
	}
	return ops, func() {
		s.enrolled, s.forgotten = true, false
		if len(s.claims) > 1 {
			s.claims = []plan.Claim{claim}
			s.standing.setClaims(s.claims)
		}
	}
}

func (k keys) enrol(entry plan.RosterEntry) clientv3.Op {
	return clientv3.OpPut(k.roster+entry.ID, plan.Encode(&entry))
}

// enrolUnlisted stands in for the entries that etcd has lost, some of which may have been a plan ahead.
func (k keys) enrolUnlisted(claim plan.Claim) clientv3.Op {
	claim.Epoch++
	return k.enrol(plan.RosterEntry{ID: plan.Unlisted, Claim: claim})
}

// awaitUnlisted gives the proxies that etcd has forgotten their leases' time, in
// which they serve without asking the witnesses.
func (t *term) awaitUnlisted() {
	revision := t.fleet.stored[t.keys.roster+plan.Unlisted].GetModRevision()
	if revision != 0 && revision != t.unlistedAt && !t.interrupted {
		t.outage.GraceEnds = time.Now().Add(t.config.LeaseTTL)
	}
	t.unlistedAt, t.input.Outage = revision, t.outage
}

// fence has the stamps follow the plan, and strikes off the vanished proxies that they have stopped.
func (t *term) fence() error {
	view := t.State().View
	if view == nil || t.input.Plan == nil || view.Plan.Generation != t.input.Plan.Generation {
		return nil
	}
	claims, raise := t.input.Fence()
	t.steward.keep(view, raise, claims)
	if len(claims) == 0 || !raise {
		t.fencingSince = time.Time{}
		return nil
	}
	if t.fencingSince.IsZero() {
		t.fencingSince = time.Now()
	}
	if !t.steward.keeper.Fenced() {
		return t.giveWayIfStuck()
	}
	for _, entry := range t.input.Vanished {
		if key := t.keys.roster + entry.ID; slices.ContainsFunc(claims, entry.Equal) {
			if err := t.commit(clientv3.OpDelete(key), t.fleet.unchanged(key), t.fleet.unchanged(t.keys.members+entry.ID)); err != nil {
				return err
			}
			t.log.Info("a proxy that vanished can no longer serve", zap.String("id", entry.ID))
		}
	}
	return nil
}

// giveWayIfStuck resigns, in case it is only this proxy that cannot reach the witnesses.
func (t *term) giveWayIfStuck() error {
	if time.Since(t.fencingSince) < fencePatience {
		return nil
	}
	t.fencingSince = time.Now()
	t.log.Warn("the fleet cannot move on: a proxy has vanished, and too few servers take the stamp that would stop it. "+
		"If it is not running, use cacheproxy forget", zap.String("id", t.input.Vanished[0].ID))
	if len(t.input.Members) == 1 || plan.Outdated(t.input.Members) != nil {
		return nil
	}
	_, err := t.write(clientv3.OpDelete(t.election.Key()))
	return err
}

// Forget strikes a vanished proxy off the roster, on the operator's word that it has stopped.
func (o *Operator) Forget(ctx context.Context, id string) (found bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	response, err := o.client.Txn(ctx).
		If(clientv3.Compare(clientv3.CreateRevision(o.keys.members+id), "=", 0), clientv3.Compare(clientv3.CreateRevision(o.keys.roster+id), ">", 0)).
		Then(clientv3.OpDelete(o.keys.roster + id)).Commit()
	return err == nil && response.Succeeded, o.explain(err)
}
