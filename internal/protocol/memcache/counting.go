package memcache

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// CountingOf says what a command needs of a split counter and, if a part will do, what it adds.
// A decrement stops at zero, so it must see the whole number.
func CountingOf(req *protocol.Request) (need protocol.Counting, step int64) {
	cmd := lookup(req.Args[0])
	switch {
	case cmd.syntax == retrieval:
		return protocol.NeedsSum, 0
	case cmd.Name == "add":
		return protocol.NeedsNothing, 0
	case cmd.Name == "incr":
		return stepOf(req.Args[2])
	case cmd.Name == "decr":
		return protocol.NeedsNumber, 0
	case cmd.syntax != meta:
		return protocol.NeedsWhole, 0
	}
	flags := MetaFlags(req.Args)
	switch mode, delta := FindFlag(flags, 'M'), FindFlag(flags, 'D'); {
	case !req.Command.Is(protocol.Write) && hasAnyFlag(flags, "v"):
		return protocol.NeedsSum, 0
	case !req.Command.Is(protocol.Write) && !hasAnyFlag(flags, "s"):
		return protocol.NeedsNothing, 0
	case cmd != metaCountCommand || hasAnyFlag(flags, "CET"):
		return protocol.NeedsWhole, 0
	case mode >= 0 && string(flags[mode]) != "MI" && string(flags[mode]) != "M+":
		return protocol.NeedsNumber, 0
	case delta >= 0:
		return stepOf(flags[delta][1:])
	}
	return protocol.NeedsPart, 1
}

func stepOf(word []byte) (protocol.Counting, int64) {
	if step, ok := parsePlain(word, protocol.MaxPartStep); ok {
		return protocol.NeedsPart, int64(step)
	}
	return protocol.NeedsNumber, 0
}

// CountIn returns the digits in the reply to an increment, if it has any.
func CountIn(reply []byte) []byte {
	line, block, _ := bytes.Cut(reply, []byte(crlf))
	if hasPrefix(line, "VA ") {
		return bytes.TrimSuffix(block, []byte(crlf))
	}
	return line
}

// CountReply returns the reply to an increment that left its key as item.
func CountReply(req *protocol.Request, item *MetaItem) []byte {
	if req.Command.Shape != protocol.Meta {
		return slices.Concat(item.Value, []byte(crlf))
	}
	flags, reply, block := MetaFlags(req.Args), []byte("HD"), []byte(nil)
	if FindFlag(flags, 'v') >= 0 {
		reply, block = appendUnsigned([]byte("VA"), uint64(len(item.Value))), slices.Concat(item.Value, []byte(crlf))
	}
	return slices.Concat(item.appendWriteFlags(reply, req.Args), []byte(crlf), block)
}

// WithValue takes a hit on one key, and returns it with another value in place of old.
// It returns nil if the hit has some other value.
func WithValue(reply, old, value []byte) (changed []byte) {
	size := strconv.AppendInt(nil, int64(len(value)), 10)
	for hasPrefix(reply, "VA") { // VALUE repeats as often as the request named the key
		line, rest, _ := bytes.Cut(reply, []byte(crlf))
		rest, same := bytes.CutPrefix(rest, slices.Concat(old, []byte(crlf)))
		words, at := bytes.Split(line, []byte(" ")), 3
		if hasPrefix(line, "VA ") {
			at = 1
			if i := FindFlag(words, 's'); i >= 0 {
				words[i] = slices.Concat([]byte("s"), size)
			}
		}
		if !same || at >= len(words) || string(words[at]) != strconv.Itoa(len(old)) {
			return nil
		}
		words[at] = size
		changed, reply = slices.Concat(changed, bytes.Join(words, []byte(" ")), []byte(crlf), value, []byte(crlf)), rest
	}
	if changed == nil {
		return nil
	}
	return append(changed, reply...)
}
