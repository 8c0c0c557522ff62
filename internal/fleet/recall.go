package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// recallRetry spaces out attempts to go on from a lost plan.
const recallRetry = 5 * time.Second

// resume returns the plan that leads from what the servers remember to a document,
// and those servers. in is a copy.
func (f *follower) resume(in leader.Input, past *leader.Past, wanted leader.Parsed, epoch int64) (*plan.Plan, stamp.Servers, error) {
	servers := f.links.To(wanted.Table)
	remembered := f.links.To(past.Table)
	for _, place := range past.Table.Places() {
		if !wanted.Table.Admits(place) {
			delete(remembered, place.Location())
		}
	}
	maps.Copy(remembered, servers)
	inspection := f.stamps.Inspect(past.Token, past.Table, wanted.Table, remembered)
	in.Now, in.Nonce = time.Now(), nonce()
	in.Findings = &leader.Findings{Epoch: epoch, Stamped: inspection.Writable, Inspection: inspection}
	next, err := leader.Resume(&in, past, wanted)
	if err == nil && next.Routing != wanted.Document {
		f.log.Warn("the servers were last used with another routing document; going on from that, so that the keys move")
	}
	return next, remembered, err
}

// A recollection is what the servers say to a plan that this leader did not write.
type recollection struct {
	// epoch is the latest that they showed.
	epoch int64
	// resumed is set if etcd has lost a later plan, and refusal if there is no going on from that.
	resumed *plan.Plan
	refusal error
}

// recalled says what a recollection is for.
type recalled struct {
	planAt   int64
	document plan.Document
	attempt  int
}

// recollect reports whether the leader may go on from the plan in etcd, if any.
// etcd may have come back empty or from a snapshot, and only the servers can tell.
func (t *term) recollect() (proceed bool, err error) {
	in, key := &t.input, t.recall.key
	if planAt := t.fleet.stored[t.keys.plan].GetModRevision(); planAt != t.publishedAt {
		key.planAt = planAt
	}
	if in.InForce.Table == nil || t.recall.result.refusal != nil {
		key.document = in.Newest.Document
	}
	if t.recall.result.refusal != nil && time.Since(t.refusedAt) > recallRetry {
		key.attempt++
	}
	snapshot, fresh := *in, !t.recall.done || key != t.recall.key
	found, done := t.recall.do(t.ctx, key, t.steward.signal, func(ctx context.Context) recollection { return t.askServers(ctx, snapshot) })
	if done && fresh {
		t.refusedAt = time.Now()
	}
	switch {
	case !done:
		return false, nil
	case found.resumed != nil:
		t.recall.result.resumed = nil
		return false, t.publish(found.resumed)
	case found.refusal != nil:
		in.Newest, in.Findings = leader.Parsed{Document: in.Newest.Document, Err: found.refusal}, nil
		next := t.decide(in)
		if in.Newest = (leader.Parsed{}); next != nil {
			err = t.publish(next)
		}
		return false, err
	}
	return true, nil
}

// askServers runs beside the term, so it reads nothing of it that changes.
func (t *term) askServers(ctx context.Context, in leader.Input) (found recollection) {
	wanted := in.Newest
	if wanted.Table == nil {
		wanted = in.InForce
	}
	if wanted.Table == nil {
		return found
	}
	fleet, servers := t.stamps, t.links.To(in.InForce.Table, wanted.Table)
	if in.InForce.Table != nil {
		// A plan of an earlier release has no epoch to compare.
		if found.epoch = fleet.Latest(in.Plan.Claim, servers); found.epoch <= in.Plan.Epoch || in.Plan.Epoch == 0 {
			return found
		}
	}
	past := leader.Recollect(fleet.Recall(wanted.Table, servers), wanted)
	if past == nil && in.InForce.Table == nil {
		// A stamp without a summary still shows that proxies may be serving.
		if claim := fleet.Stamped(servers); claim.Epoch > 0 {
			past = &leader.Past{Summary: &plan.Summary{Fleet: string(fleet), Claim: claim, Routing: wanted.Document}, Table: wanted.Table}
		}
	}
	if past == nil || in.InForce.Table != nil && past.Epoch <= in.Plan.Epoch {
		return found
	}
	wait := max(returnTime, t.config.LeaseTTL)
	t.log.Info("the servers know of a plan that etcd has lost; waiting for running proxies to put their plan back", zap.Duration("up_to", wait))
	select {
	case <-ctx.Done():
		return found
	case <-time.After(wait):
	}
	// Those proxies may have changed it meanwhile.
	if newer := leader.Recollect(fleet.Recall(wanted.Table, servers), wanted); newer != nil && newer.Epoch > past.Epoch {
		past = newer
	}
	next, servers, err := t.resume(in, past, wanted, max(found.epoch, fleet.Latest(past.Claim, servers)))
	if err == nil {
		err = t.fenceLost(ctx, next, servers, past.Claim)
	}
	if found.refusal = err; err == nil {
		found.resumed = next
	}
	return found
}

// fenceLost stops any proxy that still serves by the lost plan, before one serves by next.
func (t *term) fenceLost(ctx context.Context, next *plan.Plan, servers stamp.Servers, lost plan.Claim) error {
	view, err := plan.Compile(next, nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, fencePatience)
	defer cancel()
	s := t.newSteward(ctx, stamp.Period)
	lost.Epoch = next.Epoch - 1
	s.keeper.Keep(ctx, stamp.Duty{View: view, Servers: servers, Raise: true, Fence: []plan.Claim{lost}})
	for !s.keeper.Fenced() {
		select {
		case <-s.changed:
		case <-ctx.Done():
			return fmt.Errorf("%w: %v", errUnfenced, lost.Witnesses)
		}
	}
	return nil
}

var errUnfenced = errors.New("etcd has lost the plan, and proxies may still serve by it. To start as a new fleet, use another etcd.prefix. " +
	"Otherwise at least half of these servers must answer")
