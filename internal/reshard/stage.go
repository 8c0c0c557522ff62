package reshard

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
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
	readsSources := r.Phase == plan.PhaseMoving && pool.Protocol == protocol.Redis
	if r.Phase == plan.PhaseHold || readsSources && r.GivenUp {
		return &hold{Handler: next, change: change}
	}
	moving := m[pool.Protocol].Stage(env, r.Phase, newMoves(env, view, readsSources), next)
	if !readsSources || len(r.Abandoning) == 0 {
		return moving
	}
	return &sourceHold{Stage: moving, change: change, sources: nodesAt(change, r.Abandoning)}
}

func nodesAt(change *routing.Change, addresses []string) map[*routing.Node]bool {
	nodes := map[*routing.Node]bool{}
	for _, node := range change.Nodes {
		if slices.Contains(addresses, node.Address) {
			nodes[node] = true
		}
	}
	return nodes
}

// hold keeps requests for moving keys waiting.
type hold struct {
	stage.Handler
	change *routing.Change
}

func (h *hold) Screen(access *stage.Access) stage.Verdict {
	if _, _, moves := h.change.Path(access.Home.Name, access.Key); moves {
		return stage.Hold
	}
	return stage.Pass
}

// sourceHold is a hold for the keys that leave some sources. It leaves all other
// keys to the mover's stage.
type sourceHold struct {
	stage.Stage
	change  *routing.Change
	sources map[*routing.Node]bool
}

func (h *sourceHold) Screen(access *stage.Access) stage.Verdict {
	if from, _, moves := h.change.Path(access.Home.Name, access.Key); moves && h.sources[h.change.Node(from)] {
		return stage.Hold
	}
	return h.Stage.Screen(access)
}

// moves is one loop's move.Map under one plan.
type moves struct {
	change   *routing.Change
	switched bool
	// abandoned is empty but for Redis under the new table. What was copied from a
	// memcached source needs looking after whether or not that source comes back.
	abandoned map[*routing.Node]bool
	servers   map[*routing.Pool][]stage.Server
}

func newMoves(env stage.Env, view *plan.View, readsSources bool) *moves {
	r, change := view.Plan.Reshard, view.Change
	m := &moves{change: change, switched: r.Switched(), servers: map[*routing.Pool][]stage.Server{}}
	if readsSources {
		m.abandoned = nodesAt(change, r.Abandoned)
	}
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
	return move.Path{From: from, To: to}, !m.abandoned[source]
}

func (m *moves) Server(place routing.Place) stage.Server { return m.servers[place.Pool][place.Server] }
