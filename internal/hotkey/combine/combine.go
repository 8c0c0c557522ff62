// Package combine makes one backend command of the requests for a write-hot key that
// wait together on an event loop. None of them has been answered, so any order that keeps
// each connection's own is one that a server could have run them in.
//
//	heat.go       finds the write-hot keys
//	probe.go      asks whether a server's other clients could tell
//	sequencer.go  keeps each connection's order
//	batch.go      gathers requests into groups, and pace.go says for how long
//	group.go      sends the few that matter, and replay.go works out every reply from theirs
package combine

import (
	"cmp"
	"hash/maphash"
	"maps"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxRequestSize is that of the largest request that is combined. The arena recycles no
// larger buffer.
const maxRequestSize = 128 << 10

var mergers = map[protocol.Name]protocol.Merger{protocol.Redis: resp.Merger{}, protocol.Memcached: memcache.Merger{}}

var seed = maphash.MakeSeed()

type feature struct {
	pools map[string]*poolState
	spare []*batch
	room  []byte // for a request or reply that is copied at once
}

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	heat
	limits   map[string]*serverLimit // by address
	combined uint64
}

// New returns one event loop's feature.
func New() stage.Feature { return &feature{pools: map[string]*poolState{}} }

// Bind implements stage.Feature. Combining has no stage.
func (f *feature) Bind(_ stage.Env, view *plan.View, pool *routing.Pool, _ stage.Handler) stage.Stage {
	if pool.Index == 0 {
		maps.DeleteFunc(f.pools, func(name string, _ *poolState) bool { return view.Table.Pool(name) == nil })
	}
	return nil
}

// Combiner implements stage.CombiningFeature. The fence must count each set and each miss.
func (f *feature) Combiner(loop *netloop.Loop, env stage.Env, pool *routing.Pool) stage.Combiner {
	if mode := pool.HotKeys.Mode; mode == routing.HotKeysOff || mode == routing.HotKeysDetect || pool.Stampede.Fence > 0 {
		return nil
	}
	state := cmp.Or(f.pools[pool.Name], &poolState{})
	f.pools[pool.Name] = state
	merger := mergers[pool.Protocol]
	c := &combiner{feature: f, state: state, loop: loop, env: env, pool: pool, merger: merger, semantics: merger.Semantics()}
	known := state.limits
	state.limits = map[string]*serverLimit{}
	for _, server := range pool.Servers {
		state.limits[server.Address] = cmp.Or(known[server.Address], &serverLimit{})
		c.limits = append(c.limits, state.limits[server.Address])
	}
	return c
}

// A combiner is the feature at work on one pool under one plan.
type combiner struct {
	*feature
	state     *poolState
	loop      *netloop.Loop
	env       stage.Env
	pool      *routing.Pool
	merger    protocol.Merger
	semantics protocol.Semantics
	limits    []*serverLimit // as in the pool
	servers   []stage.Server // likewise, from the first offer
	open      []*batch       // not yet sent; one for each lane at most
	offered   place
}

// A place is where an offered request would go.
type place struct {
	order    *sequencer
	lane     uint64
	change   protocol.Change
	groupKey groupKey
	batch    *batch // nil for a new one, and so on
	part     *clientPart
	group    int // past the batch's last for a new one
}

// Notice implements stage.Combiner.
func (c *combiner) Notice(key []byte, write bool, weight int) {
	c.state.notice(c.loop.Now(), key, write, weight, c.pool.HotKeys.MinRate)
}

// Active implements stage.Combiner.
func (c *combiner) Active() bool { return len(c.state.keys) > 0 }

// NewSequencer implements stage.Combiner.
func (*combiner) NewSequencer() stage.Sequencer { return &sequencer{} }

// laneOf is the same for keys that a client can count on being on one server, and so on
// being served in the order sent. Two lanes with one number only keep order needlessly.
func (c *combiner) laneOf(key []byte) uint64 {
	if len(c.pool.Servers) == 1 {
		return 0
	}
	return maphash.Bytes(seed, c.pool.ScriptTag(c.pool.Unprefixed(key)))
}

// Offer implements stage.Combiner.
func (c *combiner) Offer(from stage.Sequencer, req *protocol.Request, offer stage.Offer) bool {
	key := c.state.keys[string(req.Keys[0])]
	// A split counter's replies are estimates made for one connection, from which no others follow.
	if key == nil || c.loop.Now() < key.restsUntil || c.pool.Counters.Covers(key.name) {
		return false
	}
	p := &c.offered
	p.change = c.merger.Describe(req, offer.Hidden)
	if !c.suits(&p.change, offer) || len(req.Wire) > min(c.largest(offer.Owner), maxRequestSize) {
		return false
	}
	p.order, p.lane, p.groupKey = from.(*sequencer), c.laneOf(key.name), groupKeyOf(key, &p.change, offer)
	return !p.order.awaits(req.Keys) && c.findPlace(p)
}

// suits leaves to a stage the reads that it claims, and to leases all that they watch.
func (c *combiner) suits(change *protocol.Change, offer stage.Offer) bool {
	switch change.Kind {
	case protocol.Unmergeable:
		return false
	case protocol.Counts:
		return len(change.Field) <= maxFieldSize
	case protocol.Fetches, protocol.Inspects:
		return !offer.Claimed
	}
	return c.pool.Stampede.Lease == 0
}

// Take implements stage.Combiner.
func (c *combiner) Take(req *protocol.Request, request stage.Pending) {
	p := &c.offered
	if p.batch == nil {
		p.batch = c.newBatch(p)
	}
	p.batch.add(p, req, request)
	p.order, p.batch, p.part, p.change.Field = nil, nil, nil, nil
}

var combinedMetric = stats.Counter("hotkey_combined_requests_total", "Requests for a write-hot key that cost no backend command of their own.", "pool")

// Report implements stage.Feature.
func (f *feature) Report(sheet *stats.Sheet) {
	for pool, state := range f.pools {
		sheet.Add(combinedMetric, float64(state.combined), pool)
	}
}
