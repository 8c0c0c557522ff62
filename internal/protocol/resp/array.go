package resp

import (
	"bytes"
	"fmt"
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Redis's own bounds. Past them it considers the framing broken.
const (
	maxLine = 64 << 10
	maxBulk = 512 << 20
)

const crlfSize = len("\r\n")

// parseArray reads a request in array form. It usually takes one pass. One that
// arrives in pieces is followed by resumeArray, and read here once it is whole.
func (c *Codec) parseArray(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	if state.Scanned != 0 {
		if consumed, whole := c.resumeArray(state, in, req); !whole {
			return consumed
		}
	}

	// Redis skips the byte after a header's CR, and the two after a bulk,
	// unseen. Other servers do not, so such a request is re-encoded.
	canonical := true

	count, at := plainLength(in, 0)
	if at == 0 {
		if count, at = c.arrayHeader(in, req); at == 0 {
			return 0
		}
		if count <= 0 {
			req.Action = protocol.Answer
			return at
		}
		canonical = in[at-1] == '\n'
	}
	if count > c.limits.MaxArguments {
		state.Pending = count
		c.rejectArgumentCount(req, count)
		return at
	}

	args := c.args[:0]
	for ; count > 0; count-- {
		size, start := plainLength(in, at)
		if start == 0 || in[at] != '$' {
			if size, start = c.bulkHeader(in, at, req); start == 0 {
				break
			}
			canonical = canonical && in[start-1] == '\n'
		}
		end := start + size
		next := end + crlfSize
		if next > len(in) || size > c.limits.MaxValueSize || next > c.limits.MaxRequestSize {
			break
		}
		if in[end] != '\r' || in[end+1] != '\n' {
			canonical = false
		}
		args = append(args, in[start:end:end])
		at = next
	}
	c.args = args

	if count > 0 {
		state.Scanned, state.Pending = at, count
		consumed, _ := c.resumeArray(state, in, req)
		return consumed
	}

	req.Args, req.Wire = args, in[:at:at]
	if !canonical {
		c.wire = AppendCommand(c.wire[:0], args...)
		req.Wire = c.wire
	}
	c.classify(req)
	return at
}

// resumeArray checks the arguments that have arrived since the last call. It
// reports whether the request is now whole, and otherwise what to consume.
func (c *Codec) resumeArray(state *protocol.ParseState, in []byte, req *protocol.Request) (consumed int, whole bool) {
	for ; state.Pending > 0; state.Pending-- {
		size, start := c.bulkHeader(in, state.Scanned, req)
		if start == 0 {
			return 0, false
		}
		next := start + size + crlfSize
		if c.rejectOversize(req, size, next) {
			state.Scanned, state.Discard = 0, size+crlfSize
			state.Pending--
			return start, false
		}
		if next > len(in) {
			return 0, false
		}
		state.Scanned = next
	}
	state.Scanned = 0
	return 0, true
}

// skipRefused drops the rest of a request that broke a limit and has had its
// error, so that the connection can go on without the request being held.
func (c *Codec) skipRefused(state *protocol.ParseState, in []byte, req *protocol.Request) int {
	at := 0
	for {
		dropped := min(state.Discard, len(in)-at)
		state.Discard -= dropped
		at += dropped
		if state.Discard > 0 {
			return at
		}
		if state.Pending == 0 {
			// Not Incomplete: the next request may be here already.
			req.Action = protocol.Answer
			return at
		}
		size, start := c.bulkHeader(in, at, req)
		if start == 0 {
			return at
		}
		state.Pending--
		state.Discard, at = size+crlfSize, start
	}
}

// arrayHeader reads the line that opens a request and returns the offset after
// it. The offset is zero if the line is unfinished, or broken and req says so.
func (c *Codec) arrayHeader(in []byte, req *protocol.Request) (count, next int) {
	line, ok := c.headerLine(in, req, "too big mbulk count string")
	if !ok {
		return 0, 0
	}
	value, ok := parseInt(line[1:])
	if !ok || value > math.MaxInt32 {
		c.breakOff(req, "invalid multibulk length")
		return 0, 0
	}
	return int(max(value, 0)), len(line) + crlfSize
}

// bulkHeader is arrayHeader for the argument that begins at in[at].
func (c *Codec) bulkHeader(in []byte, at int, req *protocol.Request) (size, start int) {
	line, ok := c.headerLine(in[at:], req, "too big bulk count string")
	if !ok {
		return 0, 0
	}
	if in[at] != '$' {
		c.breakOff(req, "expected '$', got '"+string(in[at:at+1])+"'")
		req.Cause = "protocol error: an argument is not a bulk string"
		return 0, 0
	}
	value, ok := parseInt(line[1:])
	if !ok || value < 0 || value > int64(max(maxBulk, c.limits.MaxValueSize)) {
		c.breakOff(req, "invalid bulk length")
		return 0, 0
	}
	return int(value), at + len(line) + crlfSize
}

// headerLine returns in up to its first CR, once one more byte has followed.
func (c *Codec) headerLine(in []byte, req *protocol.Request, tooLong string) ([]byte, bool) {
	end := bytes.IndexByte(in[:min(len(in), maxLine+1)], '\r')
	if end < 0 && len(in) > maxLine {
		c.breakOff(req, tooLong)
	}
	if end < 0 || end+crlfSize > len(in) {
		return nil, false
	}
	return in[:end], true
}

// breakOff ends a connection whose framing is broken.
func (c *Codec) breakOff(req *protocol.Request, problem string) {
	c.reject(req, "ERR Protocol error: "+problem)
	req.Action, req.Cause = protocol.Close, "protocol error: "+problem
}

func (c *Codec) rejectArgumentCount(req *protocol.Request, count int) {
	c.reject(req, fmt.Sprintf("ERR request of %d arguments exceeds the proxy's max_arguments of %d",
		count, c.limits.MaxArguments))
}

// rejectOversize rejects req if either size is past its limit, and says whether it did.
func (c *Codec) rejectOversize(req *protocol.Request, valueSize, requestSize int) bool {
	switch {
	case valueSize > c.limits.MaxValueSize:
		c.reject(req, fmt.Sprintf("ERR value of %d bytes exceeds the proxy's max_value_size of %d",
			valueSize, c.limits.MaxValueSize))
	case requestSize > c.limits.MaxRequestSize:
		c.reject(req, fmt.Sprintf("ERR request exceeds the proxy's max_request_size of %d bytes",
			c.limits.MaxRequestSize))
	default:
		return false
	}
	return true
}
