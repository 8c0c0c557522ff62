package copies

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// maxRecords bounds the fields of one copy.
	maxRecords = 256
	// recordBudget bounds its bytes: a record of n bytes joins only a copy with at
	// most recordBudget/n fields.
	recordBudget = 8 << 20
	// maxPlainQuestion is the longest question that is its own field name.
	maxPlainQuestion = 48

	placeholderMark = '?' // starts no RESP value
)

// claimScript takes a field, a placeholder, the copy's TTL and its most fields. It
// never extends the copy's life, so every record ends within one TTL of its
// placeholder. It shortens a life that was set under a longer copy_ttl.
const claimScript = `local fields = redis.call('HLEN', KEYS[1])
if fields >= tonumber(ARGV[4]) then return -1 end
local won = redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2])
if fields == 0 or redis.call('PTTL', KEYS[1]) > tonumber(ARGV[3]) then
  redis.call('PEXPIRE', KEYS[1], ARGV[3])
end
return won`

// swapScript takes a field, its placeholder and a record; and for a large record
// the most fields that the copy may have, and what to store if it has more.
const swapScript = `if redis.call('HGET', KEYS[1], ARGV[1]) ~= ARGV[2] then return 0 end
local fits = not ARGV[4] or redis.call('HLEN', KEYS[1]) <= tonumber(ARGV[4])
redis.call('HSET', KEYS[1], ARGV[1], fits and ARGV[3] or ARGV[5])
return 1`

// hashLifeScript is PTTL for a read of the given fields of a hash, or of all. From
// Redis 7.4 on a field can expire before its key. It answers 0 where it cannot
// tell: for a hash too large to go through, or one that still counts expired fields.
const hashLifeScript = `local key, fields = KEYS[1], ARGV
local least = redis.call('PTTL', key)
if least == -2 then return least end
local probe = redis.pcall('HPTTL', key, 'FIELDS', 1, '')
if probe.err then return probe.err:lower():find('unknown') and least or 0 end
local count = #fields
if count == 0 then
  count = redis.call('HLEN', key)
  if count <= 5000 then fields = redis.call('HKEYS', key) end
end
if count > 5000 or count ~= #fields then return 0 end
for _, ttl in ipairs(redis.call('HPTTL', key, 'FIELDS', count, unpack(fields))) do
  if ttl >= 0 and (least < 0 or ttl < least) then least = ttl end
end
return least`

// redisDialect keeps a copy as a hash of replies by question, so that one DEL
// clears them all.
type redisDialect struct {
	milliseconds []byte
	codec        protocol.Codec
	exchange     protocol.Exchange
	wire         []byte

	// A placeholder is this random text and a count, so no two in a fleet are alike.
	origin string
	claims token
}

func newRedisDialect(ttl time.Duration) *redisDialect {
	return &redisDialect{milliseconds: decimal(ttl.Milliseconds()), codec: resp.NewCodec(protocol.Limits{}), origin: rand.Text()}
}

func decimal(n int64) []byte { return strconv.AppendInt(nil, n, 10) }

func (d *redisDialect) command(words ...[]byte) request {
	d.wire = resp.AppendCommand(d.wire[:0], words...)
	return request{d.wire, protocol.Single}
}

// script builds a request that may be large, so it keeps no buffer.
func script(name, source string, key []byte, args ...[]byte) request {
	return request{resp.AppendCommand(nil, append([][]byte{[]byte(name), []byte(source), []byte("1"), key}, args...)...), protocol.Single}
}

func (d *redisDialect) placeholder(t token) []byte {
	return fmt.Appendf(nil, "%c%s%d", placeholderMark, d.origin, t)
}

func (*redisDialect) undoRead(*stage.Op, []byte) []byte { return nil }
func (*redisDialect) personal([]byte) bool              { return false }

// question is the command without its key, or a digest of that. A reply in RESP3
// is another record, since only the server knows every command's two shapes.
func (*redisDialect) question(dst []byte, op *stage.Op) []byte {
	start := len(dst)
	if op.Client.RESP3 {
		dst = append(dst, '3')
	}
	dst = append(dst, op.Command.Name...)
	for _, arg := range op.Args[2:] {
		dst = redcon.AppendBulk(dst, arg)
	}
	if len(dst)-start <= maxPlainQuestion {
		return dst
	}
	digest := sha256.Sum256(dst[start:])
	return append(append(dst[:start], '#'), digest[:]...)
}

func (d *redisDialect) lookUp(at entry) request {
	return d.command([]byte("HGET"), at.name, at.question)
}

func (d *redisDialect) claim(at entry) (request, token) {
	d.claims++
	return script("EVAL", claimScript, at.name, at.question, d.placeholder(d.claims), d.milliseconds, decimal(maxRecords)), d.claims
}

func (*redisDialect) found(reply []byte) (finding, []byte, token) {
	switch string(reply) {
	case "$-1\r\n":
		return vacant, nil, 0
	case ":1\r\n":
		return claimed, nil, 0
	case ":0\r\n":
		return awaited, nil, 0
	}
	_, value, _ := bytes.Cut(reply[:len(reply)-len("\r\n")], []byte("\r\n"))
	switch {
	case reply[0] != '$' || len(value) == 0:
		return unusable, nil, 0
	case value[0] == placeholderMark:
		return awaited, nil, 0
	}
	return held, value, 0
}

func (d *redisDialect) swap(at entry, placeholder token, record []byte) request {
	args := [][]byte{at.question, d.placeholder(placeholder), record}
	if most := recordBudget / len(record); most < maxRecords {
		args = append(args, decimal(int64(most)), []byte(refusal))
	}
	return script("EVAL", swapScript, at.name, args...)
}

func (d *redisDialect) clear(name []byte) request { return d.command([]byte("DEL"), name) }

func (d *redisDialect) heartbeat() []byte { return d.codec.Heartbeat() }

// raiseBar stores what a claim does, so it needs no further rights.
func (*redisDialect) raiseBar(name []byte, life time.Duration) request {
	return script("EVAL", claimScript, name, nil, nil, decimal(life.Milliseconds()), decimal(1))
}

func (d *redisDialect) askBar(name []byte) request { return d.command([]byte("PTTL"), name) }

func (*redisDialect) barLeft(reply []byte) (time.Duration, bool) {
	ttl, err := strconv.ParseInt(string(bytes.Trim(reply, ":\r\n")), 10, 64)
	if err != nil || ttl < 0 {
		return forever, ttl != -2
	}
	return lifeOf(ttl, time.Millisecond), true
}

func (d *redisDialect) lifeQuery(op *stage.Op) []byte {
	switch op.Command.Name {
	case "hget", "hmget", "hexists", "hstrlen", "hgetall", "hkeys", "hvals", "hlen": // any arguments are fields
		return script("EVAL_RO", hashLifeScript, op.Keys[0], op.Args[2:]...).wire
	}
	return d.command([]byte("PTTL"), op.Keys[0]).wire
}

func (*redisDialect) life(reply []byte) time.Duration {
	switch ttl, err := strconv.ParseInt(string(bytes.Trim(reply, ":\r\n")), 10, 64); {
	case err != nil:
		return 0
	case ttl == -1, ttl == -2: // no expiry, and no key
		return forever
	default:
		return lifeOf(ttl, time.Millisecond)
	}
}

func (*redisDialect) ownerRead(*stage.Op) []byte { return nil }

func (d *redisDialect) reply(_ *[]byte, op *stage.Op, record []byte) []byte {
	d.exchange.Expect(op.Command.Shape)
	d.exchange.AddKey(op.Keys[0])
	if n, done, err := d.codec.Scan(&d.exchange, record); err != nil || !done || n != len(record) || d.exchange.Failed {
		return nil
	}
	return record
}
