package daemon

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/nearcache"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/stampede"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// hotKeyFeatures returns what makes each loop's features, from the client inwards.
func hotKeyFeatures() func() []stage.Feature {
	near := nearcache.NewShared()
	return func() []stage.Feature { return []stage.Feature{stampede.New(), near.Feature(), copies.New()} }
}

// reportLoad passes what the detector finds to the fleet, until ctx ends.
func reportLoad(ctx context.Context, detector *hotkey.Detector, node fleet.Node) {
	harvest := time.NewTicker(hotkey.HarvestInterval)
	defer harvest.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-harvest.C:
		}
		if state := node.State(); state.View != nil {
			if reports, changed := detector.Harvest(time.Now(), state.View, state.Proxies); changed {
				node.Report(reports)
			}
		}
	}
}
