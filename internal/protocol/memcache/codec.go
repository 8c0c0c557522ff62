// Package memcache is the codec for memcached's text protocol, into which it also
// translates the binary one.
//
// memcached answers some malformed requests twice and others not at all, which
// on a shared connection would hand one client's reply to another. So the codec
// reads each line as memcached would, answers a bad one itself in memcached's
// words, and forwards only a canonical form that draws exactly one reply.
package memcache

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	crlf    = "\r\n"
	noreply = "noreply"

	maxKeyLength = 250

	// Scratch space that one giant request grew past these sizes is let go.
	maxIdleWords = 8 << 10
	maxIdleBytes = 2 << 20
)

// Codec implements protocol.Codec. It is not safe for concurrent use.
type Codec struct {
	limits protocol.Limits

	words   [][]byte // the words of the current line
	scratch []byte   // a re-encoded request, or a reply that had to be composed

	// canonical holds while the current line may be forwarded as it was written.
	canonical bool
}

var _ protocol.Codec = (*Codec)(nil)

// NewCodec returns a codec that enforces the given limits.
func NewCodec(limits protocol.Limits) *Codec {
	return &Codec{limits: limits}
}

// AppendSubset appends a retrieval of the keys at the given positions.
func (c *Codec) AppendSubset(dst []byte, req *protocol.Request, positions []int) []byte {
	dst = appendRetrievalHead(dst, req)
	for _, position := range positions {
		dst = appendWord(dst, req.Keys[position])
	}
	return append(dst, crlf...)
}

// appendRetrievalHead appends what comes before the keys of a valid retrieval.
func appendRetrievalHead(dst []byte, req *protocol.Request) []byte {
	dst = append(dst, req.Command.Name...)
	for _, word := range req.Args[1 : len(req.Args)-len(req.Keys)] {
		exptime, _ := parseSigned(word)
		dst = appendSigned(dst, int32(exptime))
	}
	return dst
}

// AppendError appends a SERVER_ERROR or CLIENT_ERROR line.
func (c *Codec) AppendError(dst []byte, kind protocol.ErrorKind, message string) []byte {
	if kind == protocol.ServerError {
		dst = append(dst, "SERVER_ERROR "...)
	} else {
		dst = append(dst, "CLIENT_ERROR "...)
	}
	for _, b := range []byte(message) {
		dst = append(dst, max(b, ' ')) // a line break would make two replies
	}
	return append(dst, crlf...)
}

// AppendItemsHead appends nothing: a retrieval's reply starts with its first item.
func (c *Codec) AppendItemsHead(dst []byte, _ int) []byte { return dst }

// AppendItemsTail appends END.
func (c *Codec) AppendItemsTail(dst []byte) []byte { return append(dst, replyEnd...) }

// AppendMisses appends END, since a retrieval leaves its misses out.
func (c *Codec) AppendMisses(dst []byte, _ protocol.Shape, _ int) []byte {
	return append(dst, replyEnd...)
}

var heartbeat = []byte("version\r\n")

// Heartbeat asks for the server's version.
func (c *Codec) Heartbeat() []byte { return heartbeat }

func appendWord(dst, word []byte) []byte {
	return append(append(dst, ' '), word...)
}

func appendSigned(dst []byte, n int32) []byte {
	return strconv.AppendInt(append(dst, ' '), int64(n), 10)
}

func appendUnsigned(dst []byte, n uint64) []byte {
	return strconv.AppendUint(append(dst, ' '), n, 10)
}

// Only commands with a key echo a token, and they would count in the server's hits
// and misses. So two marks take turns, and Scan takes neither's answer for a reply.
// Two are enough: memcached that runs out of memory in a get drops the replies
// that it has yet to write, but mn makes it write them.
var marks = [...]struct{ request, answer string }{
	{"mn\r\n", "MN\r\n"},
	{"version\r\n", "VERSION "},
}

// AppendMark implements protocol.Codec.
func (c *Codec) AppendMark(dst []byte, number uint64) []byte {
	return append(dst, marks[number%2].request...)
}

// ScanMark implements protocol.Codec.
func (c *Codec) ScanMark(number uint64, in []byte) (consumed int, answer protocol.MarkAnswer) {
	line, err := nextLine(in)
	switch {
	case line == nil && err == nil:
		return 0, protocol.MarkUnfinished
	case hasPrefix(line, marks[number%2].answer):
		return len(line), protocol.MarkEchoed
	case string(line) == "ERROR\r\n", // it has no meta commands
		string(line) == Unauthenticated:
		return len(line), protocol.MarkRefused
	}
	return 0, protocol.MarkMissing
}
