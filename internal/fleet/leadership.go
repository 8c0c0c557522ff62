package fleet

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

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// stampInterval is how often a leader with nothing to wait for visits each server.
const stampInterval = 5 * time.Second

// campaign waits to be elected, then leads for the rest of the session.
func (s *session) campaign() error {
	holder, err := concurrency.NewSession(s.client, concurrency.WithLease(s.leaseID), concurrency.WithContext(s.ctx))
	if err != nil {
		return fmt.Errorf("joining the election: %w", err)
	}
	if err := s.passOutdated(); err != nil {
		return err
	}
	election := concurrency.NewElection(holder, strings.TrimSuffix(s.keys.election, "/"))
	err = withLeader(s.ctx, func(ctx context.Context) error { return election.Campaign(ctx, s.State().ID) })
	if time.Now().After(s.outage.GraceEnds) {
		s.roster = nil // another has led since it was taken
	}
	if err != nil {
		return fmt.Errorf("waiting in the election: %w", err)
	}

	s.log.Info("leading the fleet")
	s.update(func(state *State) { state.Leading = true })
	defer s.update(func(state *State) { state.Leading = false })
	return s.lead(election)
}

// passOutdated joins the election, and sends proxies of an earlier release to the
// back of it. One of those would lead by rules that this release no longer follows.
func (s *session) passOutdated() error {
	own := s.electionKey()
	if _, err := s.write(clientv3.OpPut(own, s.State().ID, clientv3.WithLease(s.leaseID)), clientv3.Compare(clientv3.CreateRevision(own), "=", 0)); err != nil {
		return err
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
		if _, err := s.write(clientv3.OpDelete(string(kv.Key))); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) electionKey() string { return fmt.Sprintf("%s%x", s.keys.election, s.leaseID) }

// lead publishes plans. Its one mirror holds both the plan and the members, so
// once it shows a plan it shows everyone who registered before it.
func (s *session) lead(election *concurrency.Election) error {
	fleet, err := s.newMirror(s.keys.election, s.keys.routing)
	if err != nil {
		return err
	}
	t := term{session: s, election: election, fleet: fleet, census: census{keys: s.keys}, input: leader.Input{Vet: credentials.Vet}}
	t.steward = s.newSteward(s.ctx, stampInterval)
	for {
		if err := t.act(); err != nil {
			return err
		}
		select {
		case <-s.ctx.Done():
			return s.ctx.Err()
		case <-alarm(&t.input):
		case <-s.outageAlarm():
		case <-t.steward.changed:
		case response, open := <-fleet.changes:
			fleet.absorb(response, open)
		case revision := <-s.pulse: // which also brings a new topology to notice
			if err := fleet.verifyIfPast(revision); err != nil {
				return err
			}
		}
	}
}

// alarm fires when the leader has a deadline to act on, and never if it has none.
func alarm(in *leader.Input) <-chan time.Time {
	if wait := in.Patience(); wait > 0 {
		return time.After(wait)
	}
	return nil
}

// outageAlarm fires when the next of the waits that follow an outage ends.
func (s *session) outageAlarm() <-chan time.Time {
	waits := []time.Duration{time.Until(s.outage.GraceEnds), time.Until(s.othersBackAt)}
	if waits = slices.DeleteFunc(waits, func(wait time.Duration) bool { return wait <= 0 }); len(waits) > 0 {
		return time.After(slices.Min(waits))
	}
	return nil
}

// A term is the state of one spell as leader.
type term struct {
	*session
	historian
	election *concurrency.Election
	fleet    *mirror
	census   census
	input    leader.Input
	// wroteAt is the revision of the last write. Nothing is decided until the
	// mirror has caught up with it.
	wroteAt int64
	// publishedAt is that of the last plan that this term wrote.
	publishedAt int64
	// understoodAt is the revision of the last plan that was found to compile.
	understoodAt int64
	toldOfWait   bool

	steward      *steward
	recall       errand[recalled, recollection]
	refusedAt    time.Time
	unlistedAt   int64
	fencingSince time.Time
}

func (t *term) act() error {
	if t.fleet.revision < t.wroteAt {
		return nil
	}
	if t.fleet.stored[t.election.Key()].GetCreateRevision() != t.election.Rev() {
		return errors.New("lost the leadership")
	}
	t.census.refresh(t.fleet.stored)
	if !t.understandsPlan() {
		return nil // standDown is about to end the term
	}
	if own := t.State().Plan; own != nil && isBehind(t.census.Plan, own) {
		return nil // the mirror lags, or putBack is about to mend the plan
	}
	if t.awaitsLostPlan() {
		return nil
	}

	t.keepHistory()
	in := &t.input
	t.awaitUnlisted()
	in.Plan, in.Members, in.Vanished, in.Order = t.census.Plan, t.census.Members, t.census.Vanished, t.census.Order
	in.Newest = leader.Parse(t.census.Document, in.Newest, in.InForce)
	if !in.Newest.Exists() {
		in.Newest.Err = fmt.Errorf("%w at %s in etcd", in.Newest.Err, t.keys.routing)
	}
	parseInForce(in)
	if proceed, err := t.recollect(); !proceed {
		return err
	}
	in.Findings = t.steward.findings(in)
	in.Findings.Epoch = max(in.Findings.Epoch, t.recall.result.epoch, t.latestEpoch.Load())
	next := t.decide(in)
	if in.MembersTrusted() {
		t.roster = make([]string, len(in.Members))
		for i := range in.Members {
			t.roster[i] = in.Members[i].ID
		}
	}
	if err := t.fence(); err != nil || next == nil {
		return err
	}
	return t.publish(next)
}

// awaitsLostPlan holds the first plan back after an outage. etcd may have come
// back empty, and a table begun afresh would strand the keys of the one in force.
func (t *term) awaitsLostPlan() bool {
	waits := t.census.Plan == nil && time.Now().Before(t.othersBackAt)
	if waits && !t.toldOfWait {
		t.toldOfWait = true
		t.log.Info("etcd has no plan; waiting for running proxies to put their plan back", zap.Duration("up_to", returnTime))
	}
	return waits
}

func (t *term) understandsPlan() bool {
	stored, revision := t.census.Plan, t.fleet.stored[t.keys.plan].GetModRevision()
	if stored != nil && stored.Routing.Exists() && revision != t.publishedAt && revision != t.understoodAt {
		if _, err := plan.Compile(stored, t.State().View); err != nil {
			return false
		}
		t.understoodAt = revision
	}
	return !errors.Is(t.census.planErr, plan.ErrNewerFormat)
}

func (t *term) publish(next *plan.Plan) error {
	before := t.wroteAt
	err := t.commit(clientv3.OpPut(t.keys.plan, plan.Encode(next)), t.fleet.unchanged(t.keys.plan))
	if t.wroteAt != before {
		t.publishedAt = t.wroteAt
	}
	return err
}

// commit depends on the election key, so a deposed leader cannot write. If a
// condition fails, the change behind that is on its way to the mirror.
func (t *term) commit(op clientv3.Op, conditions ...clientv3.Cmp) error {
	response, err := t.write(op, append(conditions, clientv3.Compare(clientv3.CreateRevision(t.election.Key()), "=", t.election.Rev()))...)
	if err == nil && response.Succeeded {
		t.wroteAt = response.Header.Revision
	}
	return err
}

func parseInForce(in *leader.Input) {
	if in.Plan != nil {
		in.InForce = leader.Parse(in.Plan.Routing, in.InForce, in.Newest)
	} else {
		in.InForce = leader.Parsed{}
	}
}

// decide gives the leader's logic what it cannot fetch for itself, and runs it.
func (f *follower) decide(in *leader.Input) *plan.Plan {
	in.Now, in.Nonce, in.Topology = time.Now(), nonce(), f.path.Topology()
	f.newest.Store(&plan.View{Plan: &plan.Plan{Routing: in.Newest.Document}, Table: in.Newest.Table})
	return leader.Next(in)
}

// isBehind reports whether stored, which may be nil, comes before own. A plan that
// was resumed from the servers has a later epoch, but perhaps an earlier number.
func isBehind(stored, own *plan.Plan) bool {
	if stored != nil && stored.Epoch != 0 && own.Epoch != 0 && stored.Epoch != own.Epoch {
		return stored.Epoch < own.Epoch
	}
	return stored == nil || stored.Generation.Number < own.Generation.Number
}
