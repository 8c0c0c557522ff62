// Package redismove moves Redis keys on access and by a sweep, while the new
// table is in force. By then nobody writes to the old owner, so a key there only
// ever goes from present to absent. Whoever finds it present brings it over:
//
//  1. open the key's gate on the new owner, or join the one that is open
//  2. DUMP the key on the old owner
//  3. RESTORE it on the new owner, only if that same gate is still open
//  4. delete it on the old owner
//  5. close the gate
//
// A request runs only once the old owner is seen to lack its keys, and a write
// first closes their gates. So every RESTORE comes before the first write, however
// late it is sent, and a deleted key cannot come back. Whoever stops halfway
// leaves the key on one server or equal on both.
//
// MIGRATE would be shorter, but it blocks its server until the other answers. Two
// servers that trade keys, as after a change of placement, stall each other until
// both time out, and a destination that hangs takes its sources with it.
package redismove

import (
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// openScript takes gates and a token that is never used again. It answers each
// gate's token. A gate that nobody closes expires, which is as safe as closing it.
const openScript = `local tokens = {}
for i, gate in ipairs(KEYS) do
  redis.call('SET', gate, ARGV[1], 'NX', 'PX', 30000)
  tokens[i] = redis.call('GET', gate)
end
return tokens`

// restoreScript takes a key and its gate; a token, a TTL and a dump.
const restoreScript = `if redis.call('GET', KEYS[2]) ~= ARGV[1] then return 0 end
if redis.call('EXISTS', KEYS[1]) == 1 then return 1 end
redis.call('RESTORE', KEYS[1], ARGV[2], ARGV[3])
return 2`

// What restoreScript answers.
const (
	gateClosed = iota
	alreadyThere
	restored
)

// removeScript takes a key and its gate; and a token. If it can see the gate, both
// owners are one server under two names, and this is the only copy of the key.
const removeScript = `if redis.call('GET', KEYS[2]) == ARGV[1] then
  return redis.error_reply('ERR the old and the new owner are the same server')
end
return redis.call('UNLINK', KEYS[1])`

const (
	// absent and forever are what PTTL answers for a key without a time to live.
	absent, forever = -2, -1

	// maxAttempts bounds the tries at a key whose gate expires or is evicted.
	maxAttempts = 3
)

type mover struct{}

// New returns the mover for Redis pools. It is also a move.Prober.
func New() move.Mover { return mover{} }

// Stage implements move.Mover.
func (mover) Stage(env stage.Env, phase plan.Phase, moves move.Map, next stage.Handler) stage.Stage {
	if phase != plan.PhaseMoving {
		return nil
	}
	return &fetcher{env: env, moves: moves, next: next, underway: map[transferID]*transfer{}}
}

// gateOf is the same on every proxy of a fleet, whatever its release.
func gateOf(key []byte) []byte {
	digest := sha256.Sum256(key)
	return fmt.Appendf(nil, "%sgate:%x", protocol.ReservedPrefix, digest[:16])
}

// ttlLeft is RESTORE's argument for a key whose PTTL was read some time ago.
func ttlLeft(pttl int64, elapsed time.Duration) int64 {
	if pttl == forever {
		return 0
	}
	return max(pttl-elapsed.Milliseconds(), 1)
}
