package failover

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// divertedName is the same on every proxy of a fleet, whatever its release. As a
// digest it fits memcached's limit however long the key is.
func (d *detour) divertedName(key []byte) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%x %x %x", d.scope, d.generation, key))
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
	return resp.AppendCommand(nil, args...)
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
	if exptime > memcache.MaxRelativeExptime {
		life -= time.Now().Unix()
	}
	if exptime == 0 || life > limit {
		exptime = limit
	}
	return strconv.AppendInt(dst, exptime, 10)
}
