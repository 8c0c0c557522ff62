package resp

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// These rewrite the requests and replies of keys that are stored under other names.

var (
	wireMulti = AppendCommand(nil, "MULTI")
	wireExec  = AppendCommand(nil, "EXEC")
)

// Split parses the commands of a request that has a prelude. They borrow from wire.
func Split(wire []byte) (commands []*protocol.Request) {
	codec := NewCodec(protocol.Limits{MaxValueSize: math.MaxInt32, MaxRequestSize: math.MaxInt32, MaxArguments: math.MaxInt32})
	for len(wire) > 0 {
		var req protocol.Request
		n := codec.Parse(&protocol.ParseState{}, wire, &req)
		if n == 0 {
			break
		}
		commands = append(commands, &protocol.Request{Command: req.Command, Args: slices.Clone(req.Args), Keys: slices.Clone(req.Keys), Wire: wire[:n]})
		wire = wire[n:]
	}
	return commands
}

// LimitSet takes the words of a SET, SETEX or PSETEX, and returns words that leave the key
// limit to live at most. It returns nil for any other command, and for a form whose effect
// on the expiry it cannot be sure of.
func LimitSet(args [][]byte, limit time.Duration) [][]byte {
	form, word, number := timeOptions["px"], 0, 0
	switch name := args[0]; {
	case isWord(name, "setex"):
		form, number = timeForm{time.Second, false, "PSETEX"}, 2
	case isWord(name, "psetex"):
		form, number = timeForm{time.Millisecond, false, "PSETEX"}, 2
	case !isWord(name, "set"):
		return nil
	default:
		for i := 3; i < len(args); i++ {
			option := strings.ToLower(string(args[i]))
			if found, isTime := timeOptions[option]; isTime && number == 0 && i+1 < len(args) {
				form, word, number = found, i, i+1
				i++
			} else if option != "nx" && option != "xx" && option != "get" {
				return nil
			}
		}
	}
	longest := strconv.AppendInt(nil, limit.Milliseconds(), 10)
	if number == 0 {
		return append(slices.Clip(args), []byte("PX"), longest)
	}
	given, ok := parseInt(args[number])
	switch {
	case !ok || given > maxTime || form.absolute: // the server judges a date by its own clock
		return nil
	case given > limit.Milliseconds()/form.unit.Milliseconds():
		args = slices.Clone(args)
		args[word], args[number] = []byte(form.inMillis), longest
	}
	return args
}

// AppendCap appends a request that shortens a key's life to limit, and never lengthens it.
func AppendCap(dst, key []byte, limit time.Duration) []byte {
	return AppendCommand(dst, []byte("PEXPIRE"), key, strconv.AppendInt(nil, limit.Milliseconds(), 10), []byte("LT"))
}

// IsTransaction reports whether a request with a prelude runs from MULTI to EXEC.
func IsTransaction(wire []byte) bool {
	return bytes.HasPrefix(wire, wireMulti) && bytes.HasSuffix(wire, wireExec)
}

// Extend returns a transaction that runs wire, which is one command or else a transaction,
// and then more.
func Extend(wire []byte, isTransaction bool, more []byte) []byte {
	if isTransaction {
		return slices.Concat(wire[:len(wire)-len(wireExec)], more, wireExec)
	}
	return slices.Concat(wireMulti, wire, more, wireExec)
}

// RestoreNames takes the versions off the stored names in a reply: off each string that
// is the stored name of a key for which renamed holds, and out of errors' texts.
func RestoreNames(reply []byte, renamed func(key []byte) bool) []byte {
	if !bytes.Contains(reply, []byte(protocol.VersionMark)) {
		return reply
	}
	restored := make([]byte, 0, len(reply))
	for len(reply) > 0 {
		kind, line, rest := Value(reply).split()
		size, sized := parseInt(line)
		switch {
		case kind == '-':
			restored = append(appendUnversioned(append(restored, kind), line), '\r', '\n')
		case (kind == '$' || kind == '=' || kind == '!') && sized && size >= 0 && size <= int64(len(rest)-crlfSize):
			text := rest[:size]
			if base, version := protocol.CutVersion(text); version != nil && renamed(base) {
				text = base
			}
			restored, rest = append(append(appendHeader(restored, kind, int64(len(text))), text...), '\r', '\n'), rest[int(size)+crlfSize:]
		default:
			restored = append(restored, reply[:len(reply)-len(rest)]...)
		}
		reply = rest
	}
	return restored
}

func appendUnversioned(dst, text []byte) []byte {
	for {
		at := bytes.Index(text, []byte(protocol.VersionMark))
		if at < 0 {
			return append(dst, text...)
		}
		dst, text = append(dst, text[:at]...), text[min(at+protocol.VersionSuffixSize, len(text)):]
	}
}
