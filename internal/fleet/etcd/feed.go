package etcd

import (
	"context"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// recountInterval spaces out a member's own counts, since each walks the whole fleet.
const recountInterval = 30 * time.Second

// A planFeed is a member's copy of the stored plan. The leader writes each plan whole,
// and beside it the change from the last. While that is so a member watches only the
// changes. A plan from anyone else, such as a leader of an earlier release, has
// none: verify finds the first, and the member then watches the plan itself.
type planFeed struct {
	*session
	// stored is nil if etcd has no plan.
	stored *mvccpb.KeyValue
	// changeAt and censusAt are the revisions of those keys, and revision that of the whole copy.
	changeAt, censusAt, revision int64

	// changes is nil while there is no watch.
	changes     clientv3.WatchChan
	stopWatch   context.CancelFunc
	onlyChanges bool
	// sweeping has the plan itself watched, since one that is only for the sweeper has no change.
	sweeping bool

	// verifiedAt is etcd's revision when the copy was last found right.
	verifiedAt int64
	// delivered is set if the watch has brought a plan since the last check, and
	// awaited if that check found one to be on its way.
	delivered, awaited    bool
	comparedAt, countedAt time.Time
}

func (s *session) newPlanFeed() (*planFeed, error) {
	f := &planFeed{session: s, stopWatch: func() {}}
	return f, f.load()
}

// hasChange reports whether the stored plan came with its change.
func (f *planFeed) hasChange() bool { return f.stored != nil && f.stored.ModRevision == f.changeAt }

func (f *planFeed) fetch(options ...clientv3.OpOption) (map[string]*mvccpb.KeyValue, int64, error) {
	stored, revision, err := f.read(f.ctx, f.keys.plan, append(options, clientv3.WithRange(through(f.keys.census)))...)
	if err == nil && revision < f.revision {
		err = fmt.Errorf("%w from %d to %d", errWentBack, f.revision, revision)
	}
	return stored, revision, err
}

// load reads the whole plan, and watches from the next revision.
func (f *planFeed) load() error {
	stored, revision, err := f.fetch()
	if err != nil {
		return err
	}
	f.stored, f.changeAt = stored[f.keys.plan], stored[f.keys.change].GetModRevision()
	f.revision, f.verifiedAt, f.awaited = revision, revision, false
	f.takeCensus(stored[f.keys.census])
	f.startWatch()
	return f.countIfUntold()
}

func (f *planFeed) startWatch() {
	from := f.keys.plan
	if f.onlyChanges = f.changesSuffice(); f.onlyChanges {
		from = f.keys.change
	}
	f.stopWatch()
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(f.ctx))
	f.stopWatch = cancel
	f.changes = f.client.Watch(ctx, from, clientv3.WithRange(through(f.keys.census)), clientv3.WithRev(f.revision+1))
}

// apply takes what a receive from changes gave.
func (f *planFeed) apply(response clientv3.WatchResponse, open bool) error {
	if ended := !open || response.Err() != nil; ended {
		f.changes = nil // compacted or cut off: verify will load again
		return nil
	}
	for _, event := range response.Events {
		kv := event.Kv
		if f.revision = kv.ModRevision; event.Type == clientv3.EventTypeDelete {
			kv = nil
		}
		switch string(event.Kv.Key) {
		case f.keys.census:
			f.takeCensus(kv)
		case f.keys.plan:
			f.stored, f.delivered = kv, true
		case f.keys.change:
			if f.changeAt = kv.GetModRevision(); f.onlyChanges && !f.patch(kv) {
				return f.load()
			}
		}
	}
	f.chooseWatch()
	return nil
}

func (f *planFeed) changesSuffice() bool { return f.hasChange() && !f.sweeping }

func (f *planFeed) chooseWatch() {
	if f.changesSuffice() != f.onlyChanges {
		f.startWatch()
	}
}

// noteRole takes the plan that the member has adopted, which may be nil.
func (f *planFeed) noteRole(p *plan.Plan) {
	f.sweeping = p != nil && p.Reshard != nil && p.Reshard.Sweep.Member == f.Member.ID
	f.chooseWatch()
}

// patch reports whether a change, which may be nil, fitted the plan.
func (f *planFeed) patch(change *mvccpb.KeyValue) bool {
	delta, err := plan.Decode[plan.Delta](change.GetValue())
	if err != nil {
		return false
	}
	value, err := delta.Apply(f.stored.Value)
	if err == nil {
		f.stored, f.delivered = &mvccpb.KeyValue{Value: value, ModRevision: change.ModRevision}, true
	}
	return err == nil
}

// verify loads again if the watch has ended or has missed anything. It spares etcd
// the read while its revision stands still, or the watch is seen to work.
func (f *planFeed) verify(revision int64) error {
	delivered, awaited := f.delivered, f.awaited
	switch f.delivered, f.awaited = false, false; {
	case f.changes == nil:
		return f.load()
	case revision == f.verifiedAt || delivered && revision >= f.revision:
		return f.countIfUntold()
	case !awaited && time.Since(f.comparedAt) < min(time.Duration(f.State().Proxies)*comparePause, maxQueue):
		return nil // in a large fleet the revision is always moving
	}
	f.comparedAt = time.Now()
	stored, revision, err := f.fetch(clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	switch planAt := stored[f.keys.plan].GetModRevision(); {
	case planAt == f.stored.GetModRevision() && stored[f.keys.census].GetModRevision() == f.censusAt:
		f.verifiedAt = revision
		return f.countIfUntold()
	case !awaited && planAt != 0 && planAt == stored[f.keys.change].GetModRevision():
		f.awaited = true // a change takes a while to reach a large fleet
		return nil
	}
	return f.load()
}

// unchanged is a transaction's condition that the plan is as the feed has it.
func (f *planFeed) unchanged() clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(f.keys.plan), "=", f.stored.GetModRevision())
}

// takeCensus learns the fleet's size, which says how small a part of a hot key's
// load this proxy may be seeing. The key may be nil.
func (f *planFeed) takeCensus(kv *mvccpb.KeyValue) {
	f.censusAt = kv.GetModRevision()
	if census, err := plan.Decode[plan.Census](kv.GetValue()); err == nil {
		f.Update(func(state *fleet.State) { state.Proxies = census.Members })
	}
}

// countIfUntold is for a leader of an earlier release, which takes no census. A
// census has its leader's lease, so one from before that is gone.
func (f *planFeed) countIfUntold() error {
	if f.censusAt != 0 || f.stored == nil || f.hasChange() || time.Since(f.countedAt) < recountInterval {
		return nil
	}
	ctx, cancel := context.WithTimeout(f.ctx, f.timeout())
	defer cancel()
	response, err := f.client.Get(ctx, f.keys.members, clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return fmt.Errorf("counting the proxies in etcd: %w", err)
	}
	f.countedAt = time.Now()
	f.Update(func(state *fleet.State) { state.Proxies = int(response.Count) })
	return nil
}
