package store

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Counters is what split counters need of a protocol. It is safe for concurrent use.
type Counters interface {
	// Inspect gives Found or Absent for a client's key of any type, with its TTL and
	// token. Of a value that is no string, or over MaxInspected, it may give only some.
	Inspect(key []byte) Request
	// Prepend puts text before a number, and leaves all else about the item as it is.
	// It gives Stored or Conflict.
	Prepend(key, text []byte) Request
	// Replace changes only an item's value, or deletes it for nil, if it is still as
	// Inspect had it. It gives Conflict if not.
	Replace(key []byte, old Item, value []byte) Request

	// The rest of the requests are for keys of the proxy's own.

	// Create gives Stored, or Conflict if the key is taken. ttl may be Forever.
	Create(key, value []byte, ttl time.Duration) Request
	// Read gives Found with a value, or Absent.
	Read(key []byte) Request
	// Increase gives Found with the new value. An absent key gives Absent in memcached,
	// and counts from zero in Redis.
	Increase(key []byte, step int64) Request
	// Seal appends SealMark to a key that exists, so that no Increase works on it again.
	Seal(key []byte) Request
	// Enter adds one to a count that may be absent, and gives it ttl to live. Leave takes one off.
	Enter(key []byte, ttl time.Duration) Request
	Leave(key []byte) Request

	// Need says what an op needs of a split counter and, if a part will do, what it adds.
	Need(op *stage.Op) (need protocol.Counting, step int64)
	// IsNotNumber reports whether an error reply refuses to count on what a key holds.
	IsNotNumber(reply []byte) bool
	// Parse and Format convert numbers, which have a sign in Redis and none in memcached.
	Parse(text []byte) (n uint64, ok bool)
	Format(n uint64) []byte
	// CountIn returns the digits in the reply to an increment, if it has any.
	CountIn(reply []byte) []byte
	// CountReply returns the reply to an increment that left its key as item.
	CountReply(op *stage.Op, item Item) []byte
	// WithValue takes the reply to a read of one key, and returns it with value in place
	// of old, or nil if it does not have old.
	WithValue(reply, old, value []byte) []byte
}

const (
	// MaxInspected is how much of a value Inspect is sure to give.
	MaxInspected = 1024
	// SealMark ends a sealed number, perhaps several times.
	SealMark = "x"
)

// CountersFor returns a protocol's Counters.
func CountersFor(name protocol.Name) Counters {
	if name == protocol.Memcached {
		return memcachedCounters{}
	}
	return redisCounters{}
}

type redisCounters struct{}

// Redis lets a script that has begun to write go on when memory is full. Those that a
// client's delete depends on begin with a write that needs none, such as an expiry
// whose condition never holds.
const (
	inspectScript = `local ttl = redis.call('PTTL', KEYS[1])
local start = redis.pcall('GETRANGE', KEYS[1], 0, ARGV[1])
return {ttl, type(start) == 'string' and start or ''}`
	prependScript = `local number = redis.call('GET', KEYS[1])
if not number or not string.match(number, '^-?%d+$') then return 0 end
redis.call('SET', KEYS[1], ARGV[1] .. number, 'KEEPTTL')
return 1`
	replaceScript = `if redis.pcall('GET', KEYS[1]) ~= ARGV[1] then return 0 end
if ARGV[2] == '' then return redis.call('DEL', KEYS[1]) end
redis.pcall('PEXPIRE', KEYS[1], 0, 'GT')
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return 1`
	sealScript = `if redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
redis.pcall('PEXPIRE', KEYS[1], 0, 'GT')
redis.call('APPEND', KEYS[1], ARGV[1])
return 1`
	enterScript = `redis.call('PEXPIRE', KEYS[1], ARGV[1])
redis.call('INCR', KEYS[1])
return redis.call('PEXPIRE', KEYS[1], ARGV[1])`
	leaveScript = `if (redis.call('GET', KEYS[1]) or '1') == '1' then redis.call('DEL', KEYS[1]) return 1 end
redis.pcall('PEXPIRE', KEYS[1], 0, 'GT')
redis.call('DECR', KEYS[1])
return 1`
)

func (redisCounters) Inspect(key []byte) Request {
	return redisScript(redisInspected, inspectScript, key, decimal(MaxInspected-1))
}

func redisInspected(reply []byte) Reply {
	items := resp.Value(reply).Items()
	if len(items) != 2 {
		return unexpected(reply)
	}
	r := redisTTL(items[0])
	r.Value = items[1].Bytes()
	return r
}

func (redisCounters) Prepend(key, text []byte) Request {
	return redisScript(redisSwapped, prependScript, key, text)
}

func (redisCounters) Replace(key []byte, old Item, value []byte) Request {
	return redisScript(redisSwapped, replaceScript, key, old.Value, value)
}

func (redisCounters) Create(key, value []byte, ttl time.Duration) Request {
	if ttl == Forever {
		return redisCommand(redisAdded, []byte("SET"), key, value, []byte("NX"))
	}
	return redisCommand(redisAdded, []byte("SET"), key, value, []byte("NX"), []byte("PX"), decimal(ttl.Milliseconds()))
}

func (redisCounters) Read(key []byte) Request { return redisCommand(redisValue, []byte("GET"), key) }

func (redisCounters) Increase(key []byte, step int64) Request {
	return redisCommand(redisIncreased, []byte("INCRBY"), key, decimal(step))
}

func redisIncreased(reply []byte) Reply {
	return Reply{Outcome: Found, Item: Item{Value: resp.Value(reply).Bytes()}}
}

func (redisCounters) Seal(key []byte) Request {
	return redisScript(redisSwapped, sealScript, key, []byte(SealMark))
}

func (redisCounters) Enter(key []byte, ttl time.Duration) Request {
	return redisScript(redisSwapped, enterScript, key, decimal(ttl.Milliseconds()))
}

func (redisCounters) Leave(key []byte) Request { return redisScript(redisSwapped, leaveScript, key) }

func (redisCounters) Need(op *stage.Op) (protocol.Counting, int64) {
	return resp.CountingOf(op.Parsed())
}

func (redisCounters) IsNotNumber(reply []byte) bool {
	return bytes.HasPrefix(reply, []byte("-ERR value is not an integer"))
}

func (redisCounters) Parse(text []byte) (uint64, bool) {
	n, err := strconv.ParseInt(string(text), 10, 64)
	return uint64(n), err == nil
}

func (redisCounters) Format(n uint64) []byte      { return decimal(int64(n)) }
func (redisCounters) CountIn(reply []byte) []byte { return resp.Value(reply).Bytes() }

func (redisCounters) CountReply(_ *stage.Op, item Item) []byte {
	return slices.Concat([]byte(":"), item.Value, []byte("\r\n"))
}

func (redisCounters) WithValue(reply, old, value []byte) []byte {
	if old = resp.AppendBulk(nil, old); bytes.HasSuffix(reply, old) {
		return bytes.ReplaceAll(reply, old, resp.AppendBulk(nil, value))
	}
	return nil
}

type memcachedCounters struct{}

var (
	metaChanged = oneOf(map[string]Outcome{"HD\r\n": Stored, "NS\r\n": Conflict, "NF\r\n": Conflict})
	metaEntered = oneOf(map[string]Outcome{"HD\r\n": Stored})
)

// metaAnyItem takes an item with a lease on it for any other.
func metaAnyItem(reply []byte) Reply {
	r := metaItem(reply)
	if r.Outcome == Claimed || r.Outcome == Pending {
		r.Outcome = Found
	}
	return r
}

// metaChange is an ms that depends on whether the key exists, and not on a token.
func metaChange(key, value []byte, flags string) Request {
	request := metaStore(nil, key, fmt.Appendf(nil, " %d%s", len(value), flags), value)
	request.decode = metaChanged
	return request
}

func (memcachedCounters) Inspect(key []byte) Request { return metaRead(metaAnyItem, key, " v f t c") }
func (memcachedCounters) Prepend(key, text []byte) Request {
	return metaChange(key, text, " MP")
}

func (memcachedCounters) Replace(key []byte, old Item, value []byte) Request {
	if value == nil {
		return Items{}.Release(Slot{Key: key}, old.Token)
	}
	old.Value, old.TTL = value, max(old.TTL, time.Second) // zero would be for ever
	return Items{}.Swap(Slot{Key: key}, old.Token, old)
}

func (memcachedCounters) Create(key, value []byte, ttl time.Duration) Request {
	return metaChange(key, value, fmt.Sprintf(" ME T%d", exptime(ttl)))
}

func (memcachedCounters) Read(key []byte) Request { return meta(metaItem, "mg", key, " v") }

func (memcachedCounters) Increase(key []byte, step int64) Request {
	return Request{Wire: fmt.Appendf(nil, "incr %s %d\r\n", key, step), decode: memcachedIncreased}
}

func memcachedIncreased(reply []byte) Reply {
	if string(reply) == "NOT_FOUND\r\n" {
		return Reply{Outcome: Absent}
	}
	return Reply{Outcome: Found, Item: Item{Value: memcache.CountIn(reply)}}
}

func (memcachedCounters) Seal(key []byte) Request { return metaChange(key, []byte(SealMark), " MA") }

func (memcachedCounters) Enter(key []byte, ttl time.Duration) Request {
	return meta(metaEntered, "ma", key, fmt.Sprintf(" J1 N%[1]d T%[1]d", exptime(ttl)))
}

func (memcachedCounters) Leave(key []byte) Request { return meta(metaChanged, "ma", key, " MD") }

func (memcachedCounters) Need(op *stage.Op) (protocol.Counting, int64) {
	return memcache.CountingOf(op.Parsed())
}

func (memcachedCounters) IsNotNumber(reply []byte) bool {
	return bytes.HasPrefix(reply, []byte("CLIENT_ERROR cannot increment or decrement non-numeric"))
}

// Parse allows for the spaces with which memcached pads a number that has shrunk.
func (memcachedCounters) Parse(text []byte) (uint64, bool) {
	n, err := strconv.ParseUint(string(bytes.TrimRight(text, " ")), 10, 64)
	return n, err == nil
}

func (memcachedCounters) Format(n uint64) []byte      { return strconv.AppendUint(nil, n, 10) }
func (memcachedCounters) CountIn(reply []byte) []byte { return memcache.CountIn(reply) }

func (memcachedCounters) CountReply(op *stage.Op, item Item) []byte {
	found := memcache.MetaItem{Found: true, Value: item.Value, CAS: uint64(item.Token), TTL: -1}
	if item.TTL != Forever {
		found.TTL = int64(item.TTL.Round(time.Second) / time.Second)
	}
	return memcache.CountReply(op.Parsed(), &found)
}

func (memcachedCounters) WithValue(reply, old, value []byte) []byte {
	return memcache.WithValue(reply, old, value)
}
