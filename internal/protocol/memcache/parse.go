package memcache

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	// maxLineLength bounds every line but a retrieval's. It is the size of
	// memcached's read buffer.
	maxLineLength = 16 << 10

	// maxFixedWords is more words than any command but a retrieval has.
	maxFixedWords = maxMetaWords + 1
)

// Replies in memcached's own words.
var (
	replyEnd         = []byte("END\r\n")
	replyOK          = []byte("OK\r\n")
	replyNoOp        = []byte("MN\r\n")
	replyError       = []byte("ERROR\r\n")
	replyBadFormat   = []byte("CLIENT_ERROR bad command line format\r\n")
	replyBadChunk    = []byte("CLIENT_ERROR bad data chunk\r\n")
	replyBadExptime  = []byte("CLIENT_ERROR invalid exptime argument\r\n")
	replyBadDelta    = []byte("CLIENT_ERROR invalid numeric delta argument\r\n")
	replyDeleteUsage = []byte("CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]\r\n")
	replyTooLarge    = []byte("SERVER_ERROR object too large for cache\r\n")
)

// Version is what the proxy calls itself. Clients pick features by its number.
const Version = "1.6.0-cacheproxy"

// Replies of the proxy's own.
var (
	replyVersion     = []byte("VERSION " + Version + crlf)
	replyStatsGroup  = []byte("CLIENT_ERROR this proxy serves only stats, stats settings, stats items, stats slabs and stats sizes\r\n")
	replyLongLine    = []byte("CLIENT_ERROR line too long\r\n")
	replyTooManyKeys = []byte("CLIENT_ERROR too many keys in one request\r\n")
)

// Parse reads one request. While a line is unfinished, state.Scanned is how much
// of it is known to hold no line feed; while a data block is, state.Needed is
// the length of the whole request.
func (c *Codec) Parse(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	*req = protocol.Request{}
	c.resetScratch()

	dropped := min(state.Discard, len(in))
	state.Discard -= dropped
	in = in[dropped:]
	if len(in) == 0 || len(in) < state.Needed {
		return dropped
	}
	if !state.Begun {
		state.Begun, state.Binary = true, in[0] == requestMagic
	}
	if state.Binary {
		return dropped + c.parseBinary(state, in, req)
	}

	length := len(in) + 1 // the least that an unfinished line can come to
	if i := bytes.IndexByte(in[state.Scanned:], '\n'); i >= 0 {
		length = state.Scanned + i + 1
	}
	if length > c.limits.MaxRequestSize || length > maxLineLength && !startsRetrieval(in) {
		hangUp(req, replyLongLine, "the command line is too long")
		return dropped + len(in)
	}
	if length > len(in) {
		state.Scanned = len(in)
		return dropped
	}
	state.Scanned, state.Needed = 0, 0
	return dropped + c.parseRequest(state, in, length, req)
}

// resetScratch forgets the last request, whose words would otherwise keep its
// input buffer alive.
func (c *Codec) resetScratch() {
	if cap(c.words) > maxIdleWords {
		c.words = nil
	}
	if cap(c.scratch) > maxIdleBytes {
		c.scratch = nil
	}
	clear(c.words)
	c.words = c.words[:0]
}

// startsRetrieval reports whether a line, finished or not, opens with get, gets,
// gat or gats. It looks past as many leading spaces as memcached does.
func startsRetrieval(in []byte) bool {
	const window = 100 + len("gets ")
	name, _, found := bytes.Cut(bytes.TrimLeft(in[:window], " "), []byte(" "))
	cmd := lookup(name)
	return found && cmd != nil && cmd.Shape == protocol.NamedItems
}

// parseRequest reads the request whose line is in[:length].
func (c *Codec) parseRequest(state *protocol.ParseState, in []byte, length int, req *protocol.Request) int {
	line := in[:length]
	c.splitWords(line)
	words := c.words
	req.Args = words
	if len(words) == 0 {
		reject(req, replyError)
		return length
	}
	last := words[len(words)-1]
	cmd := lookup(words[0])
	if cmd == nil {
		if bytes.HasPrefix(last, []byte("HTTP/")) {
			// As in memcached: the body of a web request must not run as commands.
			hangUp(req, nil, "the client speaks HTTP")
		} else {
			reject(req, replyError)
		}
		return length
	}
	req.Command = &cmd.Command
	if len(words) < cmd.minWords || len(words) > cmd.maxWords {
		reject(req, replyError)
		return length
	}
	req.Quiet = cmd.noreplyFrom > 0 && len(words) >= cmd.noreplyFrom && string(last) == noreply

	switch cmd.syntax {
	case retrieval:
		c.parseRetrieval(line, words[1:], req)
	case touchRetrieval:
		c.parseTouchRetrieval(line, req)
	case storage, checkedStorage:
		return c.parseStorage(state, cmd, in, length, req)
	case deletion:
		c.parseDelete(line, req)
	case arithmetic:
		c.parseArithmetic(line, req)
	case touch:
		c.parseTouch(line, req)
	case meta:
		c.parseMeta(cmd, req)
	case metaStorage:
		return c.parseMetaStorage(state, cmd, in, length, req)
	case metaDebug:
		c.parseMetaDebug(req)
	case metaNoOp:
		answer(req, replyNoOp)
	case version:
		answer(req, replyVersion)
	case verbosity:
		parseVerbosity(req)
	case quit:
		req.Action = protocol.Close
	case flush:
		c.parseFlush(req)
	case statistics:
		c.parseStatistics(req)
	}
	return length
}

// splitWords cuts a line at spaces. Like memcached, it takes a bare line feed as
// the end and ignores whatever follows a NUL. It stops once there are more
// words than any request may have.
func (c *Codec) splitWords(line []byte) {
	text := line[:len(line)-1]
	canonical := len(text) > 0 && text[len(text)-1] == '\r'
	if canonical {
		text = text[:len(text)-1]
	}
	words, start := c.words, 0
	for i, b := range text {
		if b > ' ' {
			continue
		}
		if b == 0 || len(words)-maxFixedWords > c.limits.MaxArguments {
			text, canonical = text[:i], false
			break
		}
		if b == ' ' {
			if i > start {
				words = append(words, text[start:i])
			} else {
				canonical = false
			}
			start = i + 1
		}
	}
	if start < len(text) {
		words = append(words, text[start:])
	} else {
		canonical = false
	}
	c.words, c.canonical = words, canonical
}

func answer(req *protocol.Request, reply []byte) {
	req.Action = protocol.Answer
	if !req.Quiet {
		req.Reply = reply
	}
}

func reject(req *protocol.Request, reply []byte) {
	answer(req, reply)
	req.Rejected = true
}

func hangUp(req *protocol.Request, reply []byte, cause string) {
	req.Action, req.Reply, req.Rejected, req.Cause = protocol.Close, reply, true, cause
}
