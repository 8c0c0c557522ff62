package redismove

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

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
	var c convoy
	err := s.Use(ctx, func(clients []client) error {
		c.from, c.to = clients[0], clients[1]
		return move.InRounds(to, keys, batchSize, maxAttempts, func(batch [][]byte, _ bool) ([][]byte, error) {
			return c.bring(batch)
		})
	}, s.place, to)
	if err == nil && c.refusal != nil {
		err = fmt.Errorf("%w: %w", move.ErrKeyRefused, c.refusal)
	}
	return c.moved, err
}

// convoy takes batches of keys through the steps together.
type convoy struct {
	from, to client
	moved    int
	refusal  error // the last error reply about one key
}

// passage is one key of a batch.
type passage struct{ key, gate, token []byte }

// bring returns the keys whose gate closed on them. Those have usually been moved
// by a request meanwhile, which another attempt confirms.
func (c *convoy) bring(keys [][]byte) (unsure [][]byte, err error) {
	opened, err := c.open(keys)
	if err != nil {
		return nil, err
	}
	offered, gone, err := c.offer(opened)
	if err != nil {
		return nil, err
	}
	for _, p := range offered {
		switch outcome, err := redis.Int(c.to.receive()); {
		case isReply(err, ""):
			c.refusal = err
		case err != nil:
			return nil, err
		case outcome == gateClosed:
			unsure = append(unsure, p.key)
		default:
			if outcome == restored {
				c.moved++
			}
			c.from.send("EVAL", removeScript, 2, p.key, p.gate, p.token)
			gone = append(gone, p.gate)
		}
	}
	// Do also reads the replies to what was sent before it, and fails if any did.
	if _, err := c.from.do("PING"); err != nil || len(gone) == 0 {
		return unsure, err
	}
	_, err = c.to.do("DEL", gone...)
	return unsure, err
}

func (c *convoy) open(keys [][]byte) ([]passage, error) {
	passages := make([]passage, len(keys))
	args := redis.Args{openScript, len(keys)}
	for i, key := range keys {
		passages[i] = passage{key: key, gate: gateOf(key)}
		args = append(args, passages[i].gate)
	}
	tokens, err := redis.ByteSlices(c.to.do("EVAL", append(args, rand.Text())...))
	for i := range min(len(tokens), len(keys)) {
		passages[i].token = tokens[i]
	}
	return passages, err
}

// offer passes each dump on as it arrives, so it holds one at a time. It also
// returns the gates of the keys that were gone.
func (c *convoy) offer(passages []passage) (offered []passage, gone redis.Args, err error) {
	for _, p := range passages {
		c.from.send("PTTL", p.key)
		c.from.send("DUMP", p.key)
	}
	var lookedAt time.Time
	for i, p := range passages {
		pttl, pttlErr := redis.Int64(c.from.receive())
		if pttlErr != nil && !isReply(pttlErr, "") {
			return nil, nil, pttlErr
		}
		if i == 0 {
			lookedAt = time.Now()
		}
		switch dump, err := c.from.receive(); {
		case err != nil && !isReply(err, ""):
			return nil, nil, err
		case err != nil || pttlErr != nil:
			c.refusal = cmp.Or(err, pttlErr)
		case dump == nil:
			gone = append(gone, p.gate)
		default:
			c.to.send("EVAL", restoreScript, 2, p.key, p.gate, p.token, ttlLeft(pttl, time.Since(lookedAt)), dump)
			offered = append(offered, p)
		}
	}
	return offered, gone, nil
}
