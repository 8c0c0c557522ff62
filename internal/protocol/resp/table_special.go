package resp

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// specialCommands need the connection's state or several servers, so package
// commands serves them.
var specialCommands = slices.Concat(identityCommands, transactionCommands, scriptCommands, blockingCommands, pubSubCommands, poolCommands)

var identityCommands = []command{
	special("auth", -2),
	special("hello", -1),
	special("reset", 1),
	special("info", -1),
	special("time", 1),
	special("role", 1),
	special("command", -1),
	container("config", append(
		refused(administers, "config|help config|resetstat config|rewrite config|set"),
		special("config|get", -3),
	)...),
	container("client", append(
		refused(administers, "client|import-source client|kill client|list client|no-evict client|no-touch client|pause client|reply client|unblock client|unpause client|help"),
		local("client|capa", -3, agree), // a client says what it could take, such as redirects
		special("client|id", 2),
		special("client|info", 2),
		special("client|getname", 2),
		special("client|setname", 3),
		special("client|setinfo", 4),
		special("client|tracking", -3),
		special("client|caching", 3),
		special("client|trackinginfo", 2),
		special("client|getredir", 2),
	)...),
}

var transactionCommands = []command{
	special("multi", 1),
	special("exec", 1),
	special("discard", 1),
	special("unwatch", 1),
	keyed("watch", -2, allKeys, keepsNames),
}

var scriptCommands = []command{
	keyed("eval", -3, countedAt(2), write|protocol.Script|keepsNames),
	keyed("evalsha", -3, countedAt(2), write|protocol.Script|keepsNames),
	keyed("fcall", -3, countedAt(2), write|protocol.Script|keepsNames),
	keyed("eval_ro", -3, countedAt(2), keepsNames),
	keyed("evalsha_ro", -3, countedAt(2), keepsNames),
	keyed("fcall_ro", -3, countedAt(2), keepsNames),
	container("script", append(
		refused(administers, "script|debug script|help script|kill script|show"),
		special("script|load", 3),
		special("script|exists", -3),
		special("script|flush", -2),
	)...),
	container("function", append(
		refused(administers, "function|help function|kill function|stats"),
		special("function|load", -3),
		special("function|delete", 3),
		special("function|flush", -2),
		special("function|list", -2),
		special("function|dump", 2),
		special("function|restore", -3),
	)...),
}

// XREAD and XREADGROUP join these when they have BLOCK.
var blockingCommands = []command{
	keyed("blpop", -3, allButLast, write|keepsNames),
	keyed("brpop", -3, allButLast, write|keepsNames),
	keyed("brpoplpush", 4, twoKeys, write|keepsNames),
	keyed("blmove", 6, twoKeys, write|keepsNames),
	keyed("blmpop", -5, countedAt(2), write|keepsNames),
	keyed("bzpopmin", -3, allButLast, write|keepsNames),
	keyed("bzpopmax", -3, allButLast, write|keepsNames),
	keyed("bzmpop", -5, countedAt(2), write|keepsNames),
}

var pubSubCommands = []command{
	special("publish", 3),
	special("spublish", 3),
	special("subscribe", -2),
	special("psubscribe", -2),
	special("ssubscribe", -2),
	special("unsubscribe", -1),
	special("punsubscribe", -1),
	special("sunsubscribe", -1),
	container("pubsub", append(
		refused(administers, "pubsub|help"),
		special("pubsub|channels", -2),
		special("pubsub|shardchannels", -2),
		special("pubsub|numsub", -2),
		special("pubsub|shardnumsub", -2),
		special("pubsub|numpat", 2),
	)...),
}

var poolCommands = []command{
	special("scan", -2),
	special("dbsize", 1),
	special("randomkey", 1),
	special("keys", 2),
	special("flushdb", -1),
	special("flushall", -1),
}
