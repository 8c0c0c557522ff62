// Package fence keeps a slow reader from storing an old row.
//
//	reader:  miss ─▶ load the row ───────────────────────▶ set
//	writer:                        commit ─▶ delete the key
//
// Stock clients carry no token from the miss to the set, and the three steps may pass
// through three proxies. So each key that was missed lately has a ledger of its loads
// (ledger.go), in a record on its server that changes only by compare-and-swap (record.go).
//
//   - A miss is answered only once its load is in the ledger (read.go).
//   - A write dooms the open loads before it runs.
//   - A set asks the ledger. If it is let through it holds a pass until its server has
//     answered, and a write waits for the passes that it finds. So a set is either
//     dropped, or in place before the write runs (write.go).
//
// A connection that sets what it has missed is also checked against that miss (loaders.go).
//
// A flush erases the records, so it leaves word of which keys may have had one (flush.go).
//
// The key itself is only touched through the stages below, so copies, replicas, stand-ins
// and moves need to know nothing of this.
package fence

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

var (
	droppedMetric = stats.Counter("stampede_fence_dropped_total", "Sets that the fence kept from being stored, since they may have been stale.", "pool")
	loadsMetric   = stats.Counter("stampede_fence_loads_total", "Misses that the fence noted as loads under way.", "pool")
	waitsMetric   = stats.Counter("stampede_fence_waits_total", "Reads that the fence had wait for another's load.", "pool")
)

type counters struct{ dropped, loads, waits uint64 }

type feature struct {
	pools   map[string]*counters
	clock   func() time.Time
	ids     uint64 // a count that starts at random, so no two loops give the same id
	waiting int
	loaders loaders

	layout  *layout
	earlier []*layout // those under which loads may still be open
}

// New returns one event loop's fence.
func New() stage.Feature {
	return &feature{pools: map[string]*counters{}, clock: time.Now, ids: rand.Uint64()}
}

func (f *feature) now() instant { return instant(f.clock().UnixMilli()) }

// newID names a pass or an era. It is never zero.
func (f *feature) newID() uint64 {
	f.ids++
	return f.ids<<1 | 1
}

// Bind implements stage.Feature.
func (f *feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if f.layout == nil || f.layout.view != view {
		f.follow(view)
	}
	if pool.Stampede.Fence == 0 {
		return nil
	}
	f.pools[pool.Name] = cmp.Or(f.pools[pool.Name], &counters{})
	st := &fence{
		loop: f, env: env, pool: pool, length: pool.Stampede.Fence, next: next, dialect: store.For(pool.Protocol), counters: f.pools[pool.Name],
		layout: f.layout, earlier: f.earlier, lines: map[string]*line{}, servers: map[*routing.Pool][]stage.Server{},
	}
	if pool.Protocol == protocol.Memcached {
		st.slack = 2 * time.Second
	}
	st.bind(pool)
	for _, d := range f.layout.of(pool).outages {
		if d != nil && d.standIns != nil {
			st.bind(d.pool)
		}
	}
	return st
}

func (f *feature) follow(view *plan.View) {
	maps.DeleteFunc(f.pools, func(name string, _ *counters) bool {
		return view.Table.Pool(name) == nil || view.Table.Pool(name).Stampede.Fence == 0
	})
	now := f.now()
	f.earlier = slices.DeleteFunc(slices.Clone(f.earlier), func(l *layout) bool { return l.until <= now })
	if old := f.layout; old != nil && !samePlaces(old.view, view) {
		for _, p := range old.view.Table.Pools {
			if p.Stampede.Fence > 0 {
				old.until = max(old.until, now.add(p.Stampede.Fence+lag))
			}
		}
		if old.until > 0 {
			old.replaced, f.earlier = now, append(f.earlier, old)
		}
	}
	f.layout = &layout{view: view, pools: map[*routing.Pool]*poolLayout{}}
}

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for name, c := range f.pools {
		sheet.Add(droppedMetric, float64(c.dropped), name)
		sheet.Add(loadsMetric, float64(c.loads), name)
		sheet.Add(waitsMetric, float64(c.waits), name)
	}
}

// fence is the stage: one pool under one plan.
type fence struct {
	loop     *feature
	env      stage.Env
	pool     *routing.Pool
	length   time.Duration
	slack    time.Duration // by which a server may cut a TTL short
	next     stage.Handler
	dialect  store.Dialect
	counters *counters

	layout  *layout
	earlier []*layout
	servers map[*routing.Pool][]stage.Server
	lines   map[string]*line // by the record's name
	hosts   []*host          // as in the pool; nil until one is needed
}

func (f *fence) now() instant { return f.loop.now() }

func (f *fence) bind(pool *routing.Pool) {
	for i := len(f.servers[pool]); i < len(pool.Servers); i++ {
		f.servers[pool] = append(f.servers[pool], f.env.Server(pool, i))
	}
}

// Screen implements stage.Stage.
func (*fence) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write) || access.Command.Verb == verb.Exec {
		return stage.Claim
	}
	return stage.Pass
}

// ScreenScript implements stage.ScriptScreener. Writes are held back for their ledgers,
// and a script must keep its place among them.
func (*fence) ScreenScript(*protocol.Command, [][]byte) stage.Verdict { return stage.Claim }

// Watches implements stage.MissWatcher.
func (*fence) Watches(read *protocol.Command) bool {
	return read.Is(protocol.Get) || read.Is(protocol.Lookup) && read.Shape == protocol.Meta
}

// Handle implements stage.Handler.
func (f *fence) Handle(op *stage.Op, done stage.Done) {
	if op.Client.Waiter != nil { // a blocking command, which is for lists and streams
		f.next.Handle(op, done)
		return
	}
	heard := done
	if f.Watches(op.Command) || op.Command.Is(protocol.Lookup) && op.Command.Is(protocol.Write) || op.Prelude > 0 {
		heard = func(result stage.Result) { f.Missed(op, result, done) }
	}
	if op.Command.Is(protocol.Write) {
		f.write(op, heard)
	} else {
		f.next.Handle(op, heard)
	}
}
