package resp

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// specialCommands need the connection's state or several servers, so the proxy has
// a handler for the verb of each.
var specialCommands = slices.Concat(identityCommands, transactionCommands, scriptCommands, blockingCommands, pubSubCommands, poolCommands)

var identityCommands = []command{
	special("auth", -2, verb.Auth),
	special("hello", -1, verb.Hello),
	special("reset", 1, verb.Reset),
	keyed("select", 2, verb.Select, keySpec{find: checkSelect}, read),
	special("info", -1, verb.Info),
	special("time", 1, verb.Time),
	special("role", 1, verb.Role),
	special("cluster", -2, verb.Cluster),
	special("asking", 1, verb.Asking),
	special("command", -1, verb.Command),
	container("config", append(
		refused(administers, "config|help config|resetstat config|rewrite config|set"),
		special("config|get", -3, verb.ConfigGet),
	)...),
	container("client", append(
		refused(administers, "client|import-source client|kill client|list client|no-evict client|no-touch client|pause client|reply client|unblock client|unpause client|help"),
		local("client|capa", -3, agree), // a client says what it could take, such as redirects
		special("client|id", 2, verb.ClientID),
		special("client|info", 2, verb.ClientInfo),
		special("client|getname", 2, verb.GetName),
		special("client|setname", 3, verb.SetName),
		special("client|setinfo", 4, verb.SetInfo),
		special("client|tracking", -3, verb.Tracking),
		special("client|caching", 3, verb.Caching),
		special("client|trackinginfo", 2, verb.TrackingInfo),
		special("client|getredir", 2, verb.GetRedir),
	)...),
}

// IsClientCommand reports whether a command, which may be nil, is one of CLIENT's.
func IsClientCommand(cmd *protocol.Command) bool {
	return cmd != nil && strings.HasPrefix(cmd.Name, "client|")
}

var transactionCommands = []command{
	special("multi", 1, verb.Multi),
	special("exec", 1, verb.Exec),
	special("discard", 1, verb.Discard),
	special("unwatch", 1, verb.Unwatch),
	keyed("watch", -2, verb.Watch, allKeys, keepsNames),
}

var scriptCommands = []command{
	keyed("eval", -3, verb.Eval, countedAt(2), write|protocol.Script|keepsNames),
	keyed("evalsha", -3, verb.EvalSHA, countedAt(2), write|protocol.Script|keepsNames),
	keyed("fcall", -3, verb.FCall, countedAt(2), write|protocol.Script|keepsNames),
	keyed("eval_ro", -3, verb.Eval, countedAt(2), keepsNames),
	keyed("evalsha_ro", -3, verb.EvalSHA, countedAt(2), keepsNames),
	keyed("fcall_ro", -3, verb.FCall, countedAt(2), keepsNames),
	container("script", append(
		refused(administers, "script|debug script|help script|kill script|show"),
		special("script|load", 3, verb.ScriptLoad),
		special("script|exists", -3, verb.ScriptExists),
		special("script|flush", -2, verb.ScriptFlush),
	)...),
	container("function", append(
		refused(administers, "function|help function|kill function|stats"),
		special("function|load", -3, verb.FunctionChange),
		special("function|delete", 3, verb.FunctionChange),
		special("function|flush", -2, verb.FunctionFlush),
		special("function|list", -2, verb.FunctionList),
		special("function|dump", 2, verb.FunctionList),
		special("function|restore", -3, verb.FunctionRestore),
	)...),
}

// XREAD and XREADGROUP join these when they have BLOCK.
var blockingCommands = []command{
	keyed("blpop", -3, verb.Pop, allButLast, write|keepsNames),
	keyed("brpop", -3, verb.Pop, allButLast, write|keepsNames),
	keyed("brpoplpush", 4, verb.Pop, twoKeys, write|keepsNames),
	keyed("blmove", 6, verb.Pop, twoKeys, write|keepsNames),
	keyed("blmpop", -5, verb.MultiPop, countedAt(2), write|keepsNames),
	keyed("bzpopmin", -3, verb.Pop, allButLast, write|keepsNames),
	keyed("bzpopmax", -3, verb.Pop, allButLast, write|keepsNames),
	keyed("bzmpop", -5, verb.MultiPop, countedAt(2), write|keepsNames),
}

// PopAtOnce returns, for a command that waits on several lists, the one that pops one
// of them without waiting. For any other it returns nil.
func PopAtOnce(cmd *protocol.Command) *protocol.Command {
	if cmd.Name != "blpop" && cmd.Name != "brpop" {
		return nil
	}
	return &lookUp([]byte(cmd.Name[1:])).Command
}

// TimeoutAt returns where in its Args a request that blocks has its timeout.
func TimeoutAt(req *protocol.Request) (at int) {
	last := len(req.Args) - 1
	switch req.Command.Verb {
	case verb.Pop:
		return last
	case verb.MultiPop:
		return 1
	}
	for i := 1; i <= last && !isOption(req.Args[i], "streams"); i++ {
		if isOption(req.Args[i], "group") {
			i += 2
		} else if isOption(req.Args[i], "block") {
			i++
			at = min(i, last)
		}
	}
	return at
}

var pubSubCommands = []command{
	special("publish", 3, verb.Publish),
	special("spublish", 3, verb.Publish),
	special("subscribe", -2, verb.Subscribe),
	special("psubscribe", -2, verb.PSubscribe),
	special("ssubscribe", -2, verb.SSubscribe),
	special("unsubscribe", -1, verb.Unsubscribe),
	special("punsubscribe", -1, verb.PUnsubscribe),
	special("sunsubscribe", -1, verb.SUnsubscribe),
	container("pubsub", append(
		refused(administers, "pubsub|help"),
		special("pubsub|channels", -2, verb.Channels),
		special("pubsub|shardchannels", -2, verb.Channels),
		special("pubsub|numsub", -2, verb.NumSub),
		special("pubsub|shardnumsub", -2, verb.NumSub),
		special("pubsub|numpat", 2, verb.NumPat),
	)...),
}

var poolCommands = []command{
	special("scan", -2, verb.Scan),
	special("dbsize", 1, verb.DBSize),
	special("randomkey", 1, verb.RandomKey),
	special("keys", 2, verb.Keys),
	special("flushdb", -1, verb.Flush),
	special("flushall", -1, verb.FlushAll),
}
