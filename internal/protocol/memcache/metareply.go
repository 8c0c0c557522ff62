package memcache

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// scanMetaLine reads the first line of a meta reply, without its CRLF.
func scanMetaLine(x *protocol.Exchange, text []byte) error {
	code, rest, _ := bytes.Cut(text, []byte(" "))
	switch string(code) {
	case "VA":
		word, _, _ := bytes.Cut(rest, []byte(" "))
		size, ok := parsePlain(word, math.MaxInt32)
		if !ok {
			return errBadValueLine
		}
		x.Hits, x.Progress.Payload = 1, int(size)+len(crlf)
	case "HD", "ME":
		x.Hits = 1
	case "EN":
		x.Misses = 1
	case "NS", "EX", "NF":
	default:
		return scanError(x, text)
	}
	return nil
}

// MetaItem is what an mg with the flags v, f, c and t says of a key.
type MetaItem struct {
	Found bool
	Value []byte
	Flags uint64
	CAS   uint64
	TTL   int64 // seconds, or -1 for ever

	// Won means that this request must fill the item, and Leased that this or
	// another must. Until then its value is empty, or due to expire, or Stale.
	Won, Leased, Stale bool
}

// ParseMetaItem reads a whole reply to an mg. The item borrows from it, and has a nil
// Value if none was asked for.
func ParseMetaItem(reply []byte) (item MetaItem, ok bool) {
	if string(reply) == "EN\r\n" {
		return MetaItem{TTL: -1}, true
	}
	line, block, _ := bytes.Cut(reply, []byte(crlf))
	var word []byte
	if hasPrefix(line, "VA ") {
		word, line, _ = bytes.Cut(line[len("VA "):], []byte(" "))
		size, isSize := parsePlain(word, math.MaxInt32)
		item.Value, item.Found = bytes.CutSuffix(block, []byte(crlf))
		ok = isSize && item.Found && int(size) == len(item.Value)
	} else {
		line, item.Found = bytes.CutPrefix(line, []byte("HD"))
		ok = item.Found && len(block) == 0
	}
	for ok && len(line) > 0 {
		if word, line, _ = bytes.Cut(line, []byte(" ")); len(word) == 0 {
			continue
		}
		switch word[0] {
		case 'f':
			item.Flags, ok = parsePlain(word[1:], math.MaxUint32)
		case 'c':
			item.CAS, ok = parsePlain(word[1:], math.MaxUint64)
		case 't':
			item.TTL, ok = parseSigned(word[1:])
		case 'W':
			item.Won, item.Leased = true, true
		case 'X':
			item.Stale, item.Leased = true, true
		case 'Z':
			item.Leased = true
		}
	}
	return item, ok
}

// AppendRetrieval appends the whole reply that a get of key would draw, or a
// gets if withCAS is set.
func (item *MetaItem) AppendRetrieval(dst, key []byte, withCAS bool) []byte {
	if item.Found {
		dst = appendWord(append(dst, "VALUE"...), key)
		dst = appendUnsigned(appendUnsigned(dst, item.Flags), uint64(len(item.Value)))
		if withCAS {
			dst = appendUnsigned(dst, item.CAS)
		}
		dst = append(append(append(dst, crlf...), item.Value...), crlf...)
	}
	return append(dst, replyEnd...)
}

// AppendMeta appends the whole reply that a Repeatable mg would draw, given its
// words. The item must not be Leased.
func (item *MetaItem) AppendMeta(dst []byte, words [][]byte) []byte {
	flags := words[2:]
	withValue := item.Found && FindFlag(flags, 'v') >= 0
	switch {
	case withValue:
		dst = appendUnsigned(append(dst, "VA"...), uint64(len(item.Value)))
	case item.Found:
		dst = append(dst, "HD"...)
	default:
		dst = append(dst, "EN"...)
	}
	for _, flag := range flags {
		switch letter := flag[0]; {
		case letter == 'O':
			dst = appendWord(dst, flag)
		case letter == 'k':
			dst = appendKeyFlag(dst, words[1], FindFlag(flags, 'b') >= 0)
		case !item.Found:
		case letter == 'c':
			dst = appendFlag(dst, letter, item.CAS)
		case letter == 'f':
			dst = appendFlag(dst, letter, item.Flags)
		case letter == 's':
			dst = appendFlag(dst, letter, uint64(len(item.Value)))
		}
	}
	if withValue {
		dst = append(append(dst, crlf...), item.Value...)
	}
	return append(dst, crlf...)
}

// WithKeyFlag takes the reply to an mg that was sent without its flag k, and returns
// the one that the client's words would have drawn.
func WithKeyFlag(reply []byte, words [][]byte) []byte {
	before, echoed := 1, "cfhlOst"
	switch {
	case hasPrefix(reply, "VA "):
		before++
	case hasPrefix(reply, "EN"):
		echoed = "O"
	}
	flags := words[2:]
	for _, flag := range flags[:FindFlag(flags, 'k')] {
		if strings.IndexByte(echoed, flag[0]) >= 0 {
			before++
		}
	}
	line := bytes.Split(reply[:bytes.IndexByte(reply, '\n')-1], []byte(" "))
	at := len(bytes.Join(line[:min(before, len(line))], []byte(" ")))
	return slices.Concat(reply[:at], appendKeyFlag(nil, words[1], FindFlag(flags, 'b') >= 0), reply[at:])
}

// appendWriteFlags appends the flags of the reply to an ms or ma. Only an ma shows a TTL.
func (item *MetaItem) appendWriteFlags(dst []byte, words [][]byte) []byte {
	flags := MetaFlags(words)
	for _, flag := range flags {
		switch letter := flag[0]; {
		case letter == 'O':
			dst = appendWord(dst, flag)
		case letter == 'k':
			dst = appendKeyFlag(dst, words[1], FindFlag(flags, 'b') >= 0)
		case letter == 'c':
			dst = appendFlag(dst, 'c', item.CAS)
		case letter == 't' && string(words[0]) == metaCountCommand.Name:
			dst = strconv.AppendInt(append(dst, " t"...), item.TTL, 10)
		}
	}
	return dst
}

func appendKeyFlag(dst, word []byte, encoded bool) []byte {
	dst = append(append(dst, " k"...), word...)
	if encoded {
		dst = append(dst, " b"...)
	}
	return dst
}

// IsLeased reports whether the reply to an mg tells its reader to fill the item,
// or that another will. Such a reply is for that reader alone.
func IsLeased(reply []byte) bool {
	if !hasPrefix(reply, "VA ") && !hasPrefix(reply, "HD ") {
		return false
	}
	line, _, _ := bytes.Cut(reply, []byte(crlf))
	return slices.ContainsFunc([]byte("WXZ"), func(letter byte) bool { return bytes.Contains(line, []byte{' ', letter}) })
}

// ReturnLease takes the reply to an mg of the proxy's own, with the flag c.
// memcached tells the first reader of a stale item to refresh it, and no other. If
// that was the proxy, the request returned makes a client the first again. It is
// otherwise nil.
func ReturnLease(key, reply []byte) []byte {
	if line, _, _ := bytes.Cut(reply, []byte("\n")); bytes.IndexByte(line, 'W') < 0 { // most need no parsing
		return nil
	}
	item, _ := ParseMetaItem(reply)
	if !item.Won {
		return nil
	}
	return AppendMetaLine(nil, "md", key, string(appendFlag([]byte(" I"), 'C', item.CAS)))
}
