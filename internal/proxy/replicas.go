package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// readers are the replicas that may answer a server's reads.
type readers struct {
	preferred []*serverRoute // in place of the primary
	standby   []*serverRoute // while it is down
}

func (r *routes) bindReplicas(primary *serverRoute) {
	table := primary.pool.table
	policy, server, zone := table.ReplicaReads, table.Servers[primary.index], r.worker.proxy.zone
	if policy == nil {
		return
	}
	var inStep, near []*serverRoute
	primary.readers = &readers{}
	for _, replica := range server.Replicas {
		if replica.State == routing.ReplicaUnfit {
			continue
		}
		target := pool.ReplicaOf(table, primary.index, replica.Address)
		route := &serverRoute{pool: primary.pool, index: primary.index, backend: r.worker.backendFor(target, table.Timeout)}
		r.replicas = append(r.replicas, target)
		if policy.OnPrimaryDown == routing.PrimaryDownReplica {
			primary.readers.standby = append(primary.readers.standby, route)
		}
		if replica.State == routing.ReplicaInStep {
			if inStep = append(inStep, route); policy.InZone(zone, replica.Address) {
				near = append(near, route)
			}
		}
	}
	switch {
	case policy.Mode == routing.ReadPreferReplica:
		primary.readers.preferred = inStep
	case policy.Mode == routing.ReadSameZone && len(near) > 0 && policy.InZone(zone, server.Address):
		primary.readers.preferred = append(near, primary)
	case policy.Mode == routing.ReadSameZone:
		primary.readers.preferred = near
	}
}

// reader picks who answers a command. A session keeps to one replica, so that it
// does not see time go back, and only reads that depend on nothing but the data
// go to one.
func (s *serverRoute) reader(command *protocol.Command, session uint16) *serverRoute {
	if command.Is(protocol.Write) || !command.Is(protocol.Repeatable|protocol.Lookup) {
		return s
	}
	if replica := firstAvailable(s.readers.preferred, session); replica != nil {
		return replica
	}
	if replica := firstAvailable(s.readers.standby, session); replica != nil && !s.Available() {
		return replica
	}
	return s
}

func firstAvailable(routes []*serverRoute, from uint16) *serverRoute {
	for i := range routes {
		if route := routes[(int(from)+i)%len(routes)]; route.Available() {
			return route
		}
	}
	return nil
}
