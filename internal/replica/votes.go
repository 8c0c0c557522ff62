package replica

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// votes are what the members that follow plans say of the servers.
//
// One proxy's word takes a server out, since that proxy cannot write until then. But a
// server that is out will be emptied. So where some key might lose its last server it
// takes a majority, and a proxy that is cut off from all of some key's servers has no
// say of its own: the fault is more likely with it.
type votes struct {
	voters []*plan.Member
	down   map[routing.ServerID][]*plan.Member
}

func newVotes(d *feature.Draft) votes {
	v := votes{down: map[routing.ServerID][]*plan.Member{}}
	for i := range d.Members {
		if member := &d.Members[i]; member.Fault == "" {
			v.voters = append(v.voters, member)
			for _, id := range member.Replicas.Down {
				v.down[id] = append(v.down[id], member)
			}
		}
	}
	return v
}

// reportOf is zero for a member that has gone.
func (v votes) reportOf(id string) plan.ReplicaReport {
	if i := slices.IndexFunc(v.voters, func(m *plan.Member) bool { return m.ID == id }); i >= 0 {
		return v.voters[i].Replicas
	}
	return plan.ReplicaReport{}
}

func (v votes) restarted(id routing.ServerID, known plan.Process) bool {
	return known != 0 && slices.ContainsFunc(v.voters, func(m *plan.Member) bool { return m.Replicas.Ended[id] == known })
}

func (v votes) downForMost(id routing.ServerID) bool { return 2*len(v.down[id]) > len(v.voters) }

// credible reports whether a member reaches some server of each of a pool's keys.
func credible(m *plan.Member, pool *routing.Pool) bool {
	return pool.Replication.Survives(func(i int) bool { return slices.Contains(m.Replicas.Down, pool.ServerID(i)) })
}

func (v votes) shouldLeave(service plan.Service, server int) bool {
	pool := service.Pool
	id := pool.ServerID(server)
	if slices.ContainsFunc(v.down[id], func(m *plan.Member) bool { return credible(m, pool) }) &&
		pool.Replication.Survives(func(i int) bool { return i == server || service.Absent(i) }) {
		return true
	}
	if !v.downForMost(id) {
		return false
	}
	// With no other server to go on with, it is better kept as it is: its keys may come back.
	for other, state := range service.States {
		if pool.Replication.MayShare(server, other) && state.Fresh() && !v.downForMost(pool.ServerID(other)) {
			return true
		}
	}
	return false
}

// mayReturn reports whether a server would stay, were it brought back.
func (v votes) mayReturn(pool *routing.Pool, id routing.ServerID) bool {
	reaching := 0
	for _, m := range v.voters {
		if slices.Contains(m.Replicas.Reached, id) {
			reaching++
		} else if credible(m, pool) {
			return false
		}
	}
	return reaching > 0 && 2*reaching >= len(v.voters)
}

// chooseMonitor keeps the present one unless another reaches more servers. Among
// equal newcomers it prefers a proxy.
func (v votes) chooseMonitor(present string) string {
	var best *plan.Member
	for _, m := range v.voters {
		if best == nil || len(m.Replicas.Down) < len(best.Replicas.Down) {
			best = m
		} else if len(m.Replicas.Down) == len(best.Replicas.Down) && (m.ID == present || best.ID != present && best.IsLibrary() && !m.IsLibrary()) {
			best = m
		}
	}
	if best == nil {
		return ""
	}
	return best.ID
}
