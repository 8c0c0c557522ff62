package rediscmd

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	keyForbidden     = "NOPERM No permissions to access a key"
	channelForbidden = "NOPERM No permissions to access a channel"
)

// access is who a connection is.
type access struct {
	anonymous bool         // must log in first
	account   *config.User // nil until then, and on a listener with no users
}

func (a *access) user() string {
	if a.account == nil {
		return defaultUser
	}
	return a.account.Name
}

// confined reports whether there are keys that the user may not use.
func (a *access) confined() bool { return a.account != nil && a.account.KeyPrefixes != nil }

func (a *access) restricted() bool { return a.confined() || a.account != nil && a.account.ReadOnly }

// A scope is what a command can reach, which decides if a confined user may run it.
type scope uint8

const (
	anyKey        scope = iota // never
	ownConnection              // always
	filteredReply              // outside a transaction; inside one, all but TIME are refused to every user anyway
	namedKeys
	oneChannel
	namedChannels
	countedChannels // named after a subcommand
	channelPatterns
	trackedKeys
)

// objection returns why the client may not make a request, or "".
func (a *access) objection(req *protocol.Request, h *handler, inTransaction bool) string {
	scope, reads := h.scope, h.when&readOnly != 0
	switch {
	case a.anonymous && h.when&beforeLogin == 0:
		return notLoggedIn
	case !a.restricted(), req.Action == protocol.Answer: // the parser's own answer concerns no key
		return ""
	case req.Action == protocol.Forward:
		scope, reads = namedKeys, true
	}
	if a.account.ReadOnly && (!reads || req.Command.Is(protocol.Write)) || a.confined() && (scope == anyKey || scope == filteredReply && inTransaction) {
		return "NOPERM User " + a.account.Name + " has no permissions to run the '" + req.Command.Name + "' command"
	}
	switch {
	case !a.confined():
	// A request too malformed to show its keys might show some to a server.
	case scope == namedKeys && (len(req.Keys) == 0 || !every(req.Keys, a.mayTouch)),
		scope == trackedKeys && !a.mayTrack(req.Args[3:]):
		return keyForbidden
	case scope == oneChannel && !a.ownsChannel(req.Args[1]),
		scope == namedChannels && !every(req.Args[1:], a.ownsChannel),
		scope == countedChannels && !every(req.Args[2:], a.ownsChannel),
		scope == channelPatterns && !every(req.Args[1:], a.ownsPattern):
		return channelForbidden
	}
	return ""
}

func every(words [][]byte, allowed func([]byte) bool) bool {
	return !slices.ContainsFunc(words, func(word []byte) bool { return !allowed(word) })
}

// mayTouch reports whether the user may use a key, or learn that it exists.
func (a *access) mayTouch(key []byte) bool {
	return !a.confined() || slices.ContainsFunc(a.account.KeyPrefixes, func(prefix string) bool {
		return len(key) >= len(prefix) && string(key[:len(prefix)]) == prefix
	})
}

// maySee also hides the proxy's own keys.
func (a *access) maySee(key []byte) bool { return !protocol.IsReserved(key) && a.mayTouch(key) }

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
