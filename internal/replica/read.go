package replica

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// maxRepairs bounds the keys that one loop puts back at a time. Others wait for a later read.
	maxRepairs = 256
	// A loop keeps so many reads for reuse, each with a buffer of up to this size.
	maxSpareReads, maxSpareBuffer = 1024, 16 << 10
)

// A read asks a key's servers in turn, the nearest first, until one has the key.
//
// It gives each healthy server only a short wait. If none has answered by then, it
// gives those that were slow, and those that are suspected, their whole timeout.
type read struct {
	*group
	op      *stage.Op
	done    stage.Done
	onReply stage.Done // heard, bound once so that a hit allocates nothing

	primary       *server
	quick, slow   []*server
	asked         int // of quick and then of slow
	server        *server
	missed        bool
	lacking       *server // a follower that missed
	mayRepair     bool
	sent          stage.Op
	wire, rewrite []byte
	addedFlags    bool
}

func (g *group) read(op *stage.Op, holders []int, primary *server, done stage.Done) {
	g.newRead(op, holders, primary, done).askNext()
}

func (g *group) newRead(op *stage.Op, holders []int, primary *server, done stage.Done) *read {
	var r *read
	if last := len(g.spare) - 1; last >= 0 {
		r, g.spare = g.spare[last], g.spare[:last]
	} else {
		r = &read{}
		r.onReply = r.heard
	}
	r.group, r.op, r.done, r.primary, r.mayRepair = g, op, done, primary, g.whyNoFill(holders) == nil
	r.consider(primary)
	for _, i := range holders {
		// One that is refilling has nothing that the primary lacks.
		if s := g.servers[i]; s != primary && s.state == plan.InService {
			r.consider(s)
		}
	}
	return r
}

func (r *read) consider(s *server) {
	switch {
	case !s.healthy():
		r.addSlow(s)
	case s.local && r.anyWillDo() && len(r.quick) > 0 && !r.quick[0].local:
		r.quick = slices.Insert(r.quick, 0, s)
	default:
		r.quick = append(r.quick, s)
	}
}

// addSlow puts first the server that answered last. Those asked later may be hung.
func (r *read) addSlow(s *server) {
	at := len(r.slow)
	for at > 0 && r.slow[at-1].suspectedAt < s.suspectedAt {
		at--
	}
	r.slow = slices.Insert(r.slow, at, s)
}

// anyWillDo reports whether a follower's answer is as good as the primary's. An me
// describes a server's own item, and shows no flags to tell a placeholder by.
func (r *read) anyWillDo() bool { return r.synced && r.op.Command.Is(protocol.Lookup) }

// remaining reports whether there is another server to ask. After a miss, only a
// healthy one is worth it.
func (r *read) remaining() bool {
	if r.missed {
		return r.anyWillDo() && r.asked < len(r.quick)
	}
	return r.asked < len(r.quick)+len(r.slow)
}

func (r *read) askNext() {
	r.sent = *r.op
	if r.asked < len(r.quick) {
		r.server, r.sent.Client.Impatient = r.quick[r.asked], len(r.quick)+len(r.slow) > 1
	} else {
		r.server = r.slow[r.asked-len(r.quick)]
	}
	if r.asked++; r.asked > 1 {
		r.fallbacks++
	}
	if r.op.Command.Shape == protocol.Meta && r.op.Command.Is(protocol.Lookup) {
		if wire := memcache.MapToken(r.op.Parsed(), r.server.ownToken); wire != nil {
			r.sent.Wire = wire
		}
		// Only its flags give a placeholder away.
		if r.addedFlags = memcache.FindFlag(memcache.MetaFlags(r.op.Args), 'f') < 0; r.addedFlags {
			r.wire = memcache.AppendWithFlag(r.wire[:0], r.sent.Wire, 'f')
			r.sent.Wire = r.wire
		}
	}
	if !r.server.current() {
		r.server.check()
	}
	r.server.Forward(&r.sent, r.onReply)
}

func (r *read) heard(result stage.Result) {
	s := r.server
	if result.Err == nil && !s.trusted() {
		result = stage.Result{Err: s.untrusted()}
	}
	if result.Err != nil || result.Failed {
		r.failed(result)
		return
	}
	s.traffic.reads++
	s.traffic.readBytes += uint64(len(result.Reply))
	flags, found := memcache.ReplyFlags(result.Reply)
	if found && flags != store.PlaceholderFlags {
		r.hit(result)
		return
	}
	if r.missed = true; !found && s != r.primary && r.lacking == nil {
		r.lacking = s
	}
	switch {
	case r.remaining():
		r.askNext()
	case found:
		r.finish(stage.Result{Reply: memcache.Miss(r.op.Parsed())})
	default:
		r.finish(result)
	}
}

func (r *read) failed(result stage.Result) {
	if result.Err != nil && result.Err.Failure == pool.TooLarge { // the client has no room
		r.finish(result)
		return
	}
	if result.Err != nil {
		r.server.suspect()
		if r.sent.Client.Impatient && result.Err.Failure == pool.Timeout {
			r.addSlow(r.server)
		}
	}
	switch {
	case r.remaining():
		r.askNext()
	case r.missed:
		r.finish(stage.Result{Reply: memcache.Miss(r.op.Parsed())})
	default:
		r.finish(result)
	}
}

func (r *read) hit(result stage.Result) {
	if r.lacking != nil && r.server == r.primary && r.mayRepair && !store.IsPersonal(result) {
		r.repair(r.op.Keys[0], r.primary, r.lacking)
	}
	if r.op.Command.Is(protocol.ShowsTokens) {
		r.rewrite = memcache.AppendMappedTokens(r.rewrite[:0], result.Reply, r.server.clientToken)
		if result.Reply = r.rewrite; r.addedFlags {
			result.Reply = memcache.CutFlag(r.rewrite, 'f')
		}
		result.Reply = memcache.EncodeEcho(r.op.Parsed(), result.Reply) // a fill does not tell how its key was sent
	}
	r.finish(result)
}

func (r *read) finish(result stage.Result) {
	r.done(result)
	state := r.poolState
	if len(state.spare) < maxSpareReads && cap(r.rewrite) <= maxSpareBuffer {
		clear(r.quick)
		clear(r.slow)
		*r = read{onReply: r.onReply, quick: r.quick[:0], slow: r.slow[:0], wire: r.wire, rewrite: r.rewrite}
		state.spare = append(state.spare, r)
	}
}

// repair puts back a key that a follower has evicted. No client waits for it.
//
// A primary that lacks a key is not repaired: a follower may still hold what a
// write in flight has just deleted.
func (g *group) repair(key []byte, primary, follower *server) {
	if g.repairing >= maxRepairs {
		return
	}
	g.repairing++
	follower.await(func(failure *pool.Error) {
		if failure != nil {
			g.repairing--
			return
		}
		follower.newFill(key, store.Pending, func(put func(store.Reply)) { primary.readSource(key, put) }, func(reply store.Reply) {
			if g.repairing--; reply.Outcome == store.Stored {
				g.repairs++
			}
		}).Start()
	})
}
