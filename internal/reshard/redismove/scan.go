package redismove

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxBatch is how many keys share a round trip. Clients wait behind a batch.
const maxBatch = 256

// armScript sets a key even on a full server, which is the one that most needs
// relief: Redis lets a script that has begun to write go on.
const armScript = `redis.call('UNLINK', KEYS[1])
return redis.call('SET', KEYS[1], ARGV[1], 'EX', 60)`

// deleteScript takes that key and others, and the token.
const deleteScript = `if redis.call('GET', KEYS[1]) ~= ARGV[1] then
  return redis.error_reply('ERR another sweep is at work')
end
return redis.call('UNLINK', unpack(KEYS))`

// Open implements move.Mover.
func (Mover) Open(place routing.Place) move.Source { return new(newServer(place)) }

// Tidy removes an attempt's own keys from a destination. No copy arrives there after it.
func Tidy(ctx context.Context, place routing.Place) error {
	s := newServer(place)
	defer s.Close()
	_, err := s.do(ctx, "UNLINK", fenceKey, partKey)
	return err
}

// Scan implements move.Source.
func (s *server) Scan(ctx context.Context, visit func(keys [][]byte) error) (err error) {
	for at := (cursor{}); !at.ended && err == nil; {
		var keys [][]byte
		if keys, err = s.page(ctx, &at, 2*maxBatch); len(keys) > 0 {
			err = visit(keys)
		}
	}
	return err
}

// A cursor is a position in a scan of a server or of a collection.
type cursor struct {
	position uint64
	ended    bool
}

// advance reads a reply to SCAN or one of its kin.
func (c *cursor) advance(reply resp.Value, err error) ([][]byte, error) {
	parts := reply.Items()
	if len(parts) != 2 {
		return nil, cmp.Or(err, errors.New("its reply to a scan has no cursor"))
	}
	c.position, err = strconv.ParseUint(parts[0].Text(), 10, 64)
	c.ended = c.position == 0
	return parts[1].Words(), err
}

func (s *server) page(ctx context.Context, at *cursor, count int) ([][]byte, error) {
	keys, err := at.advance(s.do(ctx, "SCAN", at.position, "COUNT", count))
	return slices.DeleteFunc(keys, protocol.IsReserved), err
}

// Delete implements move.Source. If ctx is still good once its token is in place,
// every later attempt will replace that, so a late batch cannot take their copies.
func (s *server) Delete(ctx context.Context, keys [][]byte) error {
	for batch := range slices.Chunk(keys, maxBatch) {
		token := rand.Text()
		if _, err := s.do(ctx, "EVAL", armScript, 1, deletionKey, token); err != nil {
			return err
		}
		// After a pause of the process, ctx's own timer may not have fired yet.
		if deadline, set := ctx.Deadline(); set && !time.Now().Before(deadline) {
			return context.DeadlineExceeded
		}
		if _, err := s.do(ctx, "EVAL", deleteScript, 1+len(batch), deletionKey, batch, token); err != nil {
			return err
		}
	}
	return nil
}
