package redismove

import (
	"context"
	"fmt"
	"slices"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// batchSize is how many keys share a round trip. Clients wait behind a batch.
const batchSize = 128

// client is a connection whose errors name the server. A failed Send shows at the
// next Flush.
type client struct {
	place routing.Place
	conn  redis.Conn
}

func newClient(place routing.Place, conn move.Conn) client {
	return client{place, redis.NewConn(conn, 0, 0)}
}

func (c client) send(name string, args ...any) { _ = c.conn.Send(name, args...) }

func (c client) do(name string, args ...any) (any, error) {
	reply, err := c.conn.Do(name, args...)
	return reply, move.Blame(c.place, err)
}

func (c client) receive() (any, error) {
	if err := c.conn.Flush(); err != nil {
		return nil, move.Blame(c.place, err)
	}
	reply, err := c.conn.Receive()
	return reply, move.Blame(c.place, err)
}

type source struct {
	move.Links[client]
	place routing.Place
}

func newSource(place routing.Place) *source {
	return &source{Links: move.Links[client]{Wrap: newClient}, place: place}
}

// Open implements move.Mover.
func (mover) Open(ctx context.Context, place routing.Place) (move.Source, error) {
	s := newSource(place)
	if _, err := s.do(ctx, "PING"); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *source) do(ctx context.Context, name string, args ...any) (reply any, err error) {
	err = s.Use(ctx, func(c []client) error {
		reply, err = c[0].do(name, args...)
		return err
	}, s.place)
	return reply, err
}

// Scan implements move.Source.
func (s *source) Scan(ctx context.Context, visit func(keys [][]byte) error) error {
	for cursor := "0"; ; {
		page, err := redis.Values(s.do(ctx, "SCAN", cursor, "COUNT", 4*batchSize))
		if err != nil {
			return err
		}
		var keys [][]byte
		if _, err := redis.Scan(page, &cursor, &keys); err != nil {
			return move.Blame(s.place, err)
		}
		if keys = slices.DeleteFunc(keys, protocol.IsReserved); len(keys) > 0 {
			if err := visit(keys); err != nil {
				return err
			}
		}
		if cursor == "0" {
			return nil
		}
	}
}

// Delete implements move.Source.
func (s *source) Delete(ctx context.Context, keys [][]byte) error {
	for batch := range slices.Chunk(keys, batchSize) {
		if _, err := s.do(ctx, "UNLINK", redis.Args{}.AddFlat(batch)...); err != nil {
			return err
		}
	}
	return nil
}

// Move implements move.Source. A key that either server refuses does not keep
// the others back.
func (s *source) Move(ctx context.Context, to routing.Place, keys [][]byte) (int, error) {
	c := convoy{aside: newSource(to)}
	defer c.aside.Close()
	err := s.Use(ctx, func(clients []client) error {
		c.from, c.to = clients[0], clients[1]
		return move.InRounds(to, keys, batchSize, maxAttempts, func(batch [][]byte, _ bool) ([][]byte, error) {
			return c.bring(ctx, batch)
		})
	}, s.place, to)
	if err == nil && c.refusal != nil {
		err = fmt.Errorf("%w: %w", move.ErrKeyRefused, c.refusal)
	}
	return c.moved, err
}
