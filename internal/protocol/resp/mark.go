package resp

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A mark is a PING with an argument, which every pool's login may send.
const (
	markCommand = "*2\r\n$4\r\nPING\r\n"
	markHead    = "$16\r\n"
	markSize    = len(markHead) + 16 + crlfSize

	// maxMarkRefusal is far more than MISCONF, the longest, takes.
	maxMarkRefusal = 2 << 10
)

// firstMark is random, so that no client can store a value that passes for a mark.
var firstMark = rand.Uint64()

// pingRefusals are the states in which a server will not run PING. In some it
// still runs other commands.
var pingRefusals = []string{"-LOADING ", "-BUSY ", "-MISCONF ", "-MASTERDOWN ", "-NOAUTH "}

// AppendMark implements protocol.Codec.
func (c *Codec) AppendMark(dst []byte, number uint64) []byte {
	return appendEcho(append(dst, markCommand...), number)
}

func appendEcho(dst []byte, number uint64) []byte {
	var token [8]byte
	binary.BigEndian.PutUint64(token[:], firstMark+number)
	return append(hex.AppendEncode(append(dst, markHead...), token[:]), '\r', '\n')
}

// ScanMark implements protocol.Codec.
func (c *Codec) ScanMark(number uint64, in []byte) (consumed int, answer protocol.MarkAnswer) {
	if len(in) > 0 && in[0] != '$' {
		return scanMarkLine(in)
	}
	if len(in) >= len(markHead) && string(in[:len(markHead)]) != markHead {
		return 0, protocol.MarkMissing
	}
	var space [markSize]byte
	switch echo := appendEcho(space[:0], number); {
	case bytes.HasPrefix(in, echo):
		return markSize, protocol.MarkEchoed
	case bytes.HasPrefix(echo, in):
		return 0, protocol.MarkUnfinished
	}
	return 0, protocol.MarkMissing
}

func scanMarkLine(in []byte) (consumed int, answer protocol.MarkAnswer) {
	line := in[:bytes.IndexByte(in[:min(len(in), maxMarkRefusal)], '\n')+1]
	switch {
	case len(line) == 0 && len(in) < maxMarkRefusal:
		return 0, protocol.MarkUnfinished
	case string(line) == "+PONG\r\n":
		return len(line), protocol.MarkUnnumbered
	case protocol.HasAnyPrefix(line, pingRefusals...),
		// It is denied by an ACL, renamed, or takes no argument. No client's PING is forwarded.
		protocol.HasAnyPrefix(line, "-") && bytes.Contains(bytes.ToLower(line), []byte("'ping'")):
		return len(line), protocol.MarkRefused
	}
	return 0, protocol.MarkMissing
}
