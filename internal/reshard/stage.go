package reshard

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Movers has the Mover of each protocol.
type Movers map[protocol.Name]move.Mover

// Bind returns what requests for a pool must do for the view's reshard, or nil.
func (m Movers) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	r, change := view.Plan.Reshard, view.Change
	if r == nil || !change.MovesIn(pool) {
		return nil
	}
	if r.Phase == plan.PhaseHold {
		return &hold{Handler: next, change: change}
	}
	if len(r.Frozen) > 0 && pool.Protocol == protocol.Redis {
		return &freeze{next, r.Frozen}
	}
	return m[pool.Protocol].Stage(env, r.Phase, newMoves(env, view), next)
}

// hold keeps requests for moving keys waiting.
type hold struct {
	stage.Handler
	change *diff.Change
}

func (h *hold) Screen(access *stage.Access) stage.Verdict {
	if _, _, moves := h.change.Path(access.Home.Name, access.Key); moves {
		return stage.Hold
	}
	return stage.Pass
}

// ScreenScript holds every script, since it may write moving keys that it does not name.
func (*hold) ScreenScript(*protocol.Command, [][]byte) stage.Verdict { return stage.Hold }

// freeze is a hold for the writes under some hash tags. It need not be complete,
// since the sweep hears of a write that passes.
type freeze struct {
	stage.Handler
	tags []plan.TagDigest
}

func (f *freeze) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write) && slices.Contains(f.tags, plan.DigestTag(access.Pool, access.Key)) {
		return stage.Hold
	}
	return stage.Pass
}

// moves is one loop's move.Map under one plan.
type moves struct {
	change   *diff.Change
	switched bool
	out      []routing.ServerID
	servers  map[*routing.Pool][]stage.Server
}

func newMoves(env stage.Env, view *plan.View) *moves {
	change := view.Change
	m := &moves{change: change, switched: view.Plan.Reshard.Switched(), out: view.Plan.Reshard.Out, servers: map[*routing.Pool][]stage.Server{}}
	for _, node := range change.Nodes {
		if node.Source && node.New.Pool != nil {
			m.bind(env, node.New.Pool)
		}
	}
	for _, pool := range slices.Concat(change.Old.Pools, change.New.Pools) {
		if change.MovesIn(pool) {
			m.bind(env, pool)
		}
	}
	return m
}

func (m *moves) bind(env stage.Env, pool *routing.Pool) {
	for i := len(m.servers[pool]); i < len(pool.Servers); i++ {
		m.servers[pool] = append(m.servers[pool], env.Server(pool, i))
	}
}

func (m *moves) Path(home *routing.Pool, key []byte) (move.Path, bool) {
	from, to, moves := m.change.Path(home.Name, key)
	if !moves {
		return move.Path{}, false
	}
	source := m.change.Node(from)
	if m.switched && from.Address() != source.Address {
		from = source.New
	}
	return move.Path{From: from, To: to}, true
}

func (m *moves) Recipients(home *routing.Pool, key []byte) []routing.Place {
	return inService(m.change, m.out, m.change.Recipients(home.Name, key))
}

// inService leaves out the places of the servers that are out.
func inService(change *diff.Change, out []routing.ServerID, places []routing.Place) []routing.Place {
	return slices.DeleteFunc(places, func(place routing.Place) bool { return slices.Contains(out, change.Node(place).ID) })
}

func (m *moves) Server(place routing.Place) stage.Server { return m.servers[place.Pool][place.Server] }
