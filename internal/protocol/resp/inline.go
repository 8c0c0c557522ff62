package resp

import (
	"bytes"
	"encoding/hex"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	blanks = " \t\r\n\v\f"
	// wordEnds are the blanks that end an unquoted word; to Redis the others are part of it.
	wordEnds = " \t\r\n"
)

// parseInline reads a request typed as one line of words.
func (c *Codec) parseInline(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	fresh, _, found := bytes.Cut(in[state.Scanned:min(len(in), maxLine+1)], []byte{'\n'})
	end := state.Scanned + len(fresh)
	switch {
	case bytes.IndexByte(fresh, 0) >= 0:
		// Redis never finds the end of such a line. It usually means a client
		// that speaks TLS or another binary protocol, which should hear at once.
		c.breakOff(req, "NUL byte in inline request")
		return 0
	case end > maxLine:
		c.breakOff(req, "too big inline request")
		return 0
	case !found:
		state.Scanned = end
		return 0
	}
	state.Scanned = 0

	switch {
	case !c.splitWords(bytes.TrimSuffix(in[:end], []byte{'\r'})):
		c.breakOff(req, "unbalanced quotes in request")
		return 0
	case len(c.args) == 0:
		req.Action = protocol.Answer
	case len(c.args) > c.limits.MaxArguments:
		c.rejectArgumentCount(req, len(c.args))
	case !c.rejectOversize(req, len(slices.MaxFunc(c.args, byLength)), end+1):
		c.wire = AppendCommand(c.wire[:0], c.args...)
		req.Args, req.Wire = c.args, c.wire
		c.classify(req)
	}
	return end + 1
}

func byLength(a, b []byte) int { return len(a) - len(b) }

// splitWords fills c.args, and reports whether the line's quotes balance.
func (c *Codec) splitWords(line []byte) bool {
	// Unquoting never lengthens a word, so c.words does not move below.
	c.words = slices.Grow(c.words[:0], len(line))
	c.args = c.args[:0]
	for {
		if line = bytes.TrimLeft(line, blanks); len(line) == 0 {
			return true
		}
		start := len(c.words)
		bare := bytes.IndexAny(line, wordEnds+`"'`)
		if bare < 0 {
			bare = len(line)
		}
		c.words, line = append(c.words, line[:bare]...), line[bare:]
		if len(line) > 0 && (line[0] == '"' || line[0] == '\'') {
			var closed bool
			if c.words, line, closed = appendUnquoted(c.words, line); !closed {
				return false
			}
		}
		c.args = append(c.args, slices.Clip(c.words[start:]))
	}
}

// appendUnquoted decodes the quoted text that opens line. It is closed only if
// its second quote also ends the word.
func appendUnquoted(dst, line []byte) (word, rest []byte, closed bool) {
	quote := line[0]
	for line = line[1:]; len(line) > 0; {
		char, size := line[0], 1
		switch {
		case char == quote:
			return dst, line[1:], len(line) == 1 || strings.IndexByte(blanks, line[1]) >= 0
		case char != '\\' || len(line) == 1:
		case quote == '"':
			char, size = unescape(line)
		case line[1] == '\'':
			char, size = '\'', 2
		}
		dst, line = append(dst, char), line[size:]
	}
	return dst, nil, false
}

// unescape decodes the backslash sequence that opens text.
func unescape(text []byte) (char byte, size int) {
	if len(text) >= 4 && text[1] == 'x' {
		var decoded [1]byte
		if _, err := hex.Decode(decoded[:], text[2:4]); err == nil {
			return decoded[0], 4
		}
	}
	if i := strings.IndexByte("nrtba", text[1]); i >= 0 {
		return "\n\r\t\b\a"[i], 2
	}
	return text[1], 2
}
