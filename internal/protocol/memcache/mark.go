package memcache

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// Only commands with a key echo a token, and they would count in the server's hits
// and misses. So two marks take turns, and Scan takes neither's answer for a reply.
// Two are enough: memcached that runs out of memory in a get drops the replies
// that it has yet to write, but mn makes it write them.
var marks = [...]struct{ request, answer string }{
	{"mn\r\n", "MN\r\n"},
	{"version\r\n", "VERSION "},
}

// AppendMark implements protocol.Marker.
func (c *Codec) AppendMark(dst []byte, number uint64) []byte {
	return append(dst, marks[number%2].request...)
}

// ScanMark implements protocol.Marker.
func (c *Codec) ScanMark(number uint64, in []byte) (consumed int, answer protocol.MarkAnswer) {
	line, err := nextLine(in)
	switch {
	case line == nil && err == nil:
		return 0, protocol.MarkUnfinished
	case hasPrefix(line, marks[number%2].answer):
		return len(line), protocol.MarkEchoed
	case string(line) == "ERROR\r\n", // it has no meta commands
		string(line) == "CLIENT_ERROR unauthenticated\r\n":
		return len(line), protocol.MarkRefused
	}
	return 0, protocol.MarkMissing
}
