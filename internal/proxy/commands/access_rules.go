package commands

import (
	"bytes"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	keyForbidden     = "NOPERM No permissions to access a key"
	channelForbidden = "NOPERM No permissions to access a channel"
)

// A scope is what a command can reach, which decides if a confined user may run it.
type scope uint8

const (
	anyKey        scope = iota // never
	ownConnection              // always
	filteredReply              // outside a transaction; inside one, all but TIME are refused to every user anyway
	namedKeys
	oneChannel
	namedChannels
	channelPatterns
	trackedKeys
)

// A rule says what a restricted user may do with a special command. The zero
// rule allows nothing, so a new command is refused until it is listed.
type rule struct {
	scope    scope
	readOnly bool
}

var rules = func() map[string]rule {
	byName := map[string]rule{}
	for r, names := range map[rule]string{
		{ownConnection, true}: "multi exec discard unwatch unsubscribe punsubscribe sunsubscribe",
		{filteredReply, true}: `hello time role command config|get info scan keys client|id client|info client|getname
			client|setname client|setinfo client|caching client|trackinginfo client|getredir`,
		{trackedKeys, true}:     "client|tracking",
		{namedKeys, true}:       "watch xread",
		{namedKeys, false}:      "xreadgroup blpop brpop brpoplpush blmove blmpop bzpopmin bzpopmax bzmpop",
		{oneChannel, false}:     "publish spublish",
		{namedChannels, true}:   "subscribe ssubscribe pubsub|numsub pubsub|shardnumsub",
		{channelPatterns, true}: "psubscribe",
		// A script can use keys that it does not declare. The server keeps a
		// read-only one from writing.
		{anyKey, true}: `eval_ro evalsha_ro fcall_ro script|load script|exists function|list function|dump
			dbsize randomkey pubsub|channels pubsub|shardchannels pubsub|numpat`,
	} {
		for name := range strings.FieldsSeq(names) {
			byName[name] = r
		}
	}
	return byName
}()

// objection returns why a restricted user may not make a request, or "".
func (a *access) objection(req *protocol.Request, inTransaction bool) string {
	var r rule
	switch req.Action {
	case protocol.Forward:
		r = rule{namedKeys, !req.Command.Is(protocol.Write)}
	case protocol.Special:
		r = rules[req.Command.Name]
	default:
		return "" // the parser's own answer, which concerns no key
	}
	if a.account.ReadOnly && !r.readOnly || a.confined() && (r.scope == anyKey || r.scope == filteredReply && inTransaction) {
		return "NOPERM User " + a.account.Name + " has no permissions to run the '" + req.Command.Name + "' command"
	}
	if !a.confined() {
		return ""
	}
	switch args := req.Args[1+strings.Count(req.Command.Name, "|"):]; {
	// A request too malformed to show its keys might show some to a server.
	case r.scope == namedKeys && (len(req.Keys) == 0 || !every(req.Keys, a.mayTouch)),
		r.scope == trackedKeys && !a.mayTrack(args[1:]):
		return keyForbidden
	case r.scope == oneChannel && !a.ownsChannel(args[0]),
		r.scope == namedChannels && !every(args, a.ownsChannel),
		r.scope == channelPatterns && !every(args, a.ownsPattern):
		return channelForbidden
	}
	return ""
}

func every(words [][]byte, allowed func([]byte) bool) bool {
	for _, word := range words {
		if !allowed(word) {
			return false
		}
	}
	return true
}

// ownsChannel applies the key prefixes to channels. The server's own, such as
// __keyevent@0__:set, tell of every key and so belong to no confined user.
func (a *access) ownsChannel(channel []byte) bool {
	return a.mayTouch(channel) && !bytes.HasPrefix(channel, []byte("__"))
}

// ownsPattern goes by the text before the first wildcard, which every match
// starts with.
func (a *access) ownsPattern(pattern []byte) bool {
	if wildcard := bytes.IndexAny(pattern, `*?[\`); wildcard >= 0 {
		pattern = pattern[:wildcard]
	}
	return a.ownsChannel(pattern) && string(pattern) != "_"
}

// mayTrack lets CLIENT TRACKING broadcast only under the user's own prefixes.
func (a *access) mayTrack(options [][]byte) bool {
	broadcast, prefixed := false, false
	for i := 0; i < len(options); i++ {
		switch strings.ToLower(string(options[i])) {
		case "optin", "optout", "noloop":
		case "bcast":
			broadcast = true
		case "redirect":
			i++
		case "prefix":
			if i++; i == len(options) || !a.mayTouch(options[i]) {
				return false
			}
			prefixed = true
		default:
			return false
		}
	}
	return prefixed || !broadcast
}
