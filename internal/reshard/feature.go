// Package reshard moves keys to their new servers while traffic flows.
// docs/resharding.md has the behaviour.
//
// The leader's step takes an edit through the phases of plan.Reshard. In each
// proxy, Movers give requests their stage, and the agent runs the sweeps that the
// plan assigns to it: a Sweep decides, with no I/O, and a sweeper acts. Packages
// redismove and memcachemove do what is particular to a protocol.
//
// A sweep is fenced like a request: it sends a batch only while the proxy's lease
// is good, and barriers wait for the last one.
package reshard

import (
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// Feature returns resharding.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{
			Prepare: begin,
			Reroute: advance,
			Advance: skipAbsentReplicas,
			Orders:  feature.Orders{plan.OrderAbandon: abandon},
			Wait:    timeLeft,
		},
		NewAgent: func(host feature.Host) feature.Agent {
			a := newAgent(host)
			return feature.Agent{Stages: a.stages, Follow: a.follow, Run: a.run, Metrics: a.metrics}
		},
	}
}
