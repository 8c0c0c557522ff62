package etcd

import (
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// maxPublication leaves the rest of a transaction room within etcd's 1,536 KiB.
	maxPublication = 1528 << 10
	// A census goes to every member, so it stands until it is off by one part in
	// censusTolerance, and for censusPause for each member that it counted.
	censusTolerance = 16
	censusPause     = time.Millisecond
)

// publish writes a plan whole, for those who read it, and as a change, for those who watch.
func (l *leadership) publish(next *plan.Plan) error {
	whole, base := plan.Encode(next), l.watched.stored[l.keys.plan].GetValue()
	if l.watchersHave != nil && l.watched.stored[l.keys.plan].GetModRevision() == l.publishedAt {
		base = l.watchersHave
	}
	ops, watchersHave := []clientv3.Op{clientv3.OpPut(l.keys.plan, whole)}, base
	// A plan that only extends the last is for the sweeper, who watches the whole.
	if next.Extends == (plan.Generation{}) {
		change := plan.Encode(plan.NewDelta(base, []byte(whole)))
		if len(whole)+len(change) > maxPublication {
			change = plan.Encode(&plan.Delta{}) // which has each member read the whole
		}
		ops, watchersHave = append(ops, clientv3.OpPut(l.keys.change, change)), nil
	}
	before := l.wroteAt
	err := l.commitAll(when{l.watched.unchanged(l.keys.plan)}, ops...)
	if l.wroteAt != before {
		l.publishedAt, l.watchersHave = l.wroteAt, watchersHave
	}
	return err
}

// takeCensus tells the members how many they are. One that has to wait is taken at the next check.
func (l *leadership) takeCensus() error {
	told, count := 0, len(l.decoded.Members)
	stored := l.watched.stored[l.keys.census]
	if census, err := plan.Decode[plan.Census](stored.GetValue()); err == nil && stored.Lease == int64(l.leaseID) {
		told = census.Members
	}
	if max(count-told, told-count)*censusTolerance <= told || time.Since(l.censusTaken) < time.Duration(told)*censusPause {
		return nil
	}
	l.censusTaken = time.Now()
	return l.commit(clientv3.OpPut(l.keys.census, plan.Encode(&plan.Census{Members: count}), clientv3.WithLease(l.leaseID)))
}

func (l *leadership) commit(op clientv3.Op, conditions ...clientv3.Cmp) error {
	return l.commitAll(conditions, op)
}

// commitAll depends on the election key, so a deposed leader cannot write. If a
// condition fails, the change behind that is on its way by the watch.
func (l *leadership) commitAll(conditions when, ops ...clientv3.Op) error {
	response, err := l.write(append(conditions, clientv3.Compare(clientv3.CreateRevision(l.election.Key()), "=", l.election.Rev())), ops...)
	if err == nil && response.Succeeded {
		l.wroteAt = response.Header.Revision
	}
	return err
}
