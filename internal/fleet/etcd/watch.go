package etcd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var errWentBack = errors.New("etcd's revision went back")

// comparePause, for each key or member, spaces out the reads that check a watch.
const comparePause = 2 * time.Millisecond

// A watchCache is a copy of a range of keys as they stood at one revision. A watch
// keeps it current, but a watch can end or go silent, so its owner also calls
// verify on a timer.
type watchCache struct {
	session   *session
	from, end string

	stored   map[string]*mvccpb.KeyValue
	revision int64
	// verifiedAt is etcd's revision as known before the last check.
	verifiedAt int64
	// checkedAt is revision at the last check, and compared when keys were last read for one.
	checkedAt int64
	compared  time.Time
	// decoded, if set, is kept in step with stored.
	decoded *decoder
	// changes is nil while there is no watch.
	changes   clientv3.WatchChan
	stopWatch context.CancelFunc
}

func (s *session) watch(from, last string) (*watchCache, error) {
	c := &watchCache{session: s, from: from, end: through(last), stopWatch: func() {}}
	return c, c.load()
}

// load reads the range, and watches it from the next revision.
func (c *watchCache) load() error {
	stored, revision, err := c.read()
	if err != nil {
		return err
	}
	c.stored, c.revision, c.checkedAt = stored, revision, revision
	if c.decoded != nil {
		c.decoded.refresh(stored)
	}
	c.stopWatch()
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(c.session.ctx))
	c.stopWatch = cancel
	c.changes = c.session.client.Watch(ctx, c.from, clientv3.WithRange(c.end), clientv3.WithRev(revision+1))
	return nil
}

func (c *watchCache) read(options ...clientv3.OpOption) (map[string]*mvccpb.KeyValue, int64, error) {
	stored, revision, err := c.session.read(c.session.ctx, c.from, append(options, clientv3.WithRange(c.end))...)
	if err == nil && revision < c.revision {
		err = fmt.Errorf("%w from %d to %d", errWentBack, c.revision, revision)
	}
	return stored, revision, err
}

// apply takes what a receive from changes gave.
func (c *watchCache) apply(response clientv3.WatchResponse, open bool) {
	if !open || response.Err() != nil {
		c.changes = nil // compacted or cut off: verify will load again
		return
	}
	for _, event := range response.Events {
		c.revision = event.Kv.ModRevision
		if event.Type == clientv3.EventTypeDelete {
			delete(c.stored, string(event.Kv.Key))
		} else {
			c.stored[string(event.Kv.Key)] = event.Kv
		}
		if c.decoded != nil {
			c.decoded.note(c.stored, string(event.Kv.Key))
		}
	}
}

// verifyIfPast spares etcd the check while its revision stands still.
func (c *watchCache) verifyIfPast(revision int64) error {
	if revision == c.verifiedAt && c.changes != nil {
		return nil
	}
	c.verifiedAt = revision
	return c.verify()
}

// verify loads again if the watch has ended or has missed anything.
func (c *watchCache) verify() error {
	if c.changes != nil && c.revision != c.checkedAt && c.rightSoFar() {
		c.checkedAt, c.verifiedAt = c.revision, 0 // the next check finds it if it has stopped since
		return nil
	}
	stored, _, err := c.read(clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	if c.changes != nil && maps.EqualFunc(stored, c.stored, sameVersion) {
		return nil
	}
	return c.load()
}

// rightSoFar checks a watch that is delivering against its own revision. In a busy fleet
// it is always a little behind etcd's, which is no reason to load everything again.
func (c *watchCache) rightSoFar() bool {
	if time.Since(c.compared) < time.Duration(len(c.stored))*comparePause {
		return true
	}
	c.compared = time.Now()
	stored, _, err := c.read(clientv3.WithKeysOnly(), clientv3.WithRev(c.revision))
	return err == nil && maps.EqualFunc(stored, c.stored, sameVersion)
}

func sameVersion(a, b *mvccpb.KeyValue) bool { return a.ModRevision == b.ModRevision }

// unchanged is a transaction's condition that key is as the cache has it.
func (c *watchCache) unchanged(key string) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", c.stored[key].GetModRevision())
}
