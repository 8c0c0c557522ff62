package memcache

import (
	"bytes"
	"math"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// findToken returns the word of a request that holds its CAS token, or -1, and what
// comes before the number there.
func findToken(req *protocol.Request) (at int, prefix string) {
	switch cmd := lookup(req.Args[0]); {
	case cmd.syntax == checkedStorage:
		return len(req.Args) - 1, ""
	case cmd.meta != nil:
		flags := MetaFlags(req.Args)
		if i := FindFlag(flags, 'C'); i >= 0 {
			return len(req.Args) - len(flags) + i, "C"
		}
	}
	return -1, ""
}

// Token returns a request's CAS token, or 0.
func Token(req *protocol.Request) (token uint64) {
	if at, prefix := findToken(req); at >= 0 {
		token, _ = parsePlain(req.Args[at][len(prefix):], math.MaxUint64)
	}
	return token
}

// MapToken returns req with its CAS token changed, or nil if it has none or that stays.
func MapToken(req *protocol.Request, change func(uint64) uint64) []byte {
	at, prefix := findToken(req)
	if at < 0 {
		return nil
	}
	token := Token(req)
	changed := change(token)
	if changed == token {
		return nil
	}
	words := slices.Clone(req.Args)
	words[at] = strconv.AppendUint([]byte(prefix), changed, 10)
	return reword(req, words)
}

// AppendMappedTokens appends a whole reply to a command that is protocol.ShowsTokens,
// with its tokens changed.
func AppendMappedTokens(dst, reply []byte, change func(uint64) uint64) []byte {
	dst = slices.Grow(dst, len(reply)+maxPlainLength)
	mapped := func(start, end int) {
		token, _ := parsePlain(reply[start:end], math.MaxUint64)
		dst, reply = strconv.AppendUint(append(dst, reply[:start]...), change(token), 10), reply[end:]
	}
	if hasPrefix(reply, "VA ") || hasPrefix(reply, "HD ") {
		if start, end, found := findReplyFlag(reply, 'c'); found {
			mapped(start+len(" c"), end)
		}
		return append(dst, reply...)
	}
	for hasPrefix(reply, "VALUE ") { // key, flags, size and token
		line := reply[:bytes.IndexByte(reply, '\n')-1]
		space := bytes.LastIndexByte(line, ' ')
		size, _ := parsePlain(line[bytes.LastIndexByte(line[:space], ' ')+1:space], math.MaxInt32)
		mapped(space+1, len(line))
		block := min(int(size)+2*len(crlf), len(reply))
		dst, reply = append(dst, reply[:block]...), reply[block:]
	}
	return append(dst, reply...)
}
