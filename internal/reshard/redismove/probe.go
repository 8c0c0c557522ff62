package redismove

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
)

// plantScript sets the probe's key even on a full server, which is the one that
// most needs relief: Redis lets a script that has begun to write go on.
const plantScript = `redis.call('DEL', KEYS[1])
return redis.call('SET', KEYS[1], '', 'EX', 60)`

// Probe implements move.Prober by moving a key of its own.
func (mover) Probe(ctx context.Context, path move.Path) error {
	from, to := newSource(path.From), newSource(path.To)
	defer from.Close()
	defer to.Close()
	key := []byte(protocol.ReservedPrefix + "probe:" + rand.Text())
	keys := [][]byte{key}

	_, err := from.do(ctx, "SCAN", 0, "COUNT", 1)
	if err == nil {
		_, err = from.do(ctx, "EVAL", plantScript, 1, key)
	}
	if err == nil {
		_, err = from.Move(ctx, path.To, keys)
	}
	if !isReply(err, "") && err != nil {
		return err
	}
	// They expire anyway.
	_, _ = from.Delete(ctx, keys), to.Delete(ctx, append(keys, gateOf(key)))

	switch {
	case err == nil || isReply(err, "LOADING") || isReply(err, "BUSY") || isReply(err, "ERR max number of clients"):
		return err
	case strings.Contains(err.Error(), "payload version"):
		err = errors.New("an older Redis cannot load the values of a newer one")
	}
	return fmt.Errorf("%w from %q to %q: %w", move.ErrImpossible, move.Name(path.From), move.Name(path.To), err)
}

func isReply(err error, prefix string) bool {
	reply, ok := errors.AsType[redis.Error](err)
	return ok && strings.HasPrefix(string(reply), prefix)
}
