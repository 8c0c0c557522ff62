package resp

import (
	"bytes"
	"errors"
	"fmt"
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	// maxNumberLine bounds the only lines that are held until they are whole.
	maxNumberLine = len(":-9223372036854775808\r\n")
	// maxLength keeps sums of lengths from overflowing.
	maxLength = math.MaxInt / 4
)

var (
	errTerminator = errors.New("reply has a string that does not end in CRLF")
	errNumber     = errors.New("reply has a malformed number")
	errPush       = errors.New("server sent a push message instead of a reply")
	errItems      = errors.New("reply is not an array of one item a key")
)

// Scan implements protocol.Codec. Nesting needs no stack: an aggregate only
// adds to the number of values still to come.
func (c *Codec) Scan(x *protocol.Exchange, in []byte) (consumed int, done bool, err error) {
	p := &x.Progress
	if !p.Started {
		if end := scanUsual(x, in); end > 0 {
			return end, true, nil
		}
	}
	at := 0
	for {
		from := at
		switch {
		case p.Payload > 0:
			n, ok := p.SkipPayload(in[at:])
			if at += n; !ok {
				err = errTerminator
			}
		case p.InLine:
			at = scanText(p, in, at)
		case p.Started && p.Values == 0 && (x.Shape != protocol.Items || x.Failed || len(x.Sizes) == x.Keys):
			return at, true, nil
		case at < len(in):
			at, err = scanValue(x, in, at)
		}
		if err != nil || at == from {
			return from, false, err
		}
		if x.Shape == protocol.Items && !x.Failed {
			if items := len(x.Sizes); items > 0 {
				x.Sizes[items-1] += at - from
			} else {
				x.Head += at - from
			}
		}
	}
}

// scanUsual is a short cut through the replies to GET, SET and MGET when they are
// whole. For any other it returns zero, and leaves x as it was.
func scanUsual(x *protocol.Exchange, in []byte) (end int) {
	if x.Shape != protocol.Items {
		if end = usualValue(in, 0); end > 0 {
			x.Progress.Started = true
			countFound(x, in[1] == '-')
		}
		return end
	}
	keys, head := plainLength(in, 0)
	if head == 0 || in[0] != '*' || keys != x.Keys {
		return 0
	}
	sizes, misses := x.Sizes, 0
	for end = head; len(sizes) < keys; {
		next := usualValue(in, end)
		if next == 0 {
			return 0
		}
		if in[end+1] == '-' {
			misses++
		}
		sizes, end = append(sizes, next-end), next
	}
	x.Progress.Started, x.Head, x.Sizes, x.Hits, x.Misses = true, head, sizes, keys-misses, misses
	return end
}

// usualValue returns the end of a whole bulk string, nil or OK, or else zero.
func usualValue(in []byte, at int) (end int) {
	if size, start := plainLength(in, at); start > 0 {
		if end = start + size + crlfSize; in[at] == '$' && end <= len(in) && in[end-2] == '\r' && in[end-1] == '\n' {
			return end
		}
		return 0
	}
	const ok, null = "+OK\r\n", "$-1\r\n"
	if end = at + len(ok); end <= len(in) && (string(in[at:end]) == ok || string(in[at:end]) == null) {
		return end
	}
	return 0
}

// scanValue reads a value's type and length, and a bulk string that is all here.
func scanValue(x *protocol.Exchange, in []byte, at int) (next int, err error) {
	p := &x.Progress
	kind := in[at]
	if kind == '>' && x.Shape == protocol.Unasked && !p.Started {
		kind = '*'
	}
	var number int64
	switch kind {
	case '$', '*', ':', '=', '!', '%', '~', '|':
		var length int
		length, next = plainLength(in, at)
		if number = int64(length); next == 0 {
			if number, next, err = scanNumber(in, at); next == at {
				return at, err
			}
		}
	case '+', '-', '_', '#', ',', '(':
		next, p.InLine = at+1, true
	case '>':
		return at, errPush
	default:
		return at, fmt.Errorf("reply has the unknown type byte %q", kind)
	}

	// An attribute precedes the value it describes and does not count as one.
	if kind == '|' {
		return next, scanAttribute(x, int(number))
	}

	null := kind == '_' || number < 0 && kind != ':'
	switch {
	case p.Values > 0:
		p.Values--
	case p.Started:
		x.Sizes = append(x.Sizes, 0)
		countFound(x, null)
	case kind == '-' || kind == '!':
		x.Failed = true
	case x.Shape == protocol.Items:
		if kind != '*' || number != int64(x.Keys) {
			return at, errItems
		}
		p.Started = true
		return next, nil
	default:
		countFound(x, null)
		if kind == ':' {
			x.Count = number
		}
	}
	p.Started = true
	if null {
		return next, nil
	}

	switch kind {
	case '$', '=', '!':
		end := next + int(number)
		if end+1 < len(in) && in[end] == '\r' && in[end+1] == '\n' {
			return end + crlfSize, nil
		}
		p.Payload = int(number) + crlfSize
	case '*', '~':
		err = expectValues(p, int(number))
	case '%':
		err = expectValues(p, 2*int(number))
	}
	return next, err
}

// scanAttribute expects an attribute's pairs. Nested, they just add to the
// values to come. Before a whole reply or an item, they are followed by that
// value, which then passes as found whatever its type.
func scanAttribute(x *protocol.Exchange, pairs int) error {
	p := &x.Progress
	if p.Values == 0 {
		if p.Started {
			x.Sizes = append(x.Sizes, 0)
		} else if x.Shape == protocol.Items {
			return errItems
		}
		p.Started, p.Values = true, 1
		x.Hits++
	}
	return expectValues(p, 2*pairs)
}

func expectValues(p *protocol.ScanState, values int) error {
	if p.Values += values; p.Values > maxLength {
		return errNumber
	}
	return nil
}

func countFound(x *protocol.Exchange, null bool) {
	if null {
		x.Misses++
	} else {
		x.Hits++
	}
}

// scanNumber reads any line that holds a number. next is at unless it is whole and valid.
func scanNumber(in []byte, at int) (number int64, next int, err error) {
	window := in[at:min(len(in), at+maxNumberLine)]
	end := bytes.IndexByte(window, '\n')
	if end < 0 && len(window) < maxNumberLine {
		return 0, at, nil
	}
	if end < crlfSize || window[end-1] != '\r' {
		return 0, at, errNumber
	}
	number, ok := parseInt(window[1 : end-1])
	switch kind := window[0]; {
	case !ok:
	case kind == ':', 0 <= number && number <= maxLength, number == -1 && (kind == '$' || kind == '*'):
		return number, at + end + 1, nil
	}
	return 0, at, errNumber
}

// scanText passes over what has arrived of a line of text, which a script can
// make as long as it likes. It leaves a final CR until its successor shows.
func scanText(p *protocol.ScanState, in []byte, at int) (next int) {
	for {
		cr := bytes.IndexByte(in[at:], '\r')
		if cr < 0 {
			return len(in)
		}
		if at += cr + 1; at == len(in) {
			return at - 1
		}
		if in[at] == '\n' {
			p.InLine = false
			return at + 1
		}
	}
}
