package admin

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// fates says, by pool and server, what is happening to the keys of those that are out.
func fates(view *plan.View, loads map[string]*PoolLoad) map[string]map[string]string {
	all := map[string]map[string]string{}
	for _, at := range view.Table.DeclaredPlaces() {
		name, unreachable := plan.NameOf(at), false
		if pool := loads[name.Pool]; pool != nil && pool.Servers[name.Server] != nil {
			unreachable = pool.Servers[name.Server].BreakerOpen
		}
		if fate := fateOf(view, at, unreachable); fate != "" {
			if all[name.Pool] == nil {
				all[name.Pool] = map[string]string{}
			}
			all[name.Pool][name.Server] = fate
		}
	}
	return all
}

func fateOf(view *plan.View, at routing.Place, unreachable bool) string {
	pool, name := at.Pool, plan.NameOf(at)
	failing := "requests for its keys fail"
	if pool.OnReadError == routing.ReadErrorMiss {
		failing = "reads of its keys miss and writes fail"
	}
	if outage := view.Plan.Outage(name.Pool, name.Server); outage != nil {
		return outageFate(outage, pool, failing)
	}
	if absence := view.Plan.Replication.Absence(at.ID()); absence != nil {
		return absenceFate(absence.State)
	}
	switch {
	case !unreachable:
		return ""
	case pool.Replication != nil:
		return "This proxy cannot reach it, so its keys are read from their other replicas, and writes to them wait or fail until the fleet takes it out."
	case pool.Failover != nil:
		return "This proxy cannot reach it, so " + failing + " until it answers or the fleet moves them to stand-ins."
	case pool.Managed():
		return "This proxy cannot reach it, so " + failing + " until it answers or Redis promotes a replica."
	}
	return "This proxy cannot reach it, and the pool has no failover, so " + failing + " until it answers."
}

func outageFate(outage *plan.Outage, pool *routing.Pool, failing string) string {
	switch {
	case outage.State == plan.OutageRecovering:
		return "It is back, and its keys wait or fail while those written in its absence are deleted from it."
	case pool.Failover == nil:
		return "It is out, and the pool has no failover, so " + failing + " until it is back."
	case outage.Diversion == nil:
		return "It is out, so " + failing + " until the proxies agree on stand-ins."
	}
	standIns, until := "the pool's other servers", "it is back"
	if to := pool.Failover.Pool; to.Name != pool.Name {
		standIns = "pool " + to.Name
	}
	if outage.State == plan.OutageHeld {
		until = "it is flushed or released"
	}
	return fmt.Sprintf("Its keys are served by %s, where they start empty and live for at most %v, until %s.", standIns, pool.Failover.TTL, until)
}

func absenceFate(state plan.ReplicaState) string {
	switch state {
	case plan.Leaving:
		return "It is being taken out, so its keys are read from their other replicas, and writes to them wait a moment."
	case plan.Out:
		return "Its keys are read and written on their other replicas, where they have one in service, until it is back."
	case plan.Cleaning:
		return "It is back and being emptied, while its keys are read from their other replicas."
	}
	return "Its keys are being copied back to it from their other replicas, which serve those that it lacks."
}
