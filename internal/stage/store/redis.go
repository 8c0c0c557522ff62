package store

import (
	"bytes"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type redis struct{ *resp.Codec }

func redisCommand(decode decoder, words ...[]byte) Request {
	return Request{Wire: resp.AppendCommand(nil, words...), decode: decode}
}

func redisScript(decode decoder, script string, key []byte, args ...[]byte) Request {
	return Request{Wire: resp.AppendScript(nil, "EVAL", script, [][]byte{key}, args...), decode: decode}
}

func decimal(n int64) []byte { return strconv.AppendInt(nil, n, 10) }

var (
	redisAdded   = oneOf(map[string]Outcome{"+OK\r\n": Stored, "$-1\r\n": Conflict})
	redisSwapped = oneOf(map[string]Outcome{":1\r\n": Stored, ":0\r\n": Conflict})
)

func (redis) Get(key []byte) Request { return redisCommand(redisValue, []byte("GET"), key) }

func redisValue(reply []byte) Reply {
	switch value := resp.Value(reply); {
	case value.IsNull():
		return Reply{Outcome: Absent}
	case len(reply) == 0 || reply[0] != '$':
		return unexpected(reply)
	default:
		return Reply{Outcome: Found, Item: Item{Value: value.Bytes()}}
	}
}

// putIfScript deletes first, since Redis lets a script that has begun to write go
// on when memory is full.
const putIfScript = `if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], unpack(ARGV, 2))
return 1`

func (redis) PutIf(key []byte, old Item, value []byte, ttl time.Duration) Request {
	if ttl == Forever {
		return redisScript(redisSwapped, putIfScript, key, old.Value, value)
	}
	return redisScript(redisSwapped, putIfScript, key, old.Value, value, []byte("PX"), decimal(ttl.Milliseconds()))
}

func (redis) AddNumber(key []byte, number uint32, ttl time.Duration) Request {
	return redisCommand(redisAdded, []byte("SET"), key, decimal(int64(number)), []byte("NX"), []byte("PX"), decimal(ttl.Milliseconds()))
}

func (redis) GetNumber(key []byte) Request { return redisCommand(redisNumber, []byte("GET"), key) }

func redisNumber(reply []byte) Reply {
	if number, ok := resp.Value(reply).Number(); ok {
		return Reply{Outcome: Found, Item: Item{Flags: uint32(number)}}
	}
	if resp.Value(reply).IsNull() {
		return Reply{Outcome: Absent}
	}
	return unexpected(reply)
}

func (redis) TTL(key []byte) Request { return redisCommand(redisTTL, []byte("PTTL"), key) }

func redisTTL(reply []byte) Reply {
	switch millis, ok := resp.Value(reply).Number(); {
	case !ok:
		return unexpected(reply)
	case millis == -2:
		return Reply{Outcome: Absent}
	default:
		return Reply{Outcome: Found}.withTTL(millis, time.Millisecond)
	}
}

func (redis) Delete(key []byte) Request { return redisCommand(deleted, []byte("DEL"), key) }

func (redis) Purge(keys []string) []Request {
	return []Request{{Wire: resp.AppendCommand(nil, append([]string{"UNLINK"}, keys...)...), decode: deleted}}
}

func (redis) Flush() Request { return redisCommand(deleted, []byte("FLUSHDB"), []byte("ASYNC")) }

func (redis) ShortenTTL(op *stage.Op, by protocol.Cut) []byte {
	return resp.ShortenTTL(op.Parsed(), by)
}

func (redis) Divert(env stage.Env, op *stage.Op, name func([]byte) []byte, limit time.Duration) (*stage.Op, func(stage.Result) stage.Result) {
	wire := resp.Rename(op.Parsed(), name)
	if wire == nil {
		return nil, nil
	}
	renamed := env.Derive(op, wire)
	if !op.Command.Is(protocol.Write) {
		return renamed, func(result stage.Result) stage.Result { return result }
	}
	capped := resp.CapTTL(renamed.Parsed(), limit)
	return &stage.Op{Route: op.Route, Client: op.Client, Command: capped.Command, Keys: capped.Keys, Wire: capped.Wire, Prelude: capped.Prelude}, uncap
}

const standInRefused = "-ERR the key's server is out of service, and its stand-in refused the write: it may be full or read-only, or not allow EVAL\r\n"

// uncap hides the transaction, which the client did not begin.
func uncap(result stage.Result) stage.Result {
	switch {
	case result.Err != nil:
	case !result.Failed:
		result.Reply, result.Failed = resp.CappedReply(result.Reply)
	case bytes.HasPrefix(result.Reply, []byte("-EXECABORT")):
		result.Reply = []byte(standInRefused)
	}
	return result
}
