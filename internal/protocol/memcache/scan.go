package memcache

import (
	"bytes"
	"errors"
	"math"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// maxReplyLine is the size of the buffer in which memcached composes a line.
const maxReplyLine = 1024

// These errors quote nothing of the reply, which may hold keys or values.
var (
	errLongLine     = errors.New("memcached reply line is too long")
	errNoCRLF       = errors.New("memcached reply does not end in CRLF where it should")
	errBadValueLine = errors.New("memcached sent a malformed VALUE line")
	errWrongKey     = errors.New("memcached sent a value for a key that was not asked for next")
	errNeedsLogin   = errors.New("memcached asks for a login, and the pool has no auth")
	errOutOfStep    = errors.New("memcached reply does not answer the request that is due")
)

// Scan reads on in a status line, a meta reply, or VALUE blocks up to their END.
func (c *Codec) Scan(x *protocol.Exchange, in []byte) (consumed int, done bool, err error) {
	if !x.Progress.Started {
		if end := scanUsual(x, in); end > 0 {
			x.Progress.Started = true
			return end, true, nil
		}
	}
	for {
		if x.Progress.Payload > 0 {
			n, ok := x.Progress.SkipPayload(in[consumed:])
			if !ok {
				return consumed, false, errNoCRLF
			}
			if consumed += n; x.Progress.Payload > 0 {
				return consumed, false, nil
			}
			if x.Shape == protocol.Meta {
				return consumed, true, nil
			}
		}
		line, err := nextLine(in[consumed:])
		if line == nil {
			return consumed, false, err
		}
		consumed += len(line)
		x.Progress.Started = true

		switch {
		case x.Shape == protocol.Single:
			err = scanStatus(x, line[:len(line)-len(crlf)])
		case x.Shape == protocol.Meta:
			if err = scanMetaLine(x, line[:len(line)-len(crlf)]); x.Progress.Payload > 0 {
				continue
			}
		case x.Shape == protocol.Pong:
			if !hasPrefix(line, "VERSION ") {
				err = scanError(x, line)
			}
		case x.Shape == protocol.Statistics && hasPrefix(line, "STAT "):
			continue
		case hasPrefix(line, "VALUE "):
			if err = scanValueLine(x, line); err == nil {
				continue
			}
		case string(line) == "END\r\n":
			for len(x.Sizes) < x.Keys {
				x.Sizes = append(x.Sizes, 0)
			}
			x.Misses = x.Keys - x.Hits
		case x.Hits == 0 && hasPrefix(line, "SERVER_ERROR"):
			x.Failed = true
		case x.Shape == protocol.Statistics && string(line) == "ERROR\r\n": // it lacks that group
			x.Failed = true
		case string(line) == Unauthenticated:
			err = errNeedsLogin
		default:
			err = errOutOfStep
		}
		return consumed, err == nil, err
	}
}

// scanUsual is a short cut through the replies to a set, and to a get that finds
// its one key, when they are whole. For any other it returns zero, and leaves x as it was.
func scanUsual(x *protocol.Exchange, in []byte) (end int) {
	const stored, head, tail = "STORED\r\n", "VALUE ", "\r\nEND\r\n"
	if x.Shape == protocol.Single && hasPrefix(in, stored) {
		return len(stored)
	}
	if x.Shape != protocol.NamedItems || x.Keys != 1 || !hasPrefix(in, head) || !bytes.HasPrefix(in[len(head):], x.Names) {
		return 0
	}
	end = len(head) + len(x.Names)
	_, length, ok := parseDigits(in[end:])
	if end += length; !ok || !hasPrefix(in[end:], " ") {
		return 0
	}
	size, length, ok := parseDigits(in[end+1:])
	if end += 1 + length; !ok || !hasPrefix(in[end:], crlf) {
		return 0
	}
	if end += len(crlf); end > maxReplyLine || size > uint64(len(in)-end) || !hasPrefix(in[end+int(size):], tail) {
		return 0
	}
	end += int(size)
	x.Sizes, x.Hits = append(x.Sizes, end+len(crlf)), 1
	return end + len(tail)
}

// nextLine returns the first line of in with its CRLF, or nil if there is none.
func nextLine(in []byte) ([]byte, error) {
	end := bytes.IndexByte(in[:min(len(in), maxReplyLine)], '\n')
	switch {
	case end > 0 && in[end-1] == '\r':
		return in[:end+1], nil
	case end >= 0:
		return nil, errNoCRLF
	case len(in) >= maxReplyLine:
		return nil, errLongLine
	}
	return nil, nil
}

// scanStatus accepts only what a valid request can draw. After ERROR or a
// complaint about syntax, memcached goes on to answer a data block as well.
func scanStatus(x *protocol.Exchange, text []byte) error {
	switch string(text) {
	case "STORED", "NOT_STORED", "EXISTS", "NOT_FOUND", "DELETED", "TOUCHED", "OK":
		return nil
	}
	if _, isNumber := parsePlain(bytes.TrimRight(text, " "), math.MaxUint64); isNumber {
		return nil
	}
	return scanError(x, text)
}

func scanError(x *protocol.Exchange, text []byte) error {
	switch {
	case hasPrefix(text, "CLIENT_ERROR bad "):
		return errOutOfStep
	case hasPrefix(text, "SERVER_ERROR"), hasPrefix(text, "CLIENT_ERROR"):
		x.Failed = true
		return nil
	}
	return errOutOfStep
}

// scanValueLine reads "VALUE <key> <flags> <bytes> [<unique>]". The keys that it
// passes over on the way to this one are misses.
func scanValueLine(x *protocol.Exchange, line []byte) error {
	fields := line[len("VALUE ") : len(line)-len(crlf)]
	name := fields[:bytes.IndexByte(fields, ' ')+1] // with its space, as in x.Names
	size, ok := valueSize(fields[len(name):])
	if len(name) == 0 || !ok {
		return errBadValueLine
	}
	names := x.Names[x.Progress.Name:]
	for !bytes.HasPrefix(names, name) {
		next := bytes.IndexByte(names, ' ') + 1
		if next == 0 {
			return errWrongKey
		}
		names = names[next:]
		x.Sizes = append(x.Sizes, 0)
	}
	x.Progress.Name = len(x.Names) - len(names) + len(name)
	x.Progress.Payload = size + len(crlf)
	x.Sizes = append(x.Sizes, len(line)+x.Progress.Payload)
	x.Hits++
	return nil
}

// valueSize reads "<flags> <bytes> [<unique>]" and returns the bytes.
func valueSize(fields []byte) (int, bool) {
	_, length, ok := parseDigits(fields)
	if !ok || !hasPrefix(fields[length:], " ") {
		return 0, false
	}
	fields = fields[length+1:]
	size, length, ok := parseDigits(fields)
	if ok && length < len(fields) {
		_, ok = parsePlain(fields[length+1:], math.MaxUint64)
		ok = ok && fields[length] == ' '
	}
	return int(size), ok && size <= math.MaxInt32
}

func hasPrefix(text []byte, prefix string) bool {
	return len(text) >= len(prefix) && string(text[:len(prefix)]) == prefix
}
