package simulation

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A held request delays no barrier, so it must run under the plan that releases it.
func TestHeldRequestsKeepThePromise(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster) {
		s := hotKeyScenario()
		s.features = func(p *proxy) []stage.Feature { return []stage.Feature{holder{}, p.copyFeature()} }
		explore(t, c, s, max(5, *seeds/10), "held request", "hotkey_copy_hits_total")
	})
}

// holder holds every request under every third plan.
type holder struct{ stage.Handler }

func (holder) Bind(_ stage.Env, view *plan.View, _ *routing.Pool, next stage.Handler) stage.Stage {
	if view.Plan.Generation.Number%3 != 0 {
		return nil
	}
	return holder{next}
}

func (holder) Screen(*stage.Access) stage.Verdict { return stage.Hold }
func (holder) Report(*stats.Sheet)                {}
