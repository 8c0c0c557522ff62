package failover

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxRelativeExptime is the most seconds that memcached does not read as a date.
const maxRelativeExptime = 30 * 24 * 60 * 60

// capScript shortens the life of its keys to the given milliseconds.
const capScript = `for _, key in ipairs(KEYS) do
  local ttl = redis.call('PTTL', key)
  if ttl == -1 or ttl > tonumber(ARGV[1]) then redis.call('PEXPIRE', key, ARGV[1]) end
end
return 0`

// divertedName is the same on every proxy of a fleet, whatever its release. As a
// digest it fits memcached's limit however long the key is.
func (d *detour) divertedName(key []byte) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%x %x %x", d.pool.Name, d.generation, key))
	return fmt.Appendf(nil, "%sdiverted:%x", protocol.ReservedPrefix, digest[:16])
}

// rename returns op's request for a stand-in, or nil if there is no safe one.
func (d *detour) rename(op *stage.Op) []byte {
	if op.Command.Shape == protocol.Meta {
		return metaRequest(op, d.divertedName(op.Keys[0]), int64(d.pool.Failover.TTL/time.Second))
	}
	args := slices.Clone(op.Args)
	at := 0
	for _, key := range op.Keys {
		// A value may equal a key, so a key is found by its place in memory.
		isKey := func(arg []byte) bool { return len(arg) > 0 && len(key) > 0 && &arg[0] == &key[0] }
		offset := slices.IndexFunc(op.Args[at:], isKey)
		if offset < 0 {
			return nil
		}
		at += offset
		args[at] = d.divertedName(key)
	}
	if d.pool.Protocol == protocol.Redis {
		return redisRequest(op.Command, args)
	}
	return memcachedRequest(op, args, int64(d.pool.Failover.TTL/time.Second))
}

// undivertable is an error reply rather than a failure, since the server that it
// stands for would otherwise seem to be missing the key.
func undivertable(op *stage.Op) []byte {
	message := fmt.Sprintf("server %q is out of service, and this %s cannot run on a stand-in", op.Pool.Servers[op.Owner].Name, op.Command.Name)
	if op.Pool.Protocol == protocol.Redis {
		return resp.NewCodec(protocol.Limits{}).AppendError(nil, protocol.ServerError, message)
	}
	return new(memcache.Codec).AppendError(nil, protocol.ServerError, message)
}

func redisRequest(command *protocol.Command, args [][]byte) []byte {
	switch command.Name {
	case "eval", "evalsha", "fcall", "eval_ro", "evalsha_ro", "fcall_ro", // may use a key's name as data
		"lmpop", "zmpop", "xread", "xreadgroup", "ts.info", // answer with it
		"ts.createrule",                                                                      // stores it
		"blmove", "blmpop", "blpop", "brpop", "brpoplpush", "bzmpop", "bzpopmax", "bzpopmin", // outlast a plan
		"exec", "watch": // span several commands
		return nil
	}
	return respCommand(args)
}

func respCommand(args [][]byte) []byte {
	wire := redcon.AppendArray(nil, len(args))
	for _, arg := range args {
		wire = redcon.AppendBulk(wire, arg)
	}
	return wire
}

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
	wire := respCommand(append(append(head, op.Keys...), strconv.AppendInt(nil, d.pool.Failover.TTL.Milliseconds(), 10)))
	server.Forward(d.env.Derive(op, wire), func(result stage.Result) { heard(result, result.Err != nil || result.Failed) })
}

// memcachedRequest caps every expiry time in args at limit seconds.
func memcachedRequest(op *stage.Op, args [][]byte, limit int64) []byte {
	switch op.Command.Name {
	case "get", "gets", "delete", "incr", "decr":
	case "set", "add", "replace", "append", "prepend", "cas":
		args[3] = capExptime(nil, args[3], limit)
	case "touch":
		args[2] = capExptime(nil, args[2], limit)
	case "gat", "gats":
		args[1] = capExptime(nil, args[1], limit)
	default:
		return nil
	}
	return memcache.Reword(op.Wire, args)
}

// metaRequest is memcachedRequest for a meta command. name needs no base64.
func metaRequest(op *stage.Op, name []byte, limit int64) []byte {
	flags := memcache.MetaFlags(op.Args)
	args := slices.Clone(op.Args[:len(op.Args)-len(flags)])
	args[1] = name
	for _, flag := range flags {
		switch flag[0] {
		case 'b':
		case 'N', 'T':
			args = append(args, capExptime([]byte{flag[0]}, flag[1:], limit))
		default:
			args = append(args, flag)
		}
	}
	stores := op.Command.Name == "ms" || op.Command.Name == "md" && memcache.FindFlag(flags, 'x') >= 0
	if stores && memcache.FindFlag(flags, 'T') < 0 {
		args = append(args, strconv.AppendInt([]byte("T"), limit, 10))
	}
	return memcache.Reword(op.Wire, args)
}

func capExptime(dst, word []byte, limit int64) []byte {
	exptime, _ := strconv.ParseInt(string(word), 10, 64) // the parser has checked it
	life := exptime
	if exptime > maxRelativeExptime {
		life -= time.Now().Unix()
	}
	if exptime == 0 || life > limit {
		exptime = limit
	}
	return strconv.AppendInt(dst, exptime, 10)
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
