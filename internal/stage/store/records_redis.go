package store

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"time"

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
	// maxPlainField is the longest field name that is not a digest.
	maxPlainField = 48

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

// redisRecords keeps a key's records as the fields of a hash.
type redisRecords struct {
	milliseconds []byte
	exchange     protocol.Exchange
	wire         []byte

	// A placeholder is this random text and a count, so no two in a fleet are alike.
	origin string
	claims Token
}

func (redis) Records(ttl time.Duration) Records {
	return &redisRecords{milliseconds: decimal(ttl.Milliseconds()), origin: rand.Text()}
}

func (r *redisRecords) placeholder(token Token) []byte {
	return fmt.Appendf(nil, "%c%s%d", placeholderMark, r.origin, token)
}

// Field is the command without its key, or a digest of that. A reply in RESP3 is
// another record, since only the server knows every command's two shapes.
func (*redisRecords) Field(dst []byte, op *stage.Op) []byte {
	start := len(dst)
	if op.Client.RESP3 {
		dst = append(dst, '3')
	}
	dst = append(dst, op.Command.Name...)
	dst = resp.AppendBulk(dst, op.Args[2:]...)
	if len(dst)-start <= maxPlainField {
		return dst
	}
	digest := sha256.Sum256(dst[start:])
	return append(append(dst[:start], '#'), digest[:]...)
}

func (r *redisRecords) LookUp(at Slot) Request {
	r.wire = resp.AppendCommand(r.wire[:0], []byte("HGET"), at.Key, at.Field)
	return Request{Wire: r.wire, decode: redisRecord}
}

func redisRecord(reply []byte) Reply {
	found := redisValue(reply)
	if len(found.Value) > 0 && found.Value[0] == placeholderMark {
		found.Outcome = Pending
	}
	return found
}

var redisClaimed = oneOf(map[string]Outcome{":1\r\n": Claimed, ":0\r\n": Pending})

// Claim gives Pending for whatever else is in the slot, and no token but its own.
func (r *redisRecords) Claim(at Slot) Request {
	r.claims++
	token := r.claims
	return redisScript(func(reply []byte) Reply {
		claim := redisClaimed(reply)
		claim.Token = token
		return claim
	}, claimScript, at.Key, at.Field, r.placeholder(token), r.milliseconds, decimal(maxRecords))
}

func (r *redisRecords) Swap(at Slot, token Token, record Item) Request {
	args := [][]byte{at.Field, r.placeholder(token), record.Value}
	if most := recordBudget / len(record.Value); most < maxRecords {
		args = append(args, decimal(int64(most)), []byte(Refusal))
	}
	return redisScript(redisSwapped, swapScript, at.Key, args...)
}

func (*redisRecords) Release(at Slot, _ Token) Request { return redis{}.Delete(at.Key) }

func (*redisRecords) Reserve(key []byte, ttl time.Duration) Request {
	return redisScript(redisReserved, claimScript, key, nil, nil, decimal(ttl.Milliseconds()), decimal(1))
}

var redisReserved = oneOf(map[string]Outcome{":1\r\n": Stored, ":-1\r\n": Conflict})

// Read has the life before it asks for the record. The other way round, a key that
// expired in between would pass for absent, and its last value be kept. This way only
// a write in between can change the answer, and a write takes the placeholder away.
func (*redisRecords) Read(owner Chain, then func(stage.Result, time.Duration)) {
	op := owner.Op
	query := redis{}.TTL(op.Keys[0])
	if op.Command.Is(protocol.HashFields) {
		query.Wire = resp.AppendScript(nil, "EVAL_RO", hashLifeScript, op.Keys, op.Args[2:]...)
	}
	query.send(op.Client, owner, func(result stage.Result) {
		if result.Err != nil {
			then(result, 0)
			return
		}
		life := query.Decode(result).MinLife()
		owner.Next.Handle(op, func(record stage.Result) { then(record, life) })
	})
}

func (r *redisRecords) Answer(_ *[]byte, op *stage.Op, record []byte) []byte {
	r.exchange.Expect(op.Command.Shape)
	r.exchange.AddKey(op.Keys[0])
	if n, done, err := respCodec.Scan(&r.exchange, record); err != nil || !done || n != len(record) || r.exchange.Failed {
		return nil
	}
	return record
}
