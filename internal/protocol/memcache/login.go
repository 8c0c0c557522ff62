package memcache

import (
	"bytes"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// memcached has two logins. In text, a connection's first set holds a name and a
// password in place of a value. The binary protocol has SASL, of which the proxy
// offers PLAIN.

// Replies about logins. The first four are in memcached's own words.
const (
	LoggedIn        = "STORED\r\n"
	Unauthenticated = "CLIENT_ERROR unauthenticated\r\n"
	WrongLogin      = "CLIENT_ERROR authentication failure\r\n"
	// NoSASL tells a client that it need not log in.
	NoSASL = "ERROR\r\n"
	// Mechanisms has no use in text, so it is only ever turned into a binary response.
	Mechanisms = mechanismsWord + "PLAIN\r\n"

	mechanismsWord = "MECHANISMS "
	deniedWords    = "CLIENT_ERROR access denied"
)

// These have no text form. A binary client may ask for the version before it logs in.
var (
	mechanismsCommand    = protocol.Command{Name: "sasl_list_mechs", Verb: verb.Mechanisms}
	saslCommand          = protocol.Command{Name: "sasl_auth", Verb: verb.Auth}
	binaryVersionCommand = versionCommand.Command
)

// Denied is the reply to a request that its user may not make.
func Denied(why string) string { return deniedWords + ": " + why + crlf }

// NeedsNoLogin reports whether anyone may make a request that is not itself a login.
func NeedsNoLogin(req *protocol.Request) bool {
	return req.Action == protocol.Close || req.Command == &binaryVersionCommand || req.Command == &mechanismsCommand
}

// IsTextLogin reports whether a request is a login, if its connection needs one.
func IsTextLogin(req *protocol.Request) bool {
	return req.Action == protocol.Forward && req.Command == &setCommand.Command
}

// Credentials reads a login of either kind. A malformed one has no password.
func Credentials(req *protocol.Request) (name string, password []byte) {
	var user []byte
	if IsTextLogin(req) {
		_, block, _ := bytes.Cut(req.Wire, []byte("\n"))
		user, password, _ = bytes.Cut(bytes.TrimSuffix(block, []byte(crlf)), []byte(" "))
	} else if string(req.Args[0]) == "PLAIN" {
		_, rest, _ := bytes.Cut(req.Args[1], []byte{0}) // nobody may act as another, so that name is unused
		user, password, _ = bytes.Cut(rest, []byte{0})
	}
	return string(user), password
}

// LoginProbe draws END from a server that needs no login, and Unauthenticated from one
// that does. It is longer than a binary header, so that a server which speaks only
// that protocol hangs up and does not wait for more.
const LoginProbe = "get " + loginKey + crlf

const loginKey = protocol.ReservedPrefix + "login"

// Login returns the text login. Any server that did not ask for it would take it for a set.
func Login(name, password string) []byte {
	return fmt.Appendf(nil, "set %s 0 0 %d\r\n%s %s\r\n", loginKey, len(name)+1+len(password), name, password)
}
