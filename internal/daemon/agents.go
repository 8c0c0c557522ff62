package daemon

import (
	"context"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// An agent does a feature's slow work off the event loops, such as probing or
// sweeping, and tells the fleet how far it has come.
type agent interface {
	// Feature makes one event loop's side of it.
	Feature() stage.Feature
	// Follow hears of each plan just after the data path. drained closes once
	// nothing of an older plan is in flight. It must not block.
	Follow(view *plan.View, drained <-chan struct{})
	// Run works until ctx ends, which is after the data path has drained. The
	// proxy leaves the fleet once it has returned.
	Run(ctx context.Context, node fleet.Node)
}
