package move

import (
	"context"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Follower is a Mover whose servers tell of their own changes, so that one
// proxy keeps all the copies up to date and requests take no part.
type Follower interface {
	// Follow prepares one attempt, and does no I/O.
	Follow(work Work) Attempt
}

// Work is what a Follower has to copy. Its functions may be called concurrently.
type Work struct {
	Sources, Destinations []Server
	// Leaves returns the index in Destinations for a key that leaves a source.
	Leaves func(source *diff.Node, key []byte) (destination int, leaves bool)
	// Arrives reports whether a destination will own a key, and does not yet.
	Arrives func(destination *diff.Node, key []byte) bool

	// AtOnce is how many servers to work on at a time, and Batch how many keys.
	AtOnce, Batch int
	// Pace waits until so many keys may be looked at and copied, and counts them.
	Pace func(ctx context.Context, source *diff.Node, scanned, copied int) error
	// Entitled fails if the fleet may have moved on without this proxy.
	Entitled func() error
}

// A Server is a node and where to reach it.
type Server struct {
	Node  *diff.Node
	Place routing.Place
}

// An Attempt trusts no copy but its own, and is over at its first error. Whatever
// it has sent can take effect only until the next attempt, or Tidy, begins.
type Attempt interface {
	// Open connects to every server, and shuts earlier attempts out.
	Open(ctx context.Context) error
	// Fill deletes their copies, and goes through every key once.
	Fill(ctx context.Context) error
	// CatchUp copies what has changed since.
	CatchUp(ctx context.Context) (Round, error)
	Close()
}

// A Round is the outcome of a CatchUp.
type Round struct {
	// Whole means that the copies have every write that was answered before the round.
	Whole bool
	// ToFreeze has the large keys that can be copied only while their writes wait.
	ToFreeze []Key
}

// A Key is a key on a source.
type Key struct {
	Source *diff.Node
	Name   []byte
}
