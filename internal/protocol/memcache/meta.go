package memcache

import (
	"bytes"
	"math"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The flags of mg that the proxy forwards. Of the others, q would draw no reply
// and b would hide the key from routing.
const (
	metaReadFlags  = "cfkstv"
	metaWriteFlags = "NT" // each takes an expiry time
)

var (
	replyDuplicateFlag   = []byte("CLIENT_ERROR duplicate flag\r\n")
	replyBadToken        = []byte("CLIENT_ERROR bad token in command line format\r\n")
	replyUnsupportedFlag = []byte("SERVER_ERROR cacheproxy supports mg with one or more of the flags " +
		metaReadFlags + metaWriteFlags + "\r\n")
)

// writingMetaGet is mg with a flag that touches or creates the item.
var writingMetaGet = protocol.Command{Name: "mg", Traits: protocol.Lookup | protocol.Write, Shape: protocol.Meta}

func (c *Codec) parseMetaGet(req *protocol.Request) {
	key, flags := req.Args[1], req.Args[2:]
	if len(key) > maxKeyLength {
		reject(req, replyBadFormat)
		return
	}
	if len(flags) == 0 {
		reject(req, replyUnsupportedFlag)
		return
	}
	wire := appendWord(append(c.scratch[:0], req.Command.Name...), key)
	var seen [math.MaxUint8 + 1]bool
	for _, flag := range flags {
		letter := flag[0]
		if seen[letter] {
			reject(req, replyDuplicateFlag)
			return
		}
		seen[letter] = true
		wire = append(wire, ' ', letter)
		switch {
		case strings.IndexByte(metaReadFlags, letter) >= 0:
		case strings.IndexByte(metaWriteFlags, letter) >= 0:
			exptime, ok := c.signed(flag[1:])
			if !ok {
				reject(req, replyBadToken)
				return
			}
			wire = strconv.AppendInt(wire, int64(exptime), 10)
			req.Command = &writingMetaGet
		default:
			reject(req, replyUnsupportedFlag)
			return
		}
	}
	req.Action, req.Keys = protocol.Forward, req.Args[1:2]
	c.finishWire(req, wire)
}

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
	case "HD":
		x.Hits = 1
	case "EN":
		x.Misses = 1
	case "NS", "EX", "NF":
	case "SERVER_ERROR":
		x.Failed = true
	default:
		return errOutOfStep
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
	// another must. Until then its value is empty or out of date.
	Won, Leased bool
}

// ParseMetaItem reads a whole reply to an mg with the flag v. The item borrows
// from it.
func ParseMetaItem(reply []byte) (item MetaItem, ok bool) {
	if string(reply) == "EN\r\n" {
		return MetaItem{TTL: -1}, true
	}
	line, block, _ := bytes.Cut(reply, []byte(crlf))
	line, isValue := bytes.CutPrefix(line, []byte("VA "))
	word, line, _ := bytes.Cut(line, []byte(" "))
	size, isSize := parsePlain(word, math.MaxInt32)
	item.Value, item.Found = bytes.CutSuffix(block, []byte(crlf))
	ok = isValue && isSize && item.Found && int(size) == len(item.Value)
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
		case 'X', 'Z':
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
