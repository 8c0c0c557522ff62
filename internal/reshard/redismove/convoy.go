package redismove

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gomodule/redigo/redis"
)

// largeDump is a little under the least that proto-max-bulk-len and
// client-query-buffer-limit can be set to.
const largeDump = 960 << 10

// convoy takes batches of keys through the steps together.
type convoy struct {
	from, to client
	aside    *source // a second connection to the destination, dialed for a large dump
	moved    int
	refusal  error // the last failure that concerned one key only
}

// passage is one key of a batch.
type passage struct {
	key, gate, token []byte
	// outcome returns what restoreScript answered. It is called in the order of the offers.
	outcome func() (any, error)
}

// bring returns the keys whose gate closed on them. Those have usually been moved
// by a request meanwhile, which another attempt confirms.
func (c *convoy) bring(ctx context.Context, keys [][]byte) (unsure [][]byte, err error) {
	opened, err := c.open(keys)
	if err != nil {
		return nil, err
	}
	offered, gone, err := c.offer(ctx, opened)
	if err != nil {
		return nil, err
	}
	for _, p := range offered {
		switch outcome, err := redis.Int(p.outcome()); {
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
func (c *convoy) offer(ctx context.Context, passages []passage) (offered []passage, gone redis.Args, err error) {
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
		reply, err := c.from.receive()
		dump, _ := reply.([]byte)
		restore := redis.Args{restoreScript, 2, p.key, p.gate, p.token, ttlLeft(pttl, time.Since(lookedAt)), dump}
		switch {
		case err != nil && !isReply(err, ""):
			return nil, nil, err
		case err != nil || pttlErr != nil:
			c.refusal = cmp.Or(err, pttlErr)
		case dump == nil:
			gone = append(gone, p.gate)
		case len(dump) < largeDump:
			c.to.send("EVAL", restore...)
			p.outcome = c.to.receive
		default:
			if p.outcome, err = c.offerAside(ctx, restore, len(dump)); err != nil {
				return nil, nil, err
			}
		}
		if p.outcome != nil {
			offered = append(offered, p)
		}
	}
	return offered, gone, nil
}

// offerAside keeps a large dump off the batch's connection, since Redis refuses
// one that is over its limits by hanging up. outcome is nil after a refusal.
func (c *convoy) offerAside(ctx context.Context, restore redis.Args, size int) (outcome func() (any, error), err error) {
	reply, err := c.aside.do(ctx, "EVAL", restore...)
	switch {
	case err == nil:
		return func() (any, error) { return reply, nil }, nil
	case ctx.Err() != nil || errors.Is(err, os.ErrDeadlineExceeded):
		return nil, err
	case isReply(err, "") && !isReply(err, "ERR Protocol error"):
		c.refusal = err
	default:
		c.refusal = fmt.Errorf("%w; a dump of %d bytes may be over its proto-max-bulk-len or client-query-buffer-limit", err, size)
	}
	return nil, nil
}
