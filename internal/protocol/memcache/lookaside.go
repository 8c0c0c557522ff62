package memcache

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// EffectOf takes a protocol.Write. For one that Fills, it also returns the value.
func EffectOf(req *protocol.Request) (effect protocol.Effect, value []byte) {
	switch cmd := lookup(req.Args[0]); {
	case cmd == setCommand:
		effect = protocol.Stores
	case cmd.syntax == storage && cmd.Is(protocol.Set):
		effect = protocol.Adds
	case cmd.syntax == metaStorage:
		effect = metaEffect(MetaFlags(req.Args))
	case cmd.syntax == touch, cmd.syntax == touchRetrieval:
		return touchEffect(req.Args[exptimeAt[cmd.syntax]]), nil
	case cmd.Is(protocol.Lookup):
		flags := MetaFlags(req.Args)
		if i := FindFlag(flags, 'T'); i >= 0 {
			return touchEffect(flags[i][1:]), nil
		}
		return protocol.Keeps, nil
	}
	if effect.Fills() {
		_, value, _ = bytes.Cut(req.Wire, []byte(crlf))
	}
	return effect, value
}

func metaEffect(flags [][]byte) protocol.Effect {
	switch mode := FindFlag(flags, 'M'); {
	case mode >= 0 && flags[mode][1] == 'E':
		return protocol.Adds
	case mode >= 0 && flags[mode][1] != 'S', FindFlag(flags, 'C') >= 0:
		return protocol.Alters
	}
	return protocol.Stores
}

func touchEffect(word []byte) protocol.Effect {
	if exptime, ttl := readExptime(word); exptime != 0 && ttl <= 0 {
		return protocol.Alters
	}
	return protocol.Keeps
}

// Missed returns the keys that a reply to a protocol.Lookup leaves its reader to load.
func Missed(req *protocol.Request, reply []byte) (keys [][]byte) {
	if req.Command.Shape == protocol.Meta {
		if _, _, won := findReplyFlag(reply, 'W'); won || hasPrefix(reply, "EN") {
			return req.Keys
		}
		return nil
	}
	exchange := protocol.Exchange{Shape: protocol.NamedItems}
	for _, key := range req.Keys {
		exchange.AddKey(key)
	}
	_, _, _ = new(Codec).Scan(&exchange, reply) // the pool has checked it
	for i, size := range exchange.Sizes {
		if size == 0 {
			keys = append(keys, req.Keys[i])
		}
	}
	return keys
}

// Refusal returns the reply to a write that Adds, when its key is taken.
func Refusal(req *protocol.Request) []byte {
	if req.Command.Shape != protocol.Meta {
		return []byte("NOT_STORED\r\n")
	}
	return append(new(MetaItem).appendWriteFlags([]byte("NS"), req.Args), crlf...)
}

// Withhold takes a write that Stores, and returns one whose item has already expired.
// That draws the same reply, and leaves the key absent.
func Withhold(req *protocol.Request) []byte {
	words := slices.Clone(req.Args)
	if req.Command.Shape != protocol.Meta {
		words[exptimeAt[storage]] = []byte("-1")
		return reword(req, words)
	}
	flags := slices.DeleteFunc(MetaFlags(words), func(flag []byte) bool { return flag[0] == 'T' })
	return reword(req, slices.Concat(words[:3], flags, [][]byte{[]byte("T-1")}))
}
