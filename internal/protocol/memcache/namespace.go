package memcache

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// DeletesOutright reports whether a protocol.Delete removes its item whatever that holds.
// An md may instead compare a token, mark the item stale, or only empty it.
func DeletesOutright(req *protocol.Request) bool {
	if req.Command.Shape != protocol.Meta {
		return true
	}
	flags := MetaFlags(req.Args)
	return FindFlag(flags, 'C') < 0 && FindFlag(flags, 'I') < 0 && FindFlag(flags, 'x') < 0
}
