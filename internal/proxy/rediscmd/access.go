package rediscmd

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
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
	return !a.confined() || protocol.HasAnyPrefix(key, a.account.KeyPrefixes...)
}

// maySee also hides the proxy's own keys.
func (a *access) maySee(key []byte) bool {
	return !protocol.IsReserved(key) && !protocol.IsVersioned(key) && a.mayTouch(key)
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

const defaultUser = "default"

// These are Redis's words, which clients recognise.
const (
	notLoggedIn      = "NOAUTH Authentication required."
	helloNotLoggedIn = "NOAUTH HELLO must be called with the client already authenticated, otherwise the " +
		"HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol version at the same time"
	wrongPassword = "WRONGPASS invalid username-password pair or user is disabled."
	noPasswordSet = "ERR AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?"
)

func (c *Client) auth(t *command.Task, req *protocol.Request) stage.Result {
	name, args := defaultUser, req.Args[1:]
	switch {
	case c.transaction.open:
		c.transaction.spoil()
		return command.Error("ERR Command not allowed inside a transaction")
	case len(args) > 2:
		return command.Error("ERR syntax error")
	case len(args) == 2:
		name = string(args[0])
	case len(c.Listener().Users) == 0:
		return command.Error(noPasswordSet)
	}
	if !c.logIn(t, req, name, args[len(args)-1]) {
		return command.Error(wrongPassword)
	}
	return command.OK
}

// logIn serves AUTH and HELLO's AUTH option. As in Redis, a failure leaves an
// earlier login in force. It empties req.
func (c *Client) logIn(t *command.Task, req *protocol.Request, name string, attempt []byte) (right bool) {
	if len(c.Listener().Users) == 0 {
		return name == defaultUser
	}
	account := c.Listener().Authenticate(name, attempt)
	if right = account != nil; right {
		c.access = access{account: account}
		c.SetAnonymous(false)
	}
	*req = protocol.Request{} // or an anonymous client could make the proxy keep it meanwhile
	// This holds back the guesses in its pipeline too, and a half-close does not cut it short.
	t.Sleep(c.shared.Logins.Delay(fmt.Sprint(c.Peer()), right, c.Routes().Env.Now()))
	return right
}

func (c *Client) logOut() {
	if len(c.Listener().Users) > 0 {
		c.access = access{anonymous: true}
		c.SetAnonymous(true)
	}
}
