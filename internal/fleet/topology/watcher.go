// Package topology asks Redis what the routing document leaves open: a Cluster's
// primaries and slots, the addresses behind Sentinel's names, and which replicas
// are fit to read. Promotion and slot migration stay Redis's job. Each proxy asks
// for itself, so it follows them without etcd, and the answers only fill in the
// table that the one request path routes by.
package topology

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// A pool is asked about every idleInterval, and every alertInterval for
	// alertTime after any sign of trouble.
	idleInterval  = time.Second
	alertInterval = 100 * time.Millisecond
	alertTime     = 5 * time.Second

	// firstAnswerWait is how long a new table waits for its topology.
	firstAnswerWait = 2 * time.Second
)

// A source finds one pool's shards, perhaps in spite of an error. unsettled
// asks for another look soon, which an error does only when it is new.
type source interface {
	discover(ctx context.Context) (shards []routing.Shard, unsettled bool, err error)
	// snapshot shares nothing that a later discover changes.
	snapshot() snapshot
}

// A snapshot is what a source hands to the one that an edit of its pool starts. The
// seeds may be long gone by then, or the sentinels silent.
type snapshot struct {
	nodes   []string          // of a Cluster
	masters map[string]master // of a Sentinel pool
}

// A Watcher keeps the topology of one process's pools.
type Watcher struct {
	scope   context.Context
	log     *zap.Logger
	changed wakeup.Signal
	watches atomic.Pointer[map[string]*watch] // replaced, never changed
	running sync.WaitGroup

	mu       sync.Mutex
	topology routing.Topology // likewise
}

type watch struct {
	pool     *routing.Pool
	stop     context.CancelFunc
	suspect  wakeup.Signal
	answered chan struct{}            // closed after the first attempt
	snapshot atomic.Pointer[snapshot] // as of the last whole attempt
}

// NewWatcher returns a watcher of no pools.
func NewWatcher(scope context.Context, log *zap.Logger) *Watcher {
	w := &Watcher{scope: scope, log: log, changed: wakeup.New()}
	w.watches.Store(&map[string]*watch{})
	return w
}

// Changed signals that Topology has something new.
func (w *Watcher) Changed() <-chan struct{} { return w.changed }

// Topology returns what is known. It must not be changed.
func (w *Watcher) Topology() routing.Topology {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.topology
}

// Suspect has a pool looked at again, after a redirect or a failure. It never blocks.
func (w *Watcher) Suspect(pool string) {
	if watch := (*w.watches.Load())[pool]; watch != nil {
		watch.suspect.Send()
	}
}

// Follow watches a table's pools, and waits briefly for the first word on new
// ones. Calls must not overlap.
func (w *Watcher) Follow(table *routing.Table) {
	before, after := *w.watches.Load(), map[string]*watch{}
	for name, old := range before {
		switch pool := table.Pool(name); {
		case pool != nil && sameQuestions(old.pool, pool):
			after[name] = old
		case pool != nil && pool.Managed() && sameSeeds(old.pool, pool):
			old.stop()
			after[name] = w.start(pool, old.snapshot.Load())
		default:
			old.stop()
			w.publish(context.Background(), name, nil)
		}
	}
	for _, pool := range table.DeclaredPools() {
		if after[pool.Name] == nil && (pool.Managed() || pool.ReplicaReads != nil) {
			after[pool.Name] = w.start(pool, &snapshot{})
		}
	}
	w.watches.Store(&after)

	ctx, cancel := context.WithTimeout(context.Background(), firstAnswerWait)
	defer cancel()
	for _, watch := range after {
		select {
		case <-watch.answered:
		case <-ctx.Done():
		}
	}
}

// Close stops watching.
func (w *Watcher) Close() {
	for _, watch := range *w.watches.Load() {
		watch.stop()
	}
	w.running.Wait()
}

func sameSeeds(a, b *routing.Pool) bool {
	return slices.Equal(a.Cluster, b.Cluster) && slices.Equal(a.Sentinel, b.Sentinel)
}

func sameQuestions(a, b *routing.Pool) bool {
	return sameSeeds(a, b) && a.Access == b.Access && a.SentinelAccess == b.SentinelAccess &&
		reflect.DeepEqual(a.Servers, b.Servers) && reflect.DeepEqual(a.ReplicaReads, b.ReplicaReads)
}

func (w *Watcher) start(pool *routing.Pool, known *snapshot) *watch {
	ctx, stop := context.WithCancel(w.scope)
	watch := &watch{pool: pool, stop: stop, suspect: wakeup.New(), answered: make(chan struct{})}
	watch.snapshot.Store(known)
	servers := nodes{newClient(), pool.Name, pool.Access}
	var from source = staticSource{pool}
	if pool.IsCluster() {
		from = &clusterSource{nodes: servers, seeds: pool.Cluster, known: known.nodes}
	} else if pool.Managed() {
		sentinels := nodes{servers.client, pool.Name, pool.SentinelAccess}
		masters := make([]master, len(pool.Servers))
		for i, server := range pool.Servers {
			masters[i] = known.masters[server.Name]
		}
		from = &sentinelSource{pool: pool, sentinels: sentinels, servers: servers, masters: masters}
		for _, address := range pool.Sentinel {
			w.running.Go(func() { sentinels.listen(ctx, address, watch.suspect.Send, w.log) })
		}
	}
	w.running.Go(func() {
		defer servers.client.Close()
		w.run(ctx, watch, from, &replicaChecker{nodes: servers, policy: pool.ReplicaReads, cluster: pool.IsCluster()})
	})
	return watch
}

func (w *Watcher) run(ctx context.Context, watch *watch, from source, replicas *replicaChecker) {
	log := w.log.With(zap.String("pool", watch.pool.Name))
	answered := sync.OnceFunc(func() { close(watch.answered) })
	var alertUntil time.Time
	var lastErr error
	for ctx.Err() == nil {
		shards, unsettled, err := from.discover(ctx)
		if ctx.Err() != nil {
			return // cut short, it took every server for silent
		}
		learned := from.snapshot()
		watch.snapshot.Store(&learned)
		if len(shards) > 0 {
			replicas.check(ctx, shards)
			if w.publish(ctx, watch.pool.Name, shards) {
				log.Info("topology changed", zap.Strings("primaries", primaries(shards)))
			}
		}
		// Texts will not do for comparing, as they hold the ports of connections.
		newErr := err != nil && (lastErr == nil || refused(err) && !refused(lastErr))
		lastErr = err
		if newErr && ctx.Err() == nil {
			log.Warn("cannot learn the topology; what was last known stays", zap.Error(err))
		}
		answered()
		if unsettled || newErr {
			alertUntil = time.Now().Add(alertTime)
		}
		wakeup.Sleep(ctx, alertInterval)
		if time.Now().Before(alertUntil) {
			continue
		}
		select {
		case <-ctx.Done():
		case <-time.After(idleInterval - alertInterval):
		case <-watch.suspect:
			alertUntil = time.Now().Add(alertTime)
		}
	}
}

// publish ignores a watch that has been stopped, whose ctx has ended.
func (w *Watcher) publish(ctx context.Context, pool string, shards []routing.Shard) (changed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if ctx.Err() != nil || slices.EqualFunc(w.topology[pool], shards, routing.Shard.Equal) {
		return false
	}
	next := routing.Topology{}
	maps.Copy(next, w.topology)
	next[pool] = shards
	if shards == nil {
		delete(next, pool)
	}
	w.topology = next
	w.changed.Send()
	return true
}

func primaries(shards []routing.Shard) (addresses []string) {
	for _, shard := range shards {
		addresses = append(addresses, shard.Address)
	}
	return addresses
}

// staticSource is for a pool whose document lists its servers and replicas.
type staticSource struct{ pool *routing.Pool }

func (staticSource) snapshot() snapshot { return snapshot{} }

func (s staticSource) discover(context.Context) (shards []routing.Shard, unsettled bool, err error) {
	for _, server := range s.pool.Servers {
		shards = append(shards, routing.Shard{Name: server.Name, Address: server.Address, Replicas: slices.Clone(server.Replicas)})
	}
	return shards, false, nil
}
