package etcd

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// MaxVersions is how many routing documents the history keeps.
	MaxVersions = 50
	// historyRetry spaces out attempts that etcd refuses, as a narrow role would.
	historyRetry = 30 * time.Second
)

func newestFirst(options ...clientv3.OpOption) []clientv3.OpOption {
	return append(options, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortDescend))
}

// recordVersion adds a document to the history unless it is there, and drops
// the oldest beyond MaxVersions. Each has a key of its own, since compaction takes old revisions.
func recordVersion(ctx context.Context, client *clientv3.Client, k keys, document plan.Document) error {
	source := document.Source()
	key := fmt.Sprintf("%s%d-%s", k.versions, source.Revision, source.Digest)
	record := plan.Encode(&plan.Version{Document: document, Recorded: time.Now().UTC()})
	response, err := client.Txn(ctx).If(absent(key)).Then(clientv3.OpPut(key, record)).Commit()
	if err != nil || !response.Succeeded {
		return err
	}
	listed, err := client.Get(ctx, k.versions, newestFirst(clientv3.WithKeysOnly())...)
	if err != nil {
		return err
	}
	for _, kv := range listed.Kvs[min(len(listed.Kvs), MaxVersions):] {
		if _, err := client.Delete(ctx, string(kv.Key)); err != nil {
			return err
		}
	}
	return nil
}

// keepHistory records the document in force before the leader can replace it.
// It is not part of the plan's transaction, where the two could overrun etcd's
// request limit, and its failure never holds up routing.
func (l *leadership) keepHistory() {
	p := l.decoded.Plan
	if p == nil || !p.Routing.Exists() || p.Routing == l.recorded || p.Routing == l.unrecorded && time.Now().Before(l.recordAgain) {
		return
	}
	ctx, cancel := context.WithTimeout(l.ctx, l.timeout())
	defer cancel()
	if err := recordVersion(ctx, l.client, l.keys, p.Routing); err != nil {
		l.unrecorded, l.recordAgain = p.Routing, time.Now().Add(historyRetry)
		l.Log.Warn("could not add the routing document to the history", zap.Int64("revision", p.Routing.Revision), zap.Error(err))
		return
	}
	l.recorded = p.Routing
}

// Record adds a document to the history, for when there is no leader to do it.
func (o *Operator) Record(ctx context.Context, document plan.Document) error {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	return o.explain(recordVersion(ctx, o.client, o.keys, document))
}

// Versions reads the history, newest first.
func (o *Operator) Versions(ctx context.Context) ([]plan.Version, error) {
	ctx, cancel := context.WithTimeout(ctx, operatorTimeout)
	defer cancel()
	response, err := o.client.Get(ctx, o.keys.versions, newestFirst()...)
	if err != nil {
		return nil, o.explain(err)
	}
	var versions []plan.Version
	for _, kv := range response.Kvs {
		switch version, err := plan.Decode[plan.Version](kv.Value); {
		case errors.Is(err, plan.ErrNewerFormat):
			return nil, fmt.Errorf("%s: %w", kv.Key, err)
		case err == nil: // anything else there is not ours
			versions = append(versions, *version)
		}
	}
	return versions, nil
}
