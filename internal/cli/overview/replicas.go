package overview

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// ReplicatedPool is a pool that keeps each key on several servers.
type ReplicatedPool struct {
	Pool string `json:"pool"`
	admin.Replication
}

func (s *Status) addReplication(pool *routing.Pool, p *plan.Plan, members []plan.Member) {
	r := admin.DescribeReplication(p, members, pool)
	if r == nil {
		return
	}
	s.Replicated = append(s.Replicated, ReplicatedPool{pool.Name, *r})
	if r.Lost > 0 {
		s.problem("%s of the keys of pool %s have no server in service", terminal.Percent(r.Lost), pool.Name)
	}
	if r.Short > 0 {
		s.problem("%s of the keys of pool %s are short of replicas", terminal.Percent(r.Short), pool.Name)
	}
}

// downIn names the servers that fail a member's probes.
func downIn(table *routing.Table, member *plan.Member) []plan.ServerName {
	down := slices.Clone(member.Failover.Down)
	for _, id := range member.Replicas.Down {
		for _, at := range table.PlacesOf(id) {
			down = append(down, plan.ServerName{Pool: at.Pool.Name, Server: at.Pool.Servers[at.Server].Name})
		}
	}
	return down
}

func (s Status) replicaSummary() (text string) {
	for _, r := range s.Replicated {
		state := "every key has all its replicas"
		switch {
		case r.Short > 0:
			state = terminal.Percent(r.Short) + " of keys are short of replicas"
		case r.Unsynced:
			state = "its first keys are being copied to their replicas"
		case len(s.Proxies) == 0:
			state = "no proxy watches its servers"
		}
		text += fmt.Sprintf("Pool %s has factor %d: %s.\n", r.Pool, r.Factor, state)
	}
	if r := s.Refill; r != nil {
		text += fmt.Sprintf("Refill: %.0f%% done, %d keys copied.\n", 100*r.Progress, r.Copied)
	}
	return text
}
