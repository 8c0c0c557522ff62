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

// What EXEC puts around the write's own reply.
const (
	execHead = "*2\r\n"
	execTail = ":0\r\n"
)

const standInRefused = "-ERR the key's server is out of service, and its stand-in refused the write: it may be full or read-only, or not allow EVAL\r\n"

// forwardRedis runs a write and the cap on its keys' lives as one transaction.
// That covers every way to set, lengthen or remove an expiry, and a connection
// that breaks leaves both or neither.
func (d *detour) forwardRedis(server stage.Server, op *stage.Op, done stage.Done) {
	if !op.Command.Is(protocol.Write) {
		server.Forward(op, done)
		return
	}
	head := [][]byte{[]byte("EVAL"), []byte(capScript), strconv.AppendInt(nil, int64(len(op.Keys)), 10)}
	ttl := strconv.AppendInt(nil, d.pool.Failover.TTL.Milliseconds(), 10)
	wire := append(resp.AppendCommand(nil, "MULTI"), op.Wire...)
	wire = resp.AppendCommand(wire, append(append(head, op.Keys...), ttl)...)
	transaction := &stage.Op{Route: op.Route, Client: op.Client, Command: cappedWrite, Keys: op.Keys, Wire: resp.AppendCommand(wire, "EXEC"), Prelude: 3}
	server.Forward(transaction, func(result stage.Result) {
		switch {
		case result.Err != nil:
		case !result.Failed:
			result = unwrap(result.Reply)
		case bytes.HasPrefix(result.Reply, []byte("-EXECABORT")): // the client began no transaction
			result.Reply = []byte(standInRefused)
		}
		done(result)
	})
}

var cappedWrite = &protocol.Command{Name: "exec", Shape: protocol.Single}

// unwrap returns the write's part of EXEC's reply or, if the cap failed, the cap's.
func unwrap(reply []byte) stage.Result {
	var write protocol.Exchange
	reply = bytes.TrimPrefix(reply, []byte(execHead))
	end, _, _ := resp.NewCodec(protocol.Limits{}).Scan(&write, reply) // the pool has checked it
	if string(reply[end:]) != execTail && !write.Failed {
		return stage.Result{Reply: reply[end:], Failed: true}
	}
	return stage.Result{Reply: reply[:end], Failed: write.Failed}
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
