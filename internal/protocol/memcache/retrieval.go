package memcache

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// FetchesValues reports whether a read asks for its keys' values, and names no token.
func FetchesValues(req *protocol.Request) bool {
	if req.Command.Shape != protocol.Meta {
		return req.Command.Shape == protocol.NamedItems
	}
	if !req.Command.Is(protocol.Lookup) {
		return false
	}
	flags := MetaFlags(req.Args)
	return FindFlag(flags, 'v') >= 0 && FindFlag(flags, 'C') < 0
}

// Retrieval returns a get or gets of one key.
func Retrieval(command *protocol.Command, key []byte) []byte {
	return slices.Concat([]byte(command.Name), []byte(" "), key, []byte(crlf))
}

// TrimEnd takes a retrieval's whole reply.
func TrimEnd(reply []byte) (items []byte) { return bytes.TrimSuffix(reply, replyEnd) }

// MayBeEmpty is true of every VALUE block and VA reply whose value is empty, and of few others.
func MayBeEmpty(item []byte) bool { return bytes.HasSuffix(item, []byte(crlf+crlf)) }
