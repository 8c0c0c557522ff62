package failover

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// graceTime is how long after a step begins that requests wait for its end
// rather than fail. Most steps take milliseconds, so clients never notice them.
const graceTime = 250 * time.Millisecond

var (
	divertedMetric = stats.Counter("failover_diverted_requests_total", "Requests for a server that went to a stand-in.", "pool", "server")
	refusedMetric  = stats.Counter("failover_refused_requests_total", "Requests that failed because their server was out of service.", "pool", "server")
)

type loopState struct {
	tracker  *Tracker
	loop     int
	counters map[string]map[string]*counters // by pool and server
}

type counters struct{ diverted, refused uint64 }

// Feature returns one event loop's side of the tracker.
func (t *Tracker) Feature() stage.Feature {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.loops++
	return &loopState{tracker: t, loop: t.loops - 1, counters: map[string]map[string]*counters{}}
}

// Bind implements stage.Feature.
func (f *loopState) Bind(env stage.Env, view *plan.View, p *routing.Pool, next stage.Handler) stage.Stage {
	before := f.counters[p.Name]
	maps.DeleteFunc(f.counters, func(name string, _ map[string]*counters) bool { return name == p.Name || view.Table.Pool(name) == nil })
	if p.Failover == nil && !slices.ContainsFunc(view.Plan.OutagesByName(), func(o plan.Outage) bool { return o.Pool == p.Name }) {
		return nil
	}
	t := f.tracker
	t.mu.Lock()
	defer t.mu.Unlock()
	s := &switchboard{next: next, maxUncertain: maxKeys(p), uncertain: make([]*shard, len(p.Servers)), detours: make([]*detour, len(p.Servers))}
	f.counters[p.Name] = map[string]*counters{}
	for index, server := range p.Servers {
		c := before[server.Name]
		if c == nil {
			c = &counters{}
		}
		f.counters[p.Name][server.Name] = c
		s.uncertain[index] = t.uncertainOf(p.ServerID(index)).shard(f.loop)
		if outage := view.Plan.Outage(p.Name, server.Name); outage != nil {
			s.detours[index] = f.newDetour(env, view, routing.Place{Pool: p, Server: index}, outage, c)
		}
	}
	return s
}

// maxKeys is 0 for a pool that does not fail over, and so remembers no key.
func maxKeys(p *routing.Pool) int {
	if p.Failover == nil {
		return 0
	}
	return p.Failover.MaxKeys
}

// Report implements stage.Feature.
func (f *loopState) Report(sheet *stats.Sheet) {
	for pool, servers := range f.counters {
		for server, c := range servers {
			sheet.Add(divertedMetric, float64(c.diverted), pool, server)
			sheet.Add(refusedMetric, float64(c.refused), pool, server)
		}
	}
}

// switchboard is the stage: one pool's outages under one plan.
type switchboard struct {
	next      stage.Handler
	uncertain []*shard  // as in the pool
	detours   []*detour // likewise; nil for a server in service

	maxUncertain int
}

// Screen implements stage.Stage.
func (s *switchboard) Screen(access *stage.Access) stage.Verdict {
	switch d := s.detours[access.Owner]; {
	case d == nil:
		return stage.Pass
	case d.worthWaiting(access.Command):
		return stage.Hold
	}
	return stage.Claim
}

// OutcomeUnknown implements stage.WriteObserver.
func (s *switchboard) OutcomeUnknown(owner int, key []byte) {
	if s.maxUncertain > 0 {
		s.uncertain[owner].add(key, s.maxUncertain)
	}
}

// Handle implements stage.Handler.
func (s *switchboard) Handle(op *stage.Op, done stage.Done) {
	switch d := s.detours[op.Owner]; {
	case d != nil:
		d.handle(op, done)
	case op.Command.Is(protocol.Write):
		s.next.Handle(op, func(result stage.Result) {
			if result.Err != nil && result.Err.MayHaveRun() {
				for _, key := range op.Keys {
					s.OutcomeUnknown(op.Owner, key)
				}
			}
			done(result)
		})
	default:
		s.next.Handle(op, done)
	}
}

// A detour takes the requests for one server that is out.
type detour struct {
	env      stage.Env
	pool     *routing.Pool
	counters *counters
	refusal  *pool.Error
	wake     func()
	// graceEnds is zero until there is something to wait for.
	graceEnds time.Duration

	ledger   *ledger
	written  *shard
	enlisted bool // the plan lists this proxy as a writer

	scope      string // with generation, sets the diverted names apart
	generation string
	standIns   *routing.StandIns // nil while keys are refused
	servers    []stage.Server    // as in the stand-in pool
}

func (f *loopState) newDetour(env stage.Env, view *plan.View, at routing.Place, outage *plan.Outage, c *counters) *detour {
	t, p := f.tracker, at.Pool
	d := &detour{env: env, pool: p, counters: c, wake: t.wake, ledger: t.ledger(outage.ID), enlisted: slices.Contains(outage.Writers, t.self)}
	d.written = d.ledger.written.shard(f.loop)
	d.refusal = &pool.Error{Failure: pool.Unavailable, Message: fmt.Sprintf("server %q is out of service (%s)", p.Servers[at.Server].Name, outage.State)}
	if outage.State == plan.OutageRecovering {
		d.graceEnds = env.Now() + graceTime
	}
	// After an edit, proxies could disagree on the stand-ins until the leader renews the choice.
	if choice := outage.Diversion; choice != nil && p.Failover != nil && choice.Document == view.Plan.Routing.Source().Digest {
		// All of a store's pools find a key under one name on one stand-in.
		chooser := view.Table.Pool(outage.Pool)
		d.scope, d.generation, d.standIns = cmp.Or(choice.Pool, outage.Pool), choice.Generation, chooser.StandIns(choice.Skip)
		for index := range chooser.Failover.Pool.Servers {
			d.servers = append(d.servers, env.Server(chooser.Failover.Pool, index))
		}
	}
	return d
}

// worthWaiting reports whether the next plan is likely to serve a request that
// this one must refuse. For a proxy's first write, it asks for that plan.
func (d *detour) worthWaiting(command *protocol.Command) bool {
	write := command.Is(protocol.Write)
	if d.standIns == nil {
		// A wait that timed out would be an error, where a miss was asked for.
		return d.env.Now() < d.graceEnds && (write || d.pool.OnReadError != routing.ReadErrorMiss)
	}
	if !write || d.enlisted {
		return false
	}
	d.enlist()
	return d.env.Now() < d.graceEnds
}

func (d *detour) enlist() {
	if d.graceEnds == 0 {
		d.graceEnds = d.env.Now() + max(graceTime, d.pool.Timeout)
		d.ledger.writing.Store(true)
		d.wake()
	}
}

func (d *detour) handle(op *stage.Op, done stage.Done) {
	write := op.Command.Is(protocol.Write)
	if d.standIns != nil && write && !d.enlisted {
		d.enlist()
	}
	if d.standIns == nil || write && !d.enlisted || len(op.Keys) == 0 {
		d.counters.refused++
		done(stage.Result{Err: d.refusal})
		return
	}
	index := d.standIns.Place(op.Keys[0])
	var wire []byte
	if !slices.ContainsFunc(op.Keys[1:], func(key []byte) bool { return d.standIns.Place(key) != index }) {
		wire = d.rename(op)
	}
	if wire == nil {
		d.counters.refused++
		done(stage.Result{Reply: undivertable(op), Failed: true})
		return
	}
	if write {
		d.remember(op.Keys)
	}
	d.counters.diverted++
	if renamed := d.env.Derive(op, wire); d.pool.Protocol == protocol.Redis {
		d.forwardRedis(d.servers[index], renamed, done)
	} else {
		forwardMemcached(d.servers[index], op, renamed, done)
	}
}

func (d *detour) remember(keys [][]byte) {
	for _, key := range keys {
		if d.written.add(key, d.pool.Failover.MaxKeys) {
			d.wake()
		}
	}
}
