package memcache

import (
	"bytes"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// The functions here take requests as the parser would forward them.

// MaxRelativeExptime is the most seconds that memcached does not read as a date.
const MaxRelativeExptime = 30 * 24 * 60 * 60

// reword returns a request's wire with other words on its first line.
func reword(req *protocol.Request, words [][]byte) []byte {
	_, data, _ := bytes.Cut(req.Wire, []byte(crlf))
	return slices.Concat(bytes.Join(words, []byte(" ")), []byte(crlf), data)
}

// readExptime also returns the seconds that it leaves.
func readExptime(word []byte) (exptime, ttl int64) {
	if exptime, _ = parseSigned(word); exptime > MaxRelativeExptime {
		return exptime, exptime - time.Now().Unix()
	}
	return exptime, exptime
}

// ShortenTTL returns a protocol.CacheTTL with less to live, or nil for no change. It
// leaves at least 2 seconds, since 1 may mean at once.
func ShortenTTL(req *protocol.Request, by protocol.Cut) []byte {
	at, letter := exptimeAt[lookup(req.Args[0]).syntax], 0
	if req.Command.Shape == protocol.Meta {
		flags := MetaFlags(req.Args)
		at, letter = len(req.Args)-len(flags)+FindFlag(flags, 'T'), len("T")
	}
	exptime, ttl := readExptime(req.Args[at][letter:])
	if ttl != exptime {
		ttl-- // part of this second has passed
	}
	cut := by(ttl, 2)
	if cut == 0 {
		return nil
	}
	start := at // the spaces
	for _, word := range req.Args[:at] {
		start += len(word)
	}
	return slices.Concat(req.Wire[:start+letter], strconv.AppendInt(nil, exptime-cut, 10), req.Wire[start+len(req.Args[at]):])
}

// Rename returns req with name's keys, which must need no base64, in place of its
// own. Whatever it stores or touches lives for limit at most, unless that is zero.
func Rename(req *protocol.Request, name func(key []byte) []byte, limit time.Duration) []byte {
	cmd, seconds := lookup(req.Args[0]), int64(limit/time.Second)
	capped := func(dst, word []byte) []byte {
		if limit == 0 {
			return append(dst, word...)
		}
		exptime, ttl := readExptime(word)
		if exptime == 0 || ttl > seconds {
			exptime = seconds
		}
		return strconv.AppendInt(dst, exptime, 10)
	}
	if cmd.Shape != protocol.Meta {
		words := req.RenamedArgs(name)
		if at := exptimeAt[cmd.syntax]; at > 0 {
			words[at] = capped(nil, words[at])
		}
		return reword(req, words)
	}
	flags := MetaFlags(req.Args)
	words := slices.Clone(req.Args[:len(req.Args)-len(flags)])
	words[1] = name(req.Keys[0])
	for _, flag := range flags {
		switch flag[0] {
		case 'b':
		case 'N', 'T':
			words = append(words, capped([]byte{flag[0]}, flag[1:]))
		default:
			words = append(words, flag)
		}
	}
	stores := cmd.Is(protocol.Set) || cmd.Is(protocol.Delete) && FindFlag(flags, 'x') >= 0
	if stores && limit > 0 && FindFlag(flags, 'T') < 0 {
		words = append(words, capped([]byte("T"), nil))
	}
	return reword(req, words)
}

// RestoreKey takes the reply to a request that Rename gave the key name, and puts
// req's own key back where it is echoed. req has one key, though it may repeat it.
func RestoreKey(reply []byte, req *protocol.Request, name []byte) (restored []byte) {
	key, before := req.Args[1], " k" // a short name may be a part of any word
	if hasPrefix(reply, "ME ") {
		before = "ME "
	}
	sizes := []int{bytes.IndexByte(reply, '\n')} // the parts that name the key at their first chance
	switch cmd := lookup(req.Args[0]); {
	case cmd.Shape == protocol.NamedItems:
		exchange := protocol.Exchange{Shape: cmd.Shape}
		for range req.Keys {
			exchange.AddKey(name)
		}
		_, _, _ = new(Codec).Scan(&exchange, reply) // the pool has checked it
		key, before, sizes = req.Keys[0], "VALUE ", exchange.Sizes
	case cmd.meta != nil && FindFlag(MetaFlags(req.Args), 'b') >= 0:
		key = slices.Concat(key, []byte(" b"))
	}
	name, key = append([]byte(before), name...), append([]byte(before), key...)
	for _, size := range sizes {
		restored = append(restored, bytes.Replace(reply[:size], name, key, 1)...)
		reply = reply[size:]
	}
	return append(restored, reply...)
}

// Delays reports whether a flush_all is for later.
func Delays(req *protocol.Request) bool {
	if len(req.Args) < 2 {
		return false
	}
	_, delay := readExptime(req.Args[1])
	return delay > 0
}

// Stores returns the client flags that a write gives, or 0, and whether it chooses
// its item's CAS token.
func Stores(req *protocol.Request) (flags uint64, setsToken bool) {
	switch cmd := lookup(req.Args[0]); {
	case cmd.syntax == storage, cmd.syntax == checkedStorage:
		flags, _ = parsePlain(req.Args[2], math.MaxUint32)
	case cmd.meta != nil:
		words := MetaFlags(req.Args)
		if i := FindFlag(words, 'F'); i >= 0 {
			flags, _ = parsePlain(words[i][1:], math.MaxUint32)
		}
		setsToken = FindFlag(words, 'E') >= 0
	}
	return flags, setsToken
}

// WholeItem takes a write that replaces whatever was there, and returns what an mg
// would show once it is Stored. The item borrows from req. It reports false for any
// other write, and for one whose expiry only the server's clock can tell.
func WholeItem(req *protocol.Request) (item MetaItem, ok bool) {
	switch cmd := lookup(req.Args[0]); {
	case cmd == setCommand:
		if item.Flags, ok = parsePlain(req.Args[2], math.MaxUint32); ok {
			item.TTL, ok = parseSigned(req.Args[3])
		}
	case cmd.syntax == metaStorage:
		flags := MetaFlags(req.Args)
		ok = true
		for i := 0; ok && i < len(flags); i++ {
			switch word := flags[i]; word[0] {
			case 'F':
				item.Flags, ok = parsePlain(word[1:], math.MaxUint32)
			case 'T':
				item.TTL, ok = parseSigned(word[1:])
			default:
				ok = string(word) == "MS" || strings.IndexByte("bckOs"+cacheTTLFlag, word[0]) >= 0
			}
		}
	}
	if !ok || item.TTL < 0 || item.TTL > MaxRelativeExptime {
		return MetaItem{}, false
	}
	if item.TTL == 0 {
		item.TTL = -1
	}
	item.Found, item.Value = true, req.Wire[bytes.IndexByte(req.Wire, '\n')+1:len(req.Wire)-len(crlf)]
	return item, true
}

// Stored reports whether the reply to a set or an ms says that the item is in place.
func Stored(reply []byte) bool { return hasPrefix(reply, "STORED") || hasPrefix(reply, "HD") }

// Changed reports whether a write may have changed an item that was there, given its reply.
func Changed(req *protocol.Request, reply []byte) bool {
	for _, refusal := range [...]string{"NOT_STORED", "EX", "NS", "CLIENT_ERROR"} {
		if hasPrefix(reply, refusal) {
			return false
		}
	}
	cmd := lookup(req.Args[0])
	return cmd.meta == nil || !cmd.Is(protocol.Lookup) || FindFlag(MetaFlags(req.Args), 'T') >= 0
}

// Miss returns the reply to a read of one key that is not there.
func Miss(req *protocol.Request) []byte {
	if req.Command.Shape == protocol.Meta {
		return new(MetaItem).AppendMeta(nil, req.Args)
	}
	return replyEnd
}

// AppendWithFlag appends a meta command that has no data, with one more flag.
func AppendWithFlag(dst, wire []byte, letter byte) []byte {
	return append(append(append(dst, wire[:len(wire)-len(crlf)]...), ' ', letter), crlf...)
}

// findReplyFlag returns where a flag lies in a meta reply, from the space before it.
func findReplyFlag(reply []byte, letter byte) (start, end int, found bool) {
	line := reply[:bytes.IndexByte(reply, '\n')-1]
	if start = bytes.Index(line, []byte{' ', letter}); start < 0 || hasPrefix(line, "ME ") {
		return 0, 0, false
	}
	word, _, _ := bytes.Cut(line[start+1:], []byte(" "))
	return start, start + 1 + len(word), true
}

// CutFlag takes a flag out of a meta reply, in place.
func CutFlag(reply []byte, letter byte) []byte {
	start, end, _ := findReplyFlag(reply, letter)
	return slices.Delete(reply, start, end)
}

// EchoesEncodedKey reports whether a request gives its key in base64, and asks to have it back.
func EchoesEncodedKey(req *protocol.Request) bool {
	return req.Command.Shape == protocol.Meta && FindFlag(MetaFlags(req.Args), 'b') >= 0 && FindFlag(MetaFlags(req.Args), 'k') >= 0
}

// EncodeEcho takes the reply to an mg, and echoes the key in base64 if req has it so.
// memcached goes by how the item was stored.
func EncodeEcho(req *protocol.Request, reply []byte) []byte {
	if !EchoesEncodedKey(req) {
		return reply
	}
	start, end, found := findReplyFlag(reply, 'k')
	if !found || !bytes.Equal(reply[start+len(" k"):end], req.Keys[0]) {
		return reply
	}
	return slices.Concat(reply[:start], appendKeyFlag(nil, req.Args[1], true), reply[end:])
}

// ReplyFlags takes the reply to a read of one key, and returns the item's client flags if it shows them.
func ReplyFlags(reply []byte) (flags uint64, hit bool) {
	var word []byte
	if rest, isItem := bytes.CutPrefix(reply, []byte("VALUE ")); isItem {
		_, rest, _ = bytes.Cut(rest, []byte(" "))
		word, _, _ = bytes.Cut(rest, []byte(" "))
	} else if hasPrefix(reply, "EN") {
		return 0, false
	} else if start, end, found := findReplyFlag(reply, 'f'); found {
		word = reply[start+2 : end]
	}
	flags, _ = parsePlain(word, math.MaxUint32)
	return flags, true
}
