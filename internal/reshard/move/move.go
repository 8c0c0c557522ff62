// Package move is what a reshard needs from each protocol.
package move

import (
	"context"
	"errors"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Path is the way that one key moves.
type Path struct{ From, To routing.Place }

// A Map says which keys move.
type Map interface {
	// Path is for a key sent to the listener's pool home, of either table. It allocates nothing.
	Path(home *routing.Pool, key []byte) (path Path, moves bool)
	// Recipients are the servers in service that get a copy of such a key.
	Recipients(home *routing.Pool, key []byte) []routing.Place
	// Server returns this loop's connection to a place on any Path.
	Server(place routing.Place) stage.Server
}

// A Mover moves the keys of one protocol. Holding requests in plan.PhaseHold is
// done for it.
type Mover interface {
	// Stage returns what requests for one pool of the table in force must do in a
	// phase, or nil for nothing.
	Stage(env stage.Env, phase plan.Phase, moves Map, next stage.Handler) stage.Stage
	// Open returns a server for a sweep, which connects as it needs to.
	Open(place routing.Place) Source
}

// A Source is one server under a sweep, used by one goroutine. It may block.
type Source interface {
	// Scan passes batches of keys to visit, in bounded memory: every key that is
	// there throughout at least once, and no reserved one. visit may be slow, and
	// may call the other methods.
	Scan(ctx context.Context, visit func(keys [][]byte) error) error
	// Delete removes keys from this server.
	Delete(ctx context.Context, keys [][]byte) error
	Close()
}

// A Filler is the Source of a Mover whose stage keeps the copies up to date.
type Filler interface {
	Source
	// Move brings keys to their new owner without overwriting anything newer, and
	// returns how many it brought. After an error the sweep tries them again.
	Move(ctx context.Context, to routing.Place, keys [][]byte) (moved int, err error)
}

// ErrImpossible marks a path that no retry will open.
var ErrImpossible = errors.New("keys cannot move")

// Work is what a sweep has to copy from servers that report their own changes. Its
// functions may be called concurrently.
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
	// CheckAttached fails if the fleet may have moved on without this proxy.
	CheckAttached func() error
}

// A Server is a node and where to reach it.
type Server struct {
	Node  *diff.Node
	Place routing.Place
}

// A Round is the outcome of copying the changes once.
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
