package replica

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// ejectionWait is how long writes wait for a server that has just failed to leave
// service. After that they fail at once.
const ejectionWait = 2 * time.Second

// roomSize is the largest request that is worded without allocating.
const roomSize = 16 << 10

var (
	readsMetric      = stats.Counter("replica_reads_total", "Reads that the servers of a zone answered, and whether that is the proxy's own.", "pool", "zone", "local")
	readBytesMetric  = stats.Counter("replica_read_bytes_total", "Bytes of replies that reads and fills took from a zone.", "pool", "zone", "local")
	writeBytesMetric = stats.Counter("replica_write_bytes_total", "Bytes that writes and fills sent to a zone.", "pool", "zone", "local")
	fallbacksMetric  = stats.Counter("replica_fallbacks_total", "Times that a read went on to another server, after a miss or a failure.", "pool")
	repairsMetric    = stats.Counter("replica_repairs_total", "Keys that a read found missing on a follower, and put back.", "pool")
)

// Alerts hears of trouble from the event loops, and must not block.
type Alerts interface {
	// Suspect says that a server of the pool has failed, or has restarted.
	Suspect(pool string)
	// FillFailed says that a placeholder may have been left behind.
	FillFailed()
}

type loop struct {
	zone   string
	alerts Alerts
	pools  map[string]*poolState
}

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	health map[pool.Target]*health
	zones  map[string]*traffic

	// The primaries last changed with these, at changedAt.
	document  int64
	states    []plan.ReplicaState
	changedAt time.Duration

	fallbacks, repairs uint64
	repairing          int
	rewrites           uint64 // the latest claims in a row that found their key
	spare              []*read
	spareWrites        []*write
	room               []byte // for wording requests
	mapped             []byte // the last reply whose tokens Accept changed
}

type traffic struct{ reads, readBytes, writeBytes uint64 }

// NewLoop returns the replicated pools of one event loop, in a proxy of the given zone.
func NewLoop(zone string, alerts Alerts) stage.Feature {
	return &loop{zone: zone, alerts: alerts, pools: map[string]*poolState{}}
}

// Bind implements stage.Feature.
func (l *loop) Bind(env stage.Env, view *plan.View, p *routing.Pool, _ stage.Handler) stage.Stage {
	maps.DeleteFunc(l.pools, func(name string, _ *poolState) bool {
		return view.Table.Pool(name) == nil || view.Table.Pool(name).Replication == nil
	})
	if p.Replication == nil {
		return nil
	}
	r, state := &view.Plan.Replication, cmp.Or(l.pools[p.Name], &poolState{})
	g := &group{Service: r.Service(p), poolState: state, env: env, alerts: l.alerts, tagged: map[tag]*server{}, synced: !slices.Contains(r.Unsynced, p.Name)}
	if state.document != view.Plan.Routing.Revision || !slices.Equal(state.states, g.States) {
		state.document, state.states, state.changedAt = view.Plan.Routing.Revision, g.States, env.Now()
	}
	if state.room == nil {
		state.room = make([]byte, 0, roomSize)
	}
	known, zones := state.health, state.zones
	l.pools[p.Name], state.health, state.zones = state, map[pool.Target]*health{}, map[string]*traffic{}
	for i, spec := range p.Servers {
		id, target := p.ServerID(i), pool.TargetOf(p, i)
		s := &server{
			Server: env.Server(p, i), health: cmp.Or(known[target], &health{}), group: g, name: spec.Name, state: g.States[i], process: r.Processes[id],
			tag: newTag(id, g.tagged), local: l.isLocal(spec.Zone), traffic: cmp.Or(state.zones[spec.Zone], zones[spec.Zone], &traffic{}),
		}
		g.servers, g.tagged[s.tag], state.health[target], state.zones[spec.Zone] = append(g.servers, s), s, s.health, s.traffic
	}
	return g
}

func (l *loop) isLocal(zone string) bool { return zone != "" && zone == l.zone }

// Report implements stage.Feature.
func (l *loop) Report(sheet *stats.Sheet) {
	for name, state := range l.pools {
		sheet.Add(fallbacksMetric, float64(state.fallbacks), name)
		sheet.Add(repairsMetric, float64(state.repairs), name)
		for zone, t := range state.zones {
			local := strconv.FormatBool(l.isLocal(zone))
			sheet.Add(readsMetric, float64(t.reads), name, zone, local)
			sheet.Add(readBytesMetric, float64(t.readBytes), name, zone, local)
			sheet.Add(writeBytesMetric, float64(t.writeBytes), name, zone, local)
		}
	}
}

// A group is the stage: one pool's servers under one plan. It ends the chain.
type group struct {
	plan.Service
	*poolState
	env     stage.Env
	alerts  Alerts
	servers []*server // as in the pool
	tagged  map[tag]*server
	synced  bool

	scratch []int
}

// holders returns a key's servers, until it is called again.
func (g *group) holders(owner int, key []byte) []int {
	g.scratch = g.Pool.Replication.List(g.scratch, owner, key)
	return g.scratch
}

// whyNoFill says why a key's servers may get no value now, or returns nil.
func (g *group) whyNoFill(holders []int) *pool.Error {
	for _, i := range holders {
		switch s := g.servers[i]; {
		case s.state.HoldsWrites(): // proxies on the next plan may have another primary
			return errChanging
		case s.unprobed():
			return errUnprobed
		}
	}
	return nil
}

// Screen implements stage.Stage.
func (g *group) Screen(access *stage.Access) stage.Verdict {
	if !access.Command.Is(protocol.Write) {
		return stage.Claim
	}
	for _, i := range g.holders(access.Owner, access.Key) {
		switch s := g.servers[i]; {
		case s.state.HoldsWrites():
			return stage.Hold
		case s.state.Written() && (!s.Available() || s.restarted()):
			if s.suspect(); g.env.Now()-s.suspectedAt < ejectionWait {
				return stage.Hold
			}
		case s.unprobed():
			return stage.Hold
		}
	}
	return stage.Claim
}

var (
	errNoServer = &pool.Error{Failure: pool.Unavailable, Message: "every server of the key is out of service"}
	errChanging = &pool.Error{Failure: pool.Unavailable, Message: "a server of the key is leaving or entering service; the request was not sent"}
	errUnprobed = &pool.Error{Failure: pool.Unavailable, Message: "the fleet has yet to probe a new server of the key; the request was not sent"}
)

// Handle implements stage.Handler. A memcached op has one key.
func (g *group) Handle(op *stage.Op, done stage.Done) {
	holders := g.holders(op.Owner, op.Keys[0])
	switch primary := g.Primary(holders); {
	case primary < 0:
		done(stage.Result{Err: errNoServer})
	case !op.Command.Is(protocol.Write):
		g.read(op, holders, g.servers[primary], done)
	case g.whyNoFill(holders) != nil: // a stage's own write is not screened
		done(stage.Result{Err: g.whyNoFill(holders)})
	default:
		g.write(op, holders, g.servers[primary], done)
	}
}
