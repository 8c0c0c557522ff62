package failover

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// capScript shortens the life of its keys to the given milliseconds.
const capScript = `for _, key in ipairs(KEYS) do
  local ttl = redis.call('PTTL', key)
  if ttl == -1 or ttl > tonumber(ARGV[1]) then redis.call('PEXPIRE', key, ARGV[1]) end
end
return 0`

// forwardRedis follows a write with the cap on its keys' lives, in the same
// pipeline. That covers every way to set, lengthen or remove an expiry.
func (d *detour) forwardRedis(server stage.Server, op *stage.Op, done stage.Done) {
	if !op.Command.Is(protocol.Write) {
		server.Forward(op, done)
		return
	}
	var outcome stage.Result
	pending := 2
	heard := func(result stage.Result, wanted bool) {
		if wanted && outcome.Err == nil && !outcome.Failed {
			outcome = result
			outcome.Reply = bytes.Clone(result.Reply)
		}
		if pending--; pending == 0 {
			done(outcome)
		}
	}
	server.Forward(op, func(result stage.Result) { heard(result, true) })
	head := [][]byte{[]byte("EVAL"), []byte(capScript), strconv.AppendInt(nil, int64(len(op.Keys)), 10)}
	wire := resp.AppendCommand(nil, append(append(head, op.Keys...), strconv.AppendInt(nil, d.pool.Failover.TTL.Milliseconds(), 10))...)
	server.Forward(d.env.Derive(op, wire), func(result stage.Result) { heard(result, result.Err != nil || result.Failed) })
}

// forwardMemcached puts the client's key back where the reply echoes it. An op
// has one key, though it may repeat it.
func forwardMemcached(server stage.Server, op, renamed *stage.Op, done stage.Done) {
	server.Forward(renamed, func(result stage.Result) {
		if result.Err == nil && !result.Failed {
			result.Reply = restoreKey(result.Reply, renamed, echoedKey(op))
		}
		done(result)
	})
}

// echoedKey is op's key as a reply spells it.
func echoedKey(op *stage.Op) []byte {
	switch {
	case op.Command.Shape != protocol.Meta:
		return op.Keys[0]
	case op.Command.Name != "me" && memcache.FindFlag(memcache.MetaFlags(op.Args), 'b') >= 0:
		return slices.Concat(op.Args[1], []byte(" b"))
	}
	return op.Args[1]
}

func restoreKey(reply []byte, renamed *stage.Op, key []byte) []byte {
	sizes := []int{bytes.IndexByte(reply, '\n')} // the parts that name the key at their first chance
	if renamed.Command.Shape == protocol.NamedItems {
		exchange := protocol.Exchange{Shape: protocol.NamedItems}
		for _, name := range renamed.Keys {
			exchange.AddKey(name)
		}
		_, _, _ = new(memcache.Codec).Scan(&exchange, reply) // the pool has checked it
		sizes = exchange.Sizes
	}
	var restored []byte
	for _, size := range sizes {
		restored = append(restored, bytes.Replace(reply[:size], renamed.Keys[0], key, 1)...)
		reply = reply[size:]
	}
	return append(restored, reply...)
}
