package etcd

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// recoveryRetry spaces out attempts to go on from a lost plan.
const recoveryRetry = 5 * time.Second

// A checkKey says what the servers are asked about.
type checkKey struct {
	planAt   int64         // the revision of a plan that this leader did not write
	document plan.Document // set if the outcome depends on the operator's document
}

// A checkResult is what they answered.
type checkResult struct {
	// epoch is the latest that they showed.
	epoch int64
	// resumed is set if etcd has lost a later plan, and refusal if there is no going on from that.
	resumed *plan.Plan
	refusal error
}

// checkServers reports whether the leader may go on from the plan in etcd, if any.
// etcd may have come back empty or from a snapshot, and only the servers can tell.
func (l *leadership) checkServers() (proceed bool, err error) {
	in, check := &l.input, &l.serverCheck
	key, refused := check.Key, check.Result.refusal != nil
	if planAt := l.watched.stored[l.keys.plan].GetModRevision(); planAt != l.publishedAt {
		key.planAt = planAt
	}
	if in.InForce.Table == nil || refused {
		key.document = in.Newest.Document
	}
	if refused && time.Since(check.DoneAt) > recoveryRetry {
		check.Discard()
	}
	snapshot := *in
	if key != check.Key || check.DoneAt.IsZero() { // the decoder edits these in place
		snapshot.Members, snapshot.Vanished = slices.Clone(in.Members), slices.Clone(in.Vanished)
	}
	done := check.Poll(l.ctx, key, l.driver.Changed, func(ctx context.Context) checkResult { return l.askServers(ctx, snapshot) })
	switch found := check.Result; {
	case !done:
		return false, nil
	case found.resumed != nil:
		check.Result.resumed = nil
		return false, l.publish(found.resumed)
	case found.refusal != nil:
		in.Newest, in.Findings = leader.Parsed{Document: in.Newest.Document, Err: found.refusal}, nil
		next := l.driver.Decide(in)
		if in.Newest = (leader.Parsed{}); next != nil {
			err = l.publish(next)
		}
		return false, err
	}
	return true, nil
}

// askServers looks for a later plan than etcd has, and recovers it. It runs in the
// background, so it reads nothing of the leadership that changes.
func (l *leadership) askServers(ctx context.Context, in leader.Input) (found checkResult) {
	wanted := in.Newest
	if wanted.Table == nil {
		wanted = in.InForce
	}
	if wanted.Table == nil {
		return found
	}
	stamps, servers := l.Stamps, l.Links.To(in.InForce.Table, wanted.Table)
	if in.InForce.Table != nil {
		// A plan of an earlier release has no epoch to compare.
		if found.epoch = stamps.Latest(in.Plan.Claim, servers); found.epoch <= in.Plan.Epoch || in.Plan.Epoch == 0 {
			return found
		}
	}
	past := leader.NewestPast(stamps.Summaries(wanted.Table, servers), wanted)
	if past == nil && in.InForce.Table == nil {
		// A stamp without a summary still shows that proxies may be serving.
		if claim := stamps.Stamped(servers); claim.Epoch > 0 {
			past = &leader.Past{Summary: &plan.Summary{Fleet: string(stamps), Claim: claim, Routing: wanted.Document}, Table: wanted.Table}
		}
	}
	if past == nil || in.InForce.Table != nil && past.Epoch <= in.Plan.Epoch {
		return found
	}
	wait := max(returnTime, l.config.LeaseTTL)
	l.Log.Info("the servers know of a plan that etcd has lost; waiting for running proxies to put their plan back", zap.Duration("up_to", wait))
	if wakeup.Sleep(ctx, wait); ctx.Err() != nil {
		return found
	}
	// Those proxies may have changed it meanwhile.
	if newer := leader.NewestPast(stamps.Summaries(wanted.Table, servers), wanted); newer != nil && newer.Epoch > past.Epoch {
		past = newer
	}
	next, servers, err := l.Resume(in, past, wanted, max(found.epoch, stamps.Latest(past.Claim, servers)))
	if err == nil {
		err = l.fenceLost(ctx, next, servers, past.Claim)
	}
	if found.refusal = err; err == nil {
		found.resumed = next
	}
	return found
}

// fenceLost stops any proxy that still serves by the lost plan, before one serves by next.
func (l *leadership) fenceLost(ctx context.Context, next *plan.Plan, servers stamp.Servers, lost plan.Claim) error {
	view, err := plan.Compile(next, nil)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, fenceTimeout)
	defer cancel()
	driver := l.NewDriver(ctx, stamp.Period)
	lost.Epoch = next.Epoch - 1
	driver.Stamper.SetGoal(ctx, stamp.Goal{View: view, Servers: servers, Raise: true, Fence: []plan.Claim{lost}})
	for !driver.Stamper.Fenced() {
		select {
		case <-driver.Changed:
		case <-ctx.Done():
			return fmt.Errorf("%w: %v", errUnfenced, lost.Witnesses)
		}
	}
	return nil
}

var errUnfenced = errors.New("etcd has lost the plan, and proxies may still serve by it. To start as a new fleet, use another etcd.prefix. " +
	"Otherwise at least half of these servers must answer")
