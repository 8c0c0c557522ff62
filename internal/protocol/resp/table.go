package resp

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

const (
	read       protocol.Traits = 0
	write                      = protocol.Write
	lookup                     = protocol.Lookup
	repeatable                 = protocol.Repeatable
	gets                       = lookup | repeatable | protocol.Get
	sets                       = write | protocol.Set
	deletes                    = write | protocol.Delete
	fields                     = repeatable | protocol.HashFields
	keepsNames                 = protocol.KeepsNames
)

// Why a command is refused.
const (
	sharesConnection = "it concerns a server connection, which clients share"
	spansPool        = "it concerns every server in the pool"
	administers      = "it could harm or expose a shared server; send it to the server itself"
	crossesDatabases = "each database has its own hot-key copies and moves, so no command may span two"
	leavesPool       = "it moves keys out of the proxy's reach"
)

// commands is all that the proxy knows of Redis and Valkey by itself. A command that
// is missing here reaches a server only if that can describe it: see described.go.
var commands = slices.Concat(
	keyCommands,
	moduleCommands,
	localCommands,
	specialCommands,
	refused(sharesConnection, "monitor wait waitaof"),
	refused(spansPool, "clusterscan ts.mget ts.mrange ts.mrevrange ts.queryindex"),
	refused(leavesPool, "migrate"),
	refused(crossesDatabases, "move swapdb"),
	// Some versions of the search module pass an index off as a key.
	refused(spansPool, `ft.aggregate ft.aliasadd ft.aliasdel ft.aliasupdate ft.alter ft.create ft.cursor ft.dictadd ft.dictdel ft.dictdump
ft.drop ft.dropindex ft.explain ft.explaincli ft.hybrid ft.info ft.profile ft.search ft.spellcheck ft.syndump ft.synupdate ft.tagvals
ft.add ft.del ft.get ft.mget`),
	refused(administers, `acl bgrewriteaof bgsave commandlog debug failover hotkeys lastsave latency
lolwut module pfdebug pfselftest psync replconf replicaof restore-asking save shutdown
slaveof slowlog sync trimslots`),
)

var localCommands = []command{
	local("ping", -1, ping).as(verb.Ping),
	local("echo", 2, echo).as(verb.Echo),
	local("quit", -1, quit),
	local("post", -1, dropHTTP),
	local("host:", -1, dropHTTP),

	// Every server is a primary, so both modes are the same.
	local("readonly", 1, agree),
	local("readwrite", 1, agree),
}

// keyCommands go to the server that owns their keys. Where versions differ in
// arity, a row has the most lenient, and an older server refuses the rest.
var keyCommands = []command{
	// Strings and bitmaps
	routed("get", 2, oneKey, gets),
	routed("getdel", 2, oneKey, deletes|lookup),
	routed("getex", -2, oneKey, write|lookup),
	routed("getset", 3, oneKey, sets),
	routed("set", -3, oneKey, sets).cacheTTL(optionFrom(3, 0)),
	routed("setex", 4, oneKey, sets).cacheTTL(psetexIn(time.Second)),
	routed("psetex", 4, oneKey, sets).cacheTTL(psetexIn(time.Millisecond)),
	routed("setnx", 3, oneKey, sets),
	routed("mget", -2, allKeys, gets).splitBy(protocol.SplitItems),
	// Not a Set, or a stage would claim it, and it would go key by key. It stores no
	// TTL, so a Delete must follow.
	routed("mset", -3, groupsOf(2), write).splitBy(protocol.SplitStatus),
	routed("msetnx", -3, groupsOf(2), write),
	routed("msetex", -4, countedPairs, sets).cacheTTL(optionFrom(2, 2)),
	routed("append", 3, oneKey, write),
	routed("incr", 2, oneKey, write),
	routed("incrby", 3, oneKey, write),
	routed("incrbyfloat", 3, oneKey, write),
	routed("increx", -2, oneKey, write),
	routed("decr", 2, oneKey, write),
	routed("decrby", 3, oneKey, write),
	routed("strlen", 2, oneKey, repeatable),
	routed("getrange", 4, oneKey, repeatable),
	routed("substr", 4, oneKey, repeatable),
	routed("setrange", 4, oneKey, write),
	routed("lcs", -3, twoKeys, read),
	routed("digest", 2, oneKey, repeatable),
	routed("delex", -2, oneKey, write),
	routed("delifeq", 3, oneKey, write),
	routed("getbit", 3, oneKey, repeatable),
	routed("setbit", 4, oneKey, write),
	routed("bitcount", -2, oneKey, repeatable),
	routed("bitpos", -3, oneKey, repeatable),
	routed("bitfield", -2, oneKey, write),
	routed("bitfield_ro", -2, oneKey, repeatable),
	routed("bitop", -4, allButFirst, write),

	// Keys of any type
	routed("del", -2, allKeys, deletes).splitBy(protocol.SplitCount),
	routed("unlink", -2, allKeys, deletes).splitBy(protocol.SplitCount),
	routed("exists", -2, allKeys, read).splitBy(protocol.SplitCount),
	routed("touch", -2, allKeys, read).splitBy(protocol.SplitCount),
	routed("type", 2, oneKey, read),
	routed("expire", -3, oneKey, write),
	routed("pexpire", -3, oneKey, write),
	routed("expireat", -3, oneKey, write),
	routed("pexpireat", -3, oneKey, write),
	routed("persist", 2, oneKey, write),
	routed("ttl", 2, oneKey, read),
	routed("pttl", 2, oneKey, read),
	routed("expiretime", 2, oneKey, read),
	routed("pexpiretime", 2, oneKey, read),
	routed("rename", 3, twoKeys, write),
	routed("renamenx", 3, twoKeys, write),
	routed("copy", -3, copyKeys, write).as(verb.Copy),
	routed("dump", 2, oneKey, read),
	routed("restore", -4, oneKey, write),
	routed("sort", -2, sortKeys, write),
	routed("sort_ro", -2, sortKeys, read),
	container("object",
		routed("object|encoding", 3, secondArg, read),
		routed("object|freq", 3, secondArg, read),
		routed("object|idletime", 3, secondArg, read),
		routed("object|refcount", 3, secondArg, read),
		routed("object|help", 2, noKeys, read),
	),
	container("memory", append(
		refused(administers, "memory|doctor memory|malloc-stats memory|purge memory|stats"),
		routed("memory|usage", -3, secondArg, read),
		routed("memory|help", 2, noKeys, read),
	)...),

	// Hashes
	routed("hget", 3, oneKey, lookup|fields),
	routed("hmget", -3, oneKey, fields),
	routed("hgetall", 2, oneKey, fields),
	routed("hkeys", 2, oneKey, fields),
	routed("hvals", 2, oneKey, fields),
	routed("hlen", 2, oneKey, fields),
	routed("hexists", 3, oneKey, fields),
	routed("hstrlen", 3, oneKey, fields),
	routed("hrandfield", -2, oneKey, read),
	routed("hscan", -3, oneKey, read),
	routed("hset", -4, oneKey, write),
	routed("hmset", -4, oneKey, write),
	routed("hsetnx", 4, oneKey, write),
	routed("hdel", -3, oneKey, write),
	routed("hincrby", 4, oneKey, write),
	routed("hincrbyfloat", 4, oneKey, write),
	routed("hgetdel", -5, oneKey, write),
	routed("hgetex", -5, oneKey, write),
	routed("hsetex", -6, oneKey, write).cacheTTL(optionFrom(2, 0)),
	routed("hexpire", -6, oneKey, write),
	routed("hpexpire", -6, oneKey, write),
	routed("hexpireat", -6, oneKey, write),
	routed("hpexpireat", -6, oneKey, write),
	routed("hpersist", -5, oneKey, write),
	routed("httl", -5, oneKey, read),
	routed("hpttl", -5, oneKey, read),
	routed("hexpiretime", -5, oneKey, read),
	routed("hpexpiretime", -5, oneKey, read),

	// Lists
	routed("lindex", 3, oneKey, lookup|repeatable),
	routed("llen", 2, oneKey, repeatable),
	routed("lpos", -3, oneKey, repeatable),
	routed("lrange", 4, oneKey, repeatable),
	routed("lpush", -3, oneKey, write),
	routed("lpushx", -3, oneKey, write),
	routed("rpush", -3, oneKey, write),
	routed("rpushx", -3, oneKey, write),
	routed("lpop", -2, oneKey, write),
	routed("rpop", -2, oneKey, write),
	routed("linsert", 5, oneKey, write),
	routed("lrem", 4, oneKey, write),
	routed("lset", 4, oneKey, write),
	routed("ltrim", 4, oneKey, write),
	routed("lmove", 5, twoKeys, write),
	routed("rpoplpush", 3, twoKeys, write),
	routed("lmpop", -4, countedAt(1), write|keepsNames),

	// Arrays
	routed("arget", 3, oneKey, read),
	routed("armget", -3, oneKey, read),
	routed("argetrange", 4, oneKey, read),
	routed("arlen", 2, oneKey, read),
	routed("arcount", 2, oneKey, read),
	routed("arnext", 2, oneKey, read),
	routed("arinfo", -2, oneKey, read),
	routed("arlastitems", -3, oneKey, read),
	routed("arscan", -4, oneKey, read),
	routed("argrep", -6, oneKey, read),
	routed("arop", -5, oneKey, read),
	routed("arset", -4, oneKey, write),
	routed("armset", -4, oneKey, write),
	routed("arinsert", -3, oneKey, write),
	routed("arring", -4, oneKey, write),
	routed("arseek", 3, oneKey, write),
	routed("ardel", -3, oneKey, write),
	routed("ardelrange", -4, oneKey, write),

	// Sets
	routed("scard", 2, oneKey, repeatable),
	routed("sismember", 3, oneKey, repeatable),
	routed("smismember", -3, oneKey, repeatable),
	routed("smembers", 2, oneKey, repeatable),
	routed("srandmember", -2, oneKey, read),
	routed("sscan", -3, oneKey, read),
	routed("sadd", -3, oneKey, write),
	routed("srem", -3, oneKey, write),
	routed("spop", -2, oneKey, write),
	routed("smove", 4, twoKeys, write),
	routed("sdiff", -2, allKeys, read),
	routed("sinter", -2, allKeys, read),
	routed("sunion", -2, allKeys, read),
	routed("sintercard", -3, countedAt(1), read),
	routed("sdiffstore", -3, allKeys, write),
	routed("sinterstore", -3, allKeys, write),
	routed("sunionstore", -3, allKeys, write),

	// Sorted sets
	routed("zscore", 3, oneKey, lookup|repeatable),
	routed("zmscore", -3, oneKey, repeatable),
	routed("zcard", 2, oneKey, repeatable),
	routed("zcount", 4, oneKey, repeatable),
	routed("zlexcount", 4, oneKey, repeatable),
	routed("zrank", -3, oneKey, repeatable),
	routed("zrevrank", -3, oneKey, repeatable),
	routed("zrange", -4, oneKey, repeatable),
	routed("zrevrange", -4, oneKey, repeatable),
	routed("zrangebylex", -4, oneKey, repeatable),
	routed("zrevrangebylex", -4, oneKey, repeatable),
	routed("zrangebyscore", -4, oneKey, repeatable),
	routed("zrevrangebyscore", -4, oneKey, repeatable),
	routed("zrandmember", -2, oneKey, read),
	routed("zscan", -3, oneKey, read),
	routed("zadd", -4, oneKey, write),
	routed("zincrby", 4, oneKey, write),
	routed("zrem", -3, oneKey, write),
	routed("zremrangebylex", 4, oneKey, write),
	routed("zremrangebyrank", 4, oneKey, write),
	routed("zremrangebyscore", 4, oneKey, write),
	routed("zpopmax", -2, oneKey, write),
	routed("zpopmin", -2, oneKey, write),
	routed("zmpop", -4, countedAt(1), write|keepsNames),
	routed("zrangestore", -5, twoKeys, write),
	routed("zdiff", -3, countedAt(1), read),
	routed("zinter", -3, countedAt(1), read),
	routed("zunion", -3, countedAt(1), read),
	routed("zintercard", -3, countedAt(1), read),
	routed("zdiffstore", -4, destinationAndCounted, write),
	routed("zinterstore", -4, destinationAndCounted, write),
	routed("zunionstore", -4, destinationAndCounted, write),

	// HyperLogLogs
	routed("pfadd", -2, oneKey, write),
	routed("pfcount", -2, allKeys, read),
	routed("pfmerge", -2, allKeys, write),

	// Geospatial indexes
	routed("geoadd", -5, oneKey, write),
	routed("geodist", -4, oneKey, read),
	routed("geohash", -2, oneKey, read),
	routed("geopos", -2, oneKey, read),
	routed("geosearch", -7, oneKey, read),
	routed("geosearchstore", -8, twoKeys, write),
	routed("georadius", -6, storeOptionFrom(6), write),
	routed("georadius_ro", -6, oneKey, read),
	routed("georadiusbymember", -5, storeOptionFrom(5), write),
	routed("georadiusbymember_ro", -5, oneKey, read),

	// Streams
	routed("xlen", 2, oneKey, read),
	routed("xrange", -4, oneKey, read),
	routed("xrevrange", -4, oneKey, read),
	routed("xpending", -3, oneKey, read),
	routed("xread", -4, streamKeys, keepsNames).as(verb.ReadStreams),
	routed("xreadgroup", -7, streamKeys, write|keepsNames).as(verb.ReadStreams),
	routed("xadd", -5, oneKey, write),
	routed("xdel", -3, oneKey, write),
	routed("xdelex", -5, oneKey, write),
	routed("xtrim", -4, oneKey, write),
	routed("xsetid", -3, oneKey, write),
	routed("xcfgset", -2, oneKey, write),
	routed("xack", -4, oneKey, write),
	routed("xackdel", -6, oneKey, write),
	routed("xnack", -7, oneKey, write),
	routed("xidmprecord", 5, oneKey, write),
	routed("xclaim", -6, oneKey, write),
	routed("xautoclaim", -6, oneKey, write),
	container("xgroup",
		routed("xgroup|create", -5, secondArg, write),
		routed("xgroup|createconsumer", 5, secondArg, write),
		routed("xgroup|delconsumer", 5, secondArg, write),
		routed("xgroup|destroy", 4, secondArg, write),
		routed("xgroup|setid", -5, secondArg, write),
		routed("xgroup|help", 2, noKeys, read),
	),
	container("xinfo",
		routed("xinfo|consumers", 4, secondArg, read),
		routed("xinfo|groups", 3, secondArg, read),
		routed("xinfo|stream", -3, secondArg, read),
		routed("xinfo|help", 2, noKeys, read),
	),
}
