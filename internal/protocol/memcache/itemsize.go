package memcache

import (
	"bytes"
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	// itemOverhead is what memcached counts beside a key and a value: the item's header,
	// its CAS token and two terminators.
	itemOverhead = 48 + 8 + 1 + len(crlf)
	// clientFlagsSize counts too, unless the flags are zero.
	clientFlagsSize = 4
	// leastItemLimit is the lowest -I that memcached takes.
	leastItemLimit = 1 << 10
)

// ItemLimitRequest draws a protocol.Statistics reply, for ItemLimit.
const ItemLimitRequest = "stats settings\r\n"

// ItemLimit returns a server's -I, or zero if the reply does not give it.
func ItemLimit(reply []byte) int {
	_, rest, _ := bytes.Cut(reply, []byte("STAT item_size_max "))
	size, _, _ := parseDigits(rest)
	return int(min(size, math.MaxInt32))
}

func itemSize(key []byte, value int, hasFlags bool) int {
	if hasFlags {
		value += clientFlagsSize
	}
	return len(key) + value + itemOverhead
}

// IsMetaStore reports an ms. The codec marks one as special if it stands for a store that
// must keep the old value, and some server might find it too large.
func IsMetaStore(req *protocol.Request) bool { return req.Command.Name == metaSetCommand.Name }

// ItemSize is what an ms counts towards its server's -I.
func ItemSize(words [][]byte, key []byte) int {
	size, _, _ := parseDigits(words[2])
	return itemSize(key, int(size), FindFlag(MetaFlags(words), 'F') >= 0)
}

// TooLarge is a server's reply to such an ms.
func TooLarge() []byte { return replyTooLarge }
