package fleet

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

var errWentBack = errors.New("etcd's revision went back")

// A mirror is a copy of a range of keys as they stood at one revision. A watch
// keeps it current, but a watch can end or go silent, so its owner also calls
// verify on a timer.
type mirror struct {
	session   *session
	from, end string

	stored   map[string]*mvccpb.KeyValue
	revision int64
	// verifiedAt is etcd's revision as known before the last check.
	verifiedAt int64
	// changes is nil while there is no watch.
	changes   clientv3.WatchChan
	stopWatch context.CancelFunc
}

func (s *session) newMirror(from, last string) (*mirror, error) {
	m := &mirror{session: s, from: from, end: through(last), stopWatch: func() {}}
	return m, m.load()
}

// load reads the range, and watches it from the next revision.
func (m *mirror) load() error {
	stored, revision, err := m.read()
	if err != nil {
		return err
	}
	m.stored, m.revision = stored, revision
	m.stopWatch()
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(m.session.ctx))
	m.stopWatch = cancel
	m.changes = m.session.client.Watch(ctx, m.from, clientv3.WithRange(m.end), clientv3.WithRev(revision+1))
	return nil
}

func (m *mirror) read(options ...clientv3.OpOption) (map[string]*mvccpb.KeyValue, int64, error) {
	stored, revision, err := m.session.read(m.session.ctx, m.from, append(options, clientv3.WithRange(m.end))...)
	if err == nil && revision < m.revision {
		err = fmt.Errorf("%w from %d to %d", errWentBack, m.revision, revision)
	}
	return stored, revision, err
}

// absorb takes what a receive from changes gave.
func (m *mirror) absorb(response clientv3.WatchResponse, open bool) {
	if !open || response.Err() != nil {
		m.changes = nil // compacted or cut off: verify will load again
		return
	}
	for _, event := range response.Events {
		m.revision = event.Kv.ModRevision
		if event.Type == clientv3.EventTypeDelete {
			delete(m.stored, string(event.Kv.Key))
		} else {
			m.stored[string(event.Kv.Key)] = event.Kv
		}
	}
}

// verifyIfPast spares etcd the check while its revision stands still.
func (m *mirror) verifyIfPast(revision int64) error {
	if revision == m.verifiedAt && m.changes != nil {
		return nil
	}
	m.verifiedAt = revision
	return m.verify()
}

// verify loads again if the watch has ended or has missed anything.
func (m *mirror) verify() error {
	stored, _, err := m.read(clientv3.WithKeysOnly())
	if err != nil {
		return err
	}
	sameVersion := func(a, b *mvccpb.KeyValue) bool { return a.ModRevision == b.ModRevision }
	if m.changes != nil && maps.EqualFunc(stored, m.stored, sameVersion) {
		return nil
	}
	return m.load()
}

// unchanged is a transaction's condition that key is as the mirror has it.
func (m *mirror) unchanged(key string) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", m.stored[key].GetModRevision())
}
