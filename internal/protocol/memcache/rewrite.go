package memcache

import (
	"bytes"
	"slices"
	"strconv"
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
	at := exptimeAt[lookup(req.Args[0]).syntax]
	exptime, ttl := readExptime(req.Args[at])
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
	return slices.Concat(req.Wire[:start], strconv.AppendInt(nil, exptime-cut, 10), req.Wire[start+len(req.Args[at]):])
}

// Rename returns req with name's keys, which must need no base64, in place of its
// own. Whatever it stores or touches lives for limit at most.
func Rename(req *protocol.Request, name func(key []byte) []byte, limit time.Duration) []byte {
	cmd, seconds := lookup(req.Args[0]), int64(limit/time.Second)
	capped := func(dst, word []byte) []byte {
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
	if stores && FindFlag(flags, 'T') < 0 {
		words = append(words, capped([]byte("T"), nil))
	}
	return reword(req, words)
}

// RestoreKey takes the reply to a request that Rename gave the key name, and puts
// req's own key back where it is echoed. req has one key, though it may repeat it.
func RestoreKey(reply []byte, req *protocol.Request, name []byte) (restored []byte) {
	key := req.Args[1]
	sizes := []int{bytes.IndexByte(reply, '\n')} // the parts that name the key at their first chance
	switch cmd := lookup(req.Args[0]); {
	case cmd.Shape == protocol.NamedItems:
		exchange := protocol.Exchange{Shape: cmd.Shape}
		for range req.Keys {
			exchange.AddKey(name)
		}
		_, _, _ = new(Codec).Scan(&exchange, reply) // the pool has checked it
		key, sizes = req.Keys[0], exchange.Sizes
	case cmd.meta != nil && FindFlag(MetaFlags(req.Args), 'b') >= 0:
		key = slices.Concat(key, []byte(" b"))
	}
	for _, size := range sizes {
		restored = append(restored, bytes.Replace(reply[:size], name, key, 1)...)
		reply = reply[size:]
	}
	return append(restored, reply...)
}

// MapToken returns req with its CAS token changed, or nil if it has none or that stays.
func MapToken(req *protocol.Request, change func(uint64) uint64) []byte {
	at, prefix := len(req.Args)-1, ""
	if cmd := lookup(req.Args[0]); cmd.meta != nil {
		flags := MetaFlags(req.Args)
		i := FindFlag(flags, 'C')
		if i < 0 {
			return nil
		}
		at, prefix = len(req.Args)-len(flags)+i, "C"
	} else if cmd.syntax != checkedStorage {
		return nil
	}
	words := slices.Clone(req.Args)
	if words[at] = mapToken(words[at], prefix, change); bytes.Equal(words[at], req.Args[at]) {
		return nil
	}
	return reword(req, words)
}

// MapReplyTokens changes those in a whole reply to a command that is protocol.ShowsTokens.
func MapReplyTokens(reply []byte, change func(uint64) uint64) []byte {
	mapped := make([]byte, 0, len(reply)+maxPlainLength)
	for len(reply) > 0 {
		line, rest, _ := bytes.Cut(reply, []byte(crlf))
		words := bytes.Split(line, []byte(" "))
		var size []byte
		switch code := string(words[0]); {
		case code == "VALUE" && len(words) == 5:
			size, words[4] = words[3], mapToken(words[4], "", change)
		case code == "VA" && len(words) > 1:
			size = words[1]
			fallthrough
		case code == "HD":
			for i, word := range words {
				words[i] = mapToken(word, "c", change)
			}
		}
		block := 0
		if n, ok := parsePlain(size, uint64(len(rest))); ok {
			block = min(int(n)+len(crlf), len(rest))
		}
		mapped = append(append(append(mapped, bytes.Join(words, []byte(" "))...), crlf...), rest[:block]...)
		reply = rest[block:]
	}
	return mapped
}

// mapToken leaves a word alone unless it is prefix and a number.
func mapToken(word []byte, prefix string, change func(uint64) uint64) []byte {
	digits, found := bytes.CutPrefix(word, []byte(prefix))
	if token, err := strconv.ParseUint(string(digits), 10, 64); found && err == nil {
		return strconv.AppendUint([]byte(prefix), change(token), 10)
	}
	return word
}
