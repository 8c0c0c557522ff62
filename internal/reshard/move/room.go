package move

import (
	"context"

	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Measurer is a Mover whose destinations may drop copies without a word.
type Measurer interface {
	// Measure asks the servers of its protocol, but for the sources to skip.
	Measure(ctx context.Context, change *diff.Change, skip func(*diff.Node) bool) (Room, error)
}

// A Room is the destinations of one move, as they were when it was measured. Its
// errors wrap ErrImpossible unless they may pass.
type Room interface {
	// Obstacle fails if the keys will not fit, given that none was copied yet.
	Obstacle() error
	// Check fails if a destination may have lost a copy since.
	Check(ctx context.Context) error
}
