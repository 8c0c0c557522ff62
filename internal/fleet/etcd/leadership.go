package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/discovery"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// stampInterval is how often a leader with nothing to wait for visits each server.
	stampInterval = 5 * time.Second
	// decisionPause, for each member, is how long changes gather after a decision. Each
	// looks at every member, so one for each change would grow with the fleet's square.
	decisionPause = 25 * time.Microsecond
)

// campaign waits to be elected, then leads until ctx ends.
func (s *session) campaign(ctx context.Context) error {
	holder, err := concurrency.NewSession(s.client, concurrency.WithLease(s.leaseID), concurrency.WithContext(ctx))
	if err != nil {
		return fmt.Errorf("joining the election: %w", err)
	}
	if err := s.joinElection(); err != nil {
		return err
	}
	if err := s.awaitTurn(ctx, s.keys.election); err != nil {
		return err
	}
	election := concurrency.NewElection(holder, strings.TrimSuffix(s.keys.election, "/"))
	err = withLeader(ctx, func(ctx context.Context) error { return election.Campaign(ctx, s.State().ID) })
	if time.Now().After(s.outage.GraceEnds) {
		s.lastMembers = nil // another has led since it was taken
	}
	if err != nil {
		return fmt.Errorf("waiting in the election: %w", err)
	}

	s.Log.Info("leading the fleet")
	s.Update(func(state *fleet.State) { state.Leading = true })
	defer s.Update(func(state *fleet.State) { state.Leading = false })
	return s.lead(ctx, election)
}

// joinElection takes a place, and sends proxies of an earlier release to the
// back. One of those would lead by rules that this release no longer follows.
func (s *session) joinElection() error {
	own := s.electionKey()
	if _, err := s.write(when{absent(own)}, clientv3.OpPut(own, s.State().ID, clientv3.WithLease(s.leaseID))); err != nil {
		return err
	}
	if p := s.State().Plan; p != nil && p.Routing.Exists() {
		return s.demoteOutdated(p)
	}
	candidates, _, err := s.read(s.ctx, s.keys.election, clientv3.WithPrefix())
	if err != nil {
		return err
	}
	for _, kv := range slices.SortedFunc(maps.Values(candidates), func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.CreateRevision, b.CreateRevision) }) {
		key := s.keys.members + string(kv.Value)
		stored, _, err := s.read(s.ctx, key)
		if err != nil || stored[key] != nil && decodeMember(key, stored[key]).Level >= plan.Level {
			return err
		}
		if _, err := s.write(nil, clientv3.OpDelete(string(kv.Key))); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) electionKey() string { return fmt.Sprintf("%s%x", s.keys.election, s.leaseID) }

// lead publishes plans. One watch covers both the plan and the members, so
// once it shows a plan it shows everyone who registered before it.
func (s *session) lead(ctx context.Context, election *concurrency.Election) error {
	watched, err := s.watch(s.keys.election, s.keys.routing)
	if err != nil {
		return err
	}
	defer func() { watched.stopWatch() }()
	l := leadership{session: s, ctx: ctx, election: election, watched: watched, decoded: decoder{keys: s.keys}, input: leader.Input{Vet: s.keyring.Vet}}
	watched.decoded = &l.decoded
	l.decoded.refresh(watched.stored)
	l.driver = s.NewDriver(ctx, stampInterval)
	l.discoverer = discovery.New(ctx, l.driver.Changed)
	defer l.reportDiscovery(nil)
	for {
		if err := l.act(); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-fleet.Deadline(&l.input):
		case <-s.outageDeadline():
		case <-l.driver.Changed:
		case response, open := <-watched.changes:
			l.gather(response, open)
		case revision := <-s.checked: // the next act also sees any new topology
			if err := watched.verifyIfPast(revision); err != nil {
				return err
			}
		}
	}
}

// gather takes in changes until the next decision is due, which is at once if the barrier has just passed.
func (l *leadership) gather(response clientv3.WatchResponse, open bool) {
	due := time.NewTimer(time.Until(l.decidedAt.Add(time.Duration(len(l.decoded.Members)) * decisionPause)))
	defer due.Stop()
	for {
		l.watched.apply(response, open)
		if p := l.decoded.Plan; p != nil && p != l.drainedPlan && p.DrainedBy(l.decoded.Members) {
			l.drainedPlan = p
			return
		}
		select {
		case <-due.C:
			return
		case response, open = <-l.watched.changes:
		}
	}
}

// outageDeadline fires when the next of the waits that follow an outage ends.
func (s *session) outageDeadline() <-chan time.Time {
	waits := []time.Duration{time.Until(s.outage.GraceEnds), time.Until(s.othersBackAt)}
	if waits = slices.DeleteFunc(waits, func(wait time.Duration) bool { return wait <= 0 }); len(waits) > 0 {
		return time.After(slices.Min(waits))
	}
	return nil
}

// A leadership is the state of one spell as leader.
type leadership struct {
	*session
	ctx      context.Context // may end before the session's
	election *concurrency.Election
	watched  *watchCache
	decoded  decoder
	input    leader.Input
	driver   *fleet.Driver

	discoverer *discovery.Discoverer
	// waiting is the last document that was kept back for discovery, to spare compiling it again.
	waiting leader.Parsed

	// wroteAt is the revision of the last write. Nothing is decided until the
	// watch has caught up with it.
	wroteAt int64
	// publishedAt is that of the last plan that this leader wrote.
	publishedAt int64
	// watchersHave is the plan before that one, if no change from it was published.
	watchersHave []byte
	// compiledAt is that of the last plan that was found to compile.
	compiledAt int64
	loggedWait bool

	decidedAt, censusTaken time.Time
	// drainedPlan is the last that every member was seen to have drained.
	drainedPlan *plan.Plan

	// For the history: the last document that was added, and the last that could not be.
	recorded, unrecorded plan.Document
	recordAgain          time.Time

	serverCheck fleet.Task[checkKey, checkResult]

	// For the roster: the revision of its entry for unlisted proxies, and since when a fence is awaited.
	unlistedAt   int64
	fencingSince time.Time
}

// act publishes the next plan if there is one, and has the stamps follow the current one.
func (l *leadership) act() error {
	if l.watched.revision < l.wroteAt {
		return nil
	}
	if l.watched.stored[l.election.Key()].GetCreateRevision() != l.election.Rev() {
		return errors.New("lost the leadership")
	}
	l.decidedAt = time.Now()
	if !l.canFollowPlan() {
		return nil // leaveElection is about to end the session
	}
	if own := l.State().Plan; own != nil && isBehind(l.decoded.Plan, own) {
		return nil // the watch lags, or restorePlan is about to mend the plan
	}
	if l.awaitsLostPlan() {
		return nil
	}

	if err := l.takeCensus(); err != nil {
		return err
	}
	l.keepHistory()
	in := &l.input
	l.awaitUnlisted()
	in.Plan, in.Members, in.Vanished, in.Order = l.decoded.Plan, l.decoded.Members, l.decoded.Vanished, l.decoded.Order
	in.Newest = leader.Parse(l.decoded.Document, in.Newest, in.InForce, l.waiting)
	if !in.Newest.Exists() {
		in.Newest.Err = fmt.Errorf("%w at %s in etcd", in.Newest.Err, l.keys.routing)
	}
	fleet.ParseInForce(in)
	if proceed, err := l.discover(); !proceed {
		return err
	}
	if proceed, err := l.checkServers(); !proceed {
		return err
	}
	in.Findings = l.driver.Findings(in)
	in.Findings.Epoch = max(in.Findings.Epoch, l.serverCheck.Result.epoch, l.latestEpoch.Load())
	next := l.driver.Decide(in)
	if in.MembersTrusted() {
		l.lastMembers = make([]string, len(in.Members))
		for i := range in.Members {
			l.lastMembers[i] = in.Members[i].ID
		}
	}
	if err := l.fence(); err != nil || next == nil {
		return err
	}
	return l.publish(next)
}

// awaitsLostPlan holds the first plan back after an outage. etcd may have come
// back empty, and a table begun afresh would strand the keys of the one in force.
func (l *leadership) awaitsLostPlan() bool {
	waits := l.decoded.Plan == nil && time.Now().Before(l.othersBackAt)
	if waits && !l.loggedWait {
		l.loggedWait = true
		l.Log.Info("etcd has no plan; waiting for running proxies to put their plan back", zap.Duration("up_to", returnTime))
	}
	return waits
}

func (l *leadership) canFollowPlan() bool {
	stored, revision := l.decoded.Plan, l.watched.stored[l.keys.plan].GetModRevision()
	if stored != nil && stored.Routing.Exists() && revision != l.publishedAt && revision != l.compiledAt {
		if _, err := plan.Compile(stored, l.State().View); err != nil {
			return false
		}
		l.compiledAt = revision
	}
	return !errors.Is(l.decoded.planErr, plan.ErrNewerFormat)
}

// isBehind reports whether stored, which may be nil, comes before own. A plan that
// was resumed from the servers has a later epoch, but perhaps an earlier number.
func isBehind(stored, own *plan.Plan) bool {
	if stored != nil && stored.Epoch != 0 && own.Epoch != 0 && stored.Epoch != own.Epoch {
		return stored.Epoch < own.Epoch
	}
	return stored == nil || stored.Generation.Number < own.Generation.Number
}
