package simulation

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// With no fault there is no excuse for a miss, an error or a wrong count.
func TestReshardsOfHotKeys(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		events := []string{"hotkey_copy_hits_total", "held request", "swept key", "switch of tables"}
		if c.protocol == protocol.Redis {
			events = append(events, "checked increment")
		}
		explore(t, c, overlapScenario(false), *seeds/6, events...)
	})
}

func TestEverythingAtOnce(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		events := []string{
			"hotkey_copy_hits_total", "failover_diverted_requests_total", "cleaned key", "failed cleanup", "swept key",
			"switch of tables", "late request", "killed proxy",
		}
		if c.protocol == protocol.Memcached {
			events = append(events, "copies retracted")
		}
		explore(t, c, overlapScenario(true), *seeds/2, events...)
	})
}

func TestBrokenFailoversAndReshardsAreCaught(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		s := overlapScenario(true)
		s.skipsCleanups = true
		mustBreak(t, c, "no clean-up before readmission", s)

		s = overlapScenario(false)
		features := s.features
		s.features = func(p *proxy) []stage.Feature {
			list := features(p)
			list[1] = neverHolds{list[1]}
			return list
		}
		mustBreak(t, c, "no hold", s)
	})
}

// neverHolds goes on as in the phase before the hold.
type neverHolds struct{ stage.Feature }

func (n neverHolds) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	if r := view.Plan.Reshard; r != nil && r.Phase == plan.PhaseHold {
		earlier, p, reshard := *view, *view.Plan, *r
		reshard.Phase, p.Reshard, earlier.Plan = plan.PhaseCopying, &reshard, &p
		view = &earlier
	}
	return n.Feature.Bind(env, view, pool, next)
}
