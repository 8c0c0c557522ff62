package daemon

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/nearcache"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/stampede"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// features returns what makes each loop's features, from the client inwards.
func features(agents []agent) func() []stage.Feature {
	near := nearcache.NewShared()
	return func() []stage.Feature {
		list := []stage.Feature{stampede.New(), near.Feature()}
		for _, a := range agents {
			list = append(list, a.Feature())
		}
		return list
	}
}

// reportLoad passes what the detector finds to the fleet, until ctx ends.
func reportLoad(ctx context.Context, detector *hotkey.Detector, node fleet.Node, routedBy func() *plan.View) {
	for {
		detector.AwaitLoad(ctx)
		select {
		case <-ctx.Done():
			return
		case <-time.After(hotkey.HarvestInterval):
		}
		if view := routedBy(); view != nil {
			if reports, changed := detector.Harvest(time.Now(), view, node.State().Proxies); changed {
				node.Report(func(m *plan.Member) { m.Reports = reports })
			}
		}
	}
}
