// Package move is what a reshard needs from each protocol.
package move

import (
	"context"
	"errors"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Path is the way that one key moves.
type Path struct{ From, To routing.Place }

// A Map says which keys move. It allocates nothing.
type Map interface {
	// Path is for a key sent to the listener's pool home, of either table.
	Path(home *routing.Pool, key []byte) (path Path, moves bool)
	// Server returns this loop's connection to a place on any Path.
	Server(place routing.Place) stage.Server
}

// A Mover moves the keys of one protocol. Holding requests in plan.PhaseHold is
// done for it.
type Mover interface {
	// Stage returns what requests for one pool of the table in force must do in a
	// phase, or nil for nothing.
	Stage(env stage.Env, phase plan.Phase, moves Map, next stage.Handler) stage.Stage
	// Open connects to a server for a sweep. It and the Source may block.
	Open(ctx context.Context, place routing.Place) (Source, error)
}

// A Source is one server under a sweep, used by one goroutine.
type Source interface {
	// Scan passes batches of keys to visit, in bounded memory: every key that is
	// there throughout at least once, and no reserved one. visit may be slow, and
	// may call the other methods.
	Scan(ctx context.Context, visit func(keys [][]byte) error) error
	// Delete removes keys from this server.
	Delete(ctx context.Context, keys [][]byte) error
	Close()
}

// A Filler is the Source of a Mover that is no Follower. Its stage keeps the
// copies up to date.
type Filler interface {
	Source
	// Move brings keys to their new owner without overwriting anything newer, and
	// returns how many it brought. After an error the sweep tries them again.
	Move(ctx context.Context, to routing.Place, keys [][]byte) (moved int, err error)
}

// A Prober is a Mover that can tell beforehand whether keys can go a certain way.
type Prober interface {
	// Probe tries a path with a reserved key, and may block. An error that wraps
	// ErrImpossible is a reason to reject the edit; any other may pass.
	Probe(ctx context.Context, path Path) error
}

// ErrImpossible marks a path that no retry will open.
var ErrImpossible = errors.New("keys cannot move")

// A Tidier is a Mover that keeps state of its own on new owners.
type Tidier interface {
	// Tidy removes it from a server, and may block. No copy arrives there after it.
	Tidy(ctx context.Context, place routing.Place) error
}
