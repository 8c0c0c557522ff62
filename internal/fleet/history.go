package fleet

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

// History is kept in keys of its own, since compaction takes old revisions.
// They sort after the routing key, so no survey or watch carries them.
func (k keys) versions() string { return k.root + "/versions/" }

func newestFirst(options ...clientv3.OpOption) []clientv3.OpOption {
	return append(options, clientv3.WithPrefix(), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortDescend))
}

// recordVersion adds a document to the history unless it is there, and drops
// the oldest beyond MaxVersions.
func recordVersion(ctx context.Context, client *clientv3.Client, k keys, document plan.Document) error {
	source := document.Source()
	key := fmt.Sprintf("%s%d-%s", k.versions(), source.Revision, source.Digest)
	record := plan.Encode(&plan.Version{Document: document, Recorded: time.Now().UTC()})
	response, err := client.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).
		Then(clientv3.OpPut(key, record)).Commit()
	if err != nil || !response.Succeeded {
		return err
	}
	listed, err := client.Get(ctx, k.versions(), newestFirst(clientv3.WithKeysOnly())...)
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
func (t *term) keepHistory() {
	p := t.census.Plan
	if p == nil || !p.Routing.Exists() || p.Routing == t.recorded || p.Routing == t.unrecorded && time.Now().Before(t.recordAgain) {
		return
	}
	ctx, cancel := context.WithTimeout(t.ctx, t.timeout())
	defer cancel()
	if err := recordVersion(ctx, t.client, t.keys, p.Routing); err != nil {
		t.unrecorded, t.recordAgain = p.Routing, time.Now().Add(historyRetry)
		t.log.Warn("could not add the routing document to the history", zap.Int64("revision", p.Routing.Revision), zap.Error(err))
		return
	}
	t.recorded = p.Routing
}

// historian is what a term remembers of its work on the history.
type historian struct {
	recorded, unrecorded plan.Document
	recordAgain          time.Time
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
	response, err := o.client.Get(ctx, o.keys.versions(), newestFirst()...)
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
