package etcd

import (
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// fenceTimeout is how long a leader tries to raise the stamps before it lets another.
	fenceTimeout = 4 * stamp.Period
	// maxClaims bounds the writes of unknown outcome that a proxy keeps track of.
	maxClaims = 8
)

// The roster lists every proxy that may be serving, with the claim by which it may.
// An entry has no lease, so the leader knows whom to fence when a member vanishes.

// setClaim takes a plan's claim. Under on_detach: refuse a proxy has none, so it needs no fence.
func (s *session) setClaim(p *plan.Plan) {
	if s.config.OnDetach == config.DetachServe {
		s.claim = p.Claim
	}
}

// addRosterEntry adds this proxy's roster entry to a write, if it has changed. The returned
// function must be called if the write succeeds.
func (s *session) addRosterEntry(ops []clientv3.Op) (all []clientv3.Op, written func()) {
	claim := s.claim
	if s.onRoster && len(s.claims) == 1 && s.claims[0].Equal(claim) {
		return ops, func() {}
	}
	if n := len(s.claims); n == 0 || !s.claims[n-1].Equal(claim) {
		if s.claims = append(slices.Clip(s.claims), claim); n >= maxClaims {
			s.claims = []plan.Claim{{}, claim} // which nothing confirms
		}
		s.permit.setClaims(s.claims)
	}
	ops = append(ops, s.keys.putEntry(plan.RosterEntry{ID: s.Member.ID, AdminSocket: s.Member.AdminSocket, Claim: claim}))
	if s.rolledBack {
		ops = append(ops, s.keys.putUnlisted(claim))
	}
	return ops, func() {
		s.onRoster, s.rolledBack = true, false
		if len(s.claims) > 1 {
			s.claims = []plan.Claim{claim}
			s.permit.setClaims(s.claims)
		}
	}
}

func (k keys) putEntry(entry plan.RosterEntry) clientv3.Op {
	return clientv3.OpPut(k.roster+entry.ID, plan.Encode(&entry))
}

// putUnlisted stands in for the entries that etcd has lost, some of which may have been a plan ahead.
func (k keys) putUnlisted(claim plan.Claim) clientv3.Op {
	claim.Epoch++
	return k.putEntry(plan.RosterEntry{ID: plan.Unlisted, Claim: claim})
}

// awaitUnlisted waits out the leases of the proxies that etcd has forgotten, since
// they serve that long without asking the witnesses.
func (l *leadership) awaitUnlisted() {
	revision := l.watched.stored[l.keys.roster+plan.Unlisted].GetModRevision()
	if revision != 0 && revision != l.unlistedAt && !l.interrupted {
		l.outage.GraceEnds = time.Now().Add(l.config.LeaseTTL)
	}
	l.unlistedAt, l.input.Reconnection = revision, l.outage
}

// fence has the stamps follow the plan, and takes a vanished proxy off the roster
// once they have stopped it.
func (l *leadership) fence() error {
	view := l.State().View
	if view == nil || l.input.Plan == nil || view.Plan.Generation != l.input.Plan.Generation {
		return nil
	}
	claims, raise := l.input.Fence()
	l.driver.Stamper.SetGoal(l.ctx, stamp.Goal{View: view, Servers: l.Servers(), Raise: raise, Fence: claims})
	if len(claims) == 0 || !raise {
		l.fencingSince = time.Time{}
		return nil
	}
	if l.fencingSince.IsZero() {
		l.fencingSince = time.Now()
	}
	if !l.driver.Stamper.Fenced() {
		return l.resignIfStuck()
	}
	for _, entry := range l.input.Vanished {
		if key := l.keys.roster + entry.ID; slices.ContainsFunc(claims, entry.Equal) {
			if err := l.commit(clientv3.OpDelete(key), l.watched.unchanged(key), l.watched.unchanged(l.keys.members+entry.ID)); err != nil {
				return err
			}
			l.Log.Info("a proxy that vanished can no longer serve", zap.String("id", entry.ID))
		}
	}
	return nil
}

// resignIfStuck lets another lead, in case only this proxy cannot reach the witnesses.
func (l *leadership) resignIfStuck() error {
	if time.Since(l.fencingSince) < fenceTimeout {
		return nil
	}
	l.fencingSince = time.Now()
	l.Log.Warn("the fleet cannot move on: a proxy has vanished, and too few servers take the stamp that would stop it. "+
		"If it is not running, use cacheproxy forget", zap.String("id", l.input.Vanished[0].ID))
	if len(l.input.Members) == 1 || !l.input.Plan.Upgraded() {
		return nil
	}
	return l.resign()
}
