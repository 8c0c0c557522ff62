package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type access struct{ stateless }

func (*access) handle(*Client, *protocol.Request) Outcome { return Pass }

// login serves AUTH and HELLO's AUTH option. It returns a RESP error, or "".
func (*access) login(_ *Client, _, _ []byte) (refusal string) { return "" }

// user names the connection's user.
func (*access) user() string { return "default" }

// mayTouch reports whether the user may use a key, or learn that it exists.
func (*access) mayTouch([]byte) bool { return true }

// confined reports whether there are keys that the user may not use.
func (*access) confined() bool { return false }
