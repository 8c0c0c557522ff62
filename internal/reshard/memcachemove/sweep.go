package memcachemove

import (
	"context"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

type source struct {
	*pool.Client
	place       routing.Place
	noteFailure func(cause error)
}

// Open implements move.Mover.
func (m mover) Open(place routing.Place) move.Source {
	return &source{bulk.NewClient(), place, m.noteFailure}
}

// Scan implements move.Source.
func (s *source) Scan(ctx context.Context, visit func(keys [][]byte) error) error {
	return bulk.Scan(ctx, s.place, visit)
}

// Delete implements move.Source.
func (s *source) Delete(ctx context.Context, keys [][]byte) error {
	return bulk.Use(ctx, s.Client, s.place, func(at bulk.Server) error { return at.Delete(ctx, keys) })
}

// Move implements move.Filler.
func (s *source) Move(ctx context.Context, place routing.Place, keys [][]byte) (int, error) {
	c := bulk.Copy{Layout: func(now int64) bulk.ItemLayout { return store.ItemsAt(now) }, Over: store.Pending}
	err := bulk.UseBoth(ctx, s.Client, s.place, place, func(from, to bulk.Server) error { return c.Run(ctx, from, to, keys) })
	if c.Unfinished {
		s.noteFailure(err)
	}
	if lacksRoom(err) {
		err = fmt.Errorf("%w: %w", move.ErrImpossible, err)
	}
	return c.Copied, err
}
