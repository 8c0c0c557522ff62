package memcachemove

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A mark is set in the CAS tokens that an old owner gives out for moving keys.
// Every server counts its tokens up from one, so a bare token could match another
// version of the key on the new owner. A marked one matches nothing there.
type mark uint64

// markBits are above any count that a server reaches, and spare the sign bit for
// clients that have no unsigned numbers.
const markBits = 0x7fff << 48

var crlf = []byte("\r\n")

// markOf differs by server, so that a token is also useless in a later reshard.
func markOf(place routing.Place) mark {
	return mark(xxhash.Sum64String(place.Pool.Name+" "+move.Name(place))&markBits | 1<<62)
}

func showsToken(command *protocol.Command) bool {
	return command.Name == "gets" || command.Name == "gats" || command.Shape == protocol.Meta
}

// strip returns a request with its token as the old owner knows it, or nil if it
// has none with this mark.
func (m mark) strip(op *stage.Op) []byte {
	at, prefix := len(op.Args)-1, ""
	if op.Command.Shape == protocol.Meta {
		flags := memcache.MetaFlags(op.Args)
		i := memcache.FindFlag(flags, 'C')
		if i < 0 {
			return nil
		}
		at, prefix = len(op.Args)-len(flags)+i, "C"
	} else if op.Command.Name != "cas" {
		return nil
	}
	token, err := strconv.ParseUint(string(op.Args[at][len(prefix):]), 10, 64)
	if err != nil || mark(token&markBits) != m {
		return nil
	}
	words := slices.Clone(op.Args)
	words[at] = strconv.AppendUint([]byte(prefix), token&^markBits, 10)
	return memcache.Reword(op.Wire, words)
}

func (m mark) onReplies(done stage.Done) stage.Done {
	return func(result stage.Result) {
		if result.Err == nil && !result.Failed {
			result.Reply = m.apply(result.Reply)
		}
		done(result)
	}
}

// apply marks the tokens in a whole reply to gets, gats or a meta command.
func (m mark) apply(reply []byte) []byte {
	marked := make([]byte, 0, len(reply)+len("9223372036854775807"))
	for len(reply) > 0 {
		line, rest, _ := bytes.Cut(reply, crlf)
		words := bytes.Split(line, []byte(" "))
		var size []byte
		switch code := string(words[0]); {
		case code == "VALUE" && len(words) == 5:
			size, words[4] = words[3], m.appendToken(nil, words[4])
		case code == "VA" && len(words) > 1:
			size = words[1]
			fallthrough
		case code == succeeded:
			for i, word := range words {
				if token, ok := bytes.CutPrefix(word, []byte("c")); ok {
					words[i] = m.appendToken([]byte("c"), token)
				}
			}
		}
		block := 0
		if n, err := strconv.ParseUint(string(size), 10, 31); err == nil {
			block = min(int(n)+len(crlf), len(rest))
		}
		marked = append(append(append(marked, bytes.Join(words, []byte(" "))...), crlf...), rest[:block]...)
		reply = rest[block:]
	}
	return marked
}

func (m mark) appendToken(dst, word []byte) []byte {
	token, err := strconv.ParseUint(string(word), 10, 64)
	if err != nil || token&markBits != 0 {
		return append(dst, word...)
	}
	return strconv.AppendUint(dst, token|uint64(m), 10)
}
