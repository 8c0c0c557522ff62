// Package stampede keeps unmodified clients from all recomputing one value.
//
// # Lease
//
// The lease covers GET, MGET, get and gets, key by key. The first miss in the
// fleet takes a lease, a small record on the key's owner, and is answered as a
// miss. Other readers wait until the key is set or the lease ends, when they get
// the miss too.
//
//   - A reader waits for at most one lease, which the pool's timeout does not
//     shorten, and sees a new value within 25 ms. It is only given the reply to a
//     read that was sent after it arrived.
//   - The connection that holds the lease does not wait, as its own write would
//     be stuck behind. Two multi-key reads that each hold a lease the other wants
//     wait until those end.
//   - After a lease that ends with no value, misses are answered at once for four
//     times its length, and up to 2 s more on memcached. So a key that is never
//     set delays its readers a fifth of the time at most.
//   - Setting or deleting the key removes the record, so the next miss starts
//     afresh. After MSET, a script or any other write, it is left to expire.
//   - If the lease cannot be taken, or 16,384 readers already wait on the event
//     loop, a miss is just a miss.
//   - Waiting readers hold up barriers, so they get the miss at once when a plan
//     comes whose barrier other requests wait or fail for.
//   - The record holds the lease's end by its holder's clock. A proxy whose clock
//     is ahead of that one stops waiting that much sooner.
//
// A hit costs no further backend command, a set or delete one, and a first miss
// two. A loop's identical reads share their polling, at three commands a round.
//
// # TTL jitter
//
// A TTL that is stored with a value is shortened by a random part of up to the
// configured share. It is never lengthened, and never falls below 1 ms on Redis
// or 2 s on memcached, where 1 s may mean at once.
//
// That covers SET, MSETEX and HSETEX with EX, PX, EXAT or PXAT, and SETEX and
// PSETEX, all to the millisecond; and set, replace and cas, in whole seconds. For
// an absolute time, the share is of the time left. Whatever may take or renew a
// lock is left alone: NX, FNX, IFEQ and its kin, add, the EXPIRE family, GETEX,
// touch, gat and scripts. So is anything that the server would refuse.
package stampede

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// An outcome is what became of a read that missed.
type outcome uint8

const (
	granted   outcome = iota // the miss, and the lease
	filled                   // a value, after waiting
	expired                  // the miss, as the lease had ended
	unguarded                // the miss, as there was no lease, or no room or time to wait
	outcomes
)

var outcomeLabels = [outcomes]string{"granted", "filled", "expired", "unguarded"}

var (
	missesMetric   = stats.Counter("stampede_misses_total", "Reads that missed under a stampede lease, by what became of them.", "pool", "outcome")
	waitingMetric  = stats.Gauge("stampede_waiting", "Reads now waiting for a key to be set.", "pool")
	jitteredMetric = stats.Counter("stampede_jittered_total", "Writes whose TTL was shortened.", "pool")
)

type counters struct {
	misses   [outcomes]uint64
	waiting  int
	jittered uint64
}

type feature struct {
	pools   map[string]*counters
	waiting int
	holders holders

	view        *plan.View
	urgentPlans uint64 // how many there have been, up to view
}

// New returns one event loop's stampede guard.
func New() stage.Feature { return &feature{pools: map[string]*counters{}} }

// Bind implements stage.Feature.
func (f *feature) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if view != f.view && isUrgent(view.Plan) {
		f.urgentPlans++
	}
	f.view = view
	for name := range f.pools {
		if p := view.Table.Pool(name); p == nil || !isGuarded(p) {
			delete(f.pools, name)
		}
	}
	if !isGuarded(pool) {
		return nil
	}
	f.pools[pool.Name] = cmp.Or(f.pools[pool.Name], &counters{})
	return &guard{
		Stampede: pool.Stampede, loop: f, env: env, next: next, counters: f.pools[pool.Name],
		dialect: store.For(pool.Protocol), queues: map[stage.Request]*queue{}, urgentPlans: f.urgentPlans, service: view.Plan.Replication.Service(pool),
	}
}

func isGuarded(p *routing.Pool) bool { return p.Stampede.Lease > 0 || p.Stampede.TTLJitter > 0 }

// isUrgent reports whether some keys, of any pool, go unserved until the plan's
// barrier has passed.
func isUrgent(p *plan.Plan) bool {
	if r := p.Reshard; r != nil && r.Phase == plan.PhaseHold {
		return true
	}
	return slices.ContainsFunc(p.Outages, plan.Outage.Changing) || p.Replication.HoldsWrites()
}

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for name, c := range f.pools {
		for o, count := range c.misses {
			sheet.Add(missesMetric, float64(count), name, outcomeLabels[o])
		}
		sheet.Add(waitingMetric, float64(c.waiting), name)
		sheet.Add(jitteredMetric, float64(c.jittered), name)
	}
}

// guard is the feature's stage.
type guard struct {
	routing.Stampede
	loop     *feature
	env      stage.Env
	service  plan.Service
	next     stage.Handler
	dialect  store.Dialect
	counters *counters
	queues   map[stage.Request]*queue // so that one reply suits all in a queue

	urgentPlans uint64 // the loop's count under this plan
}

// hurried reports whether an urgent plan's barrier waits for this guard's readers.
func (g *guard) hurried() bool { return g.loop.urgentPlans != g.urgentPlans }

// Screen implements stage.Stage.
func (g *guard) Screen(access *stage.Access) stage.Verdict {
	command := access.Command
	if g.Lease > 0 && command.Is(protocol.Get|protocol.Set|protocol.Delete) || g.TTLJitter > 0 && command.Is(protocol.CacheTTL) {
		return stage.Claim
	}
	return stage.Pass
}

// Handle implements stage.Handler.
func (g *guard) Handle(op *stage.Op, done stage.Done) {
	if g.TTLJitter > 0 && op.Command.Is(protocol.CacheTTL) && op.Prelude == 0 {
		op = g.jitter(op)
	}
	switch {
	case g.Lease > 0 && op.Command.Is(protocol.Get) && op.Shareable():
		g.read(op, done)
	case g.Lease > 0 && isMultiGet(op):
		g.readMany(op, done)
	case g.Lease > 0 && op.Command.Is(protocol.Set|protocol.Delete):
		g.write(op, done)
	default:
		g.next.Handle(op, done)
	}
}

// jitter returns op with a shorter TTL, or op itself.
func (g *guard) jitter(op *stage.Op) *stage.Op {
	wire := g.dialect.ShortenTTL(op, func(ttl, floor int64) int64 {
		if ttl <= floor {
			return 0
		}
		return rand.Int64N(min(int64(float64(ttl)*g.TTLJitter), ttl-floor) + 1)
	})
	if wire == nil {
		return op
	}
	g.counters.jittered++
	return g.env.Derive(op, wire)
}
