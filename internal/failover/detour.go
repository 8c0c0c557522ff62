package failover

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// graceTime is how long after a step begins that requests wait for its end
// rather than fail. Most steps take milliseconds, so clients never notice them.
const graceTime = 250 * time.Millisecond

// A detour takes the requests for one server that is out.
type detour struct {
	env      stage.Env
	pool     *routing.Pool
	counters *counters
	refusal  *pool.Error
	wake     func()
	// graceEnds is zero until there is something to wait for.
	graceEnds time.Duration

	journal  *journal
	written  *shard
	enlisted bool // the plan lists this proxy as a writer

	scope      string // with generation, sets the diverted names apart
	generation string
	standIns   *routing.StandIns // nil while keys are refused
	servers    []stage.Server    // as in the stand-in pool
}

func (f *loopState) newDetour(env stage.Env, view *plan.View, at routing.Place, outage *plan.Outage, c *counters) *detour {
	t, p := f.tracker, at.Pool
	d := &detour{env: env, pool: p, counters: c, wake: t.wake, journal: t.journal(outage.ID), enlisted: slices.Contains(outage.Writers, t.self)}
	d.written = d.journal.written.shard(f.loop)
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
		d.journal.writing.Store(true)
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
	index, dialect := d.standIns.Place(op.Keys[0]), store.For(d.pool.Protocol)
	diverted, restore := dialect.Divert(d.env, op, d.divertedName, d.pool.Failover.TTL)
	if diverted == nil || slices.ContainsFunc(op.Keys[1:], func(key []byte) bool { return d.standIns.Place(key) != index }) {
		d.counters.refused++
		// An error reply rather than a failure, or the server would seem to be missing the key.
		message := fmt.Sprintf("server %q is out of service, and this %s cannot run on a stand-in", op.Pool.Servers[op.Owner].Name, op.Command.Name)
		done(stage.Result{Reply: dialect.AppendError(nil, protocol.ServerError, message), Failed: true})
		return
	}
	for _, key := range op.Keys {
		if write && d.written.add(numbered(d.pool.Number, key), d.pool.Failover.MaxKeys) {
			d.wake()
		}
	}
	d.counters.diverted++
	d.servers[index].Forward(diverted, func(result stage.Result) { done(restore(result)) })
}

// divertedName is the same on every proxy of a fleet, whatever its release. As a
// digest it fits memcached's limit however long the key is.
func (d *detour) divertedName(key []byte) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%x %x %x", d.scope, d.generation, numbered(d.pool.Number, key)))
	return fmt.Appendf(nil, "%sdiverted:%x", protocol.ReservedPrefix, digest[:16])
}
