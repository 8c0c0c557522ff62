// Package failover keeps a pool serving while a server is down, and readmits the
// server with no stale value on it and the rest of its data warm. docs/failover.md
// has the behaviour.
//
// The leader's step takes a plan.Outage through its states. In each proxy, Health
// turns probes into a verdict, the stage diverts requests, and Tracker decides what
// to clean and report. None of them does I/O: the agent does that, with a monitor
// for each server.
//
// Four rules keep stale values out:
//
//   - An outage is a store's. It covers every name that the table has for it, and
//     all of them share one set of stand-ins and of remembered keys.
//   - A proxy diverts a write only once the plan lists it as a writer, and it
//     remembers the key before sending. So the leader knows whose keys it lacks.
//   - The server returns only once every writer has deleted its keys there, and
//     no proxy serves them meanwhile.
//   - A diverted key's name includes a generation, which is new with each choice
//     of stand-ins. So no key meets a value that it left behind.
package failover

import (
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Feature returns the circuit breakers, and failover.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{
			Blocks:  awaitsReadmission,
			Advance: advance,
			Orders:  feature.Orders{plan.OrderRelease: orderServer, plan.OrderFlush: orderServer},
			Resume:  resume,
		},
		NewAgent: func(host feature.Host) feature.Agent {
			a := newAgent(host)
			return feature.Agent{Stages: a.stages, Breaker: a.breaker, Follow: a.follow, Run: a.run, Metrics: a.metrics}
		},
	}
}
