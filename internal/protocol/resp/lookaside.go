package resp

import (
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A fill is a row of the table of commands that store whole strings.
type fill struct {
	effect protocol.Effect // unless an option changes it
	first  int             // the first key's position; any others follow with their values
	value  int             // from a key to its value
	// options says that SET's options may follow the last value.
	options bool
	// old says that the reply is the old value. If not, it is one of these, by effect.
	old             bool
	stored, refused string
}

const (
	replyStored = "+OK\r\n"
	replyOne    = ":1\r\n"
	replyZero   = ":0\r\n"
)

var fills = map[string]fill{
	"set":    {effect: protocol.Stores, first: 1, value: 1, options: true, stored: replyStored},
	"setex":  {effect: protocol.Stores, first: 1, value: 2, stored: replyStored},
	"psetex": {effect: protocol.Stores, first: 1, value: 2, stored: replyStored},
	"getset": {effect: protocol.Stores, first: 1, value: 1, old: true},
	"mset":   {effect: protocol.Stores, first: 1, value: 1, stored: replyStored},
	"msetex": {effect: protocol.Stores, first: 2, value: 1, options: true, stored: replyOne, refused: replyZero},
	"setnx":  {effect: protocol.Adds, first: 1, value: 1, refused: replyZero},
	"msetnx": {effect: protocol.Adds, first: 1, value: 1, refused: replyZero},
}

// fillOf reports false for any other command, and for one that the server would refuse.
func fillOf(req *protocol.Request) (f fill, ok bool) {
	if f, ok = fills[req.Command.Name]; !ok || len(req.Keys) == 0 {
		return f, false
	}
	end := f.first + (f.value+1)*len(req.Keys)
	if end > len(req.Args) || !f.options && end < len(req.Args) || f.value == 2 && !isLife(req.Args[2]) {
		return f, false
	}
	expires := false
	for rest := req.Args[end:]; len(rest) > 0; rest = rest[1:] {
		option := strings.ToLower(string(rest[0]))
		switch _, isTime := timeOptions[option]; {
		case option == "nx":
			f.effect = protocol.Adds
		case option == "get" && f.first == 1:
			f.old = true
		case option == "keepttl" && !expires:
			expires = true
		case isTime && !expires && len(rest) > 1 && isLife(rest[1]):
			expires, rest = true, rest[1:]
		default:
			return f, false
		}
	}
	// With NX and GET, no reply says both that the key is absent and that it was not set.
	return f, !f.old || f.effect == protocol.Stores
}

func isLife(word []byte) bool {
	n, ok := parseInt(word)
	return ok && n > 0 && n <= maxTime
}

// EffectOf takes a protocol.Write. For one that Fills, it also returns each key's value.
func EffectOf(req *protocol.Request) (effect protocol.Effect, values [][]byte) {
	if f, ok := fillOf(req); ok {
		for i := range req.Keys {
			values = append(values, req.Args[f.first+i*(f.value+1)+f.value])
		}
		return f.effect, values
	}
	switch name := req.Command.Name; {
	case name == "getex", name == "persist", (name == "expire" || name == "pexpire") && isLife(req.Args[2]):
		return protocol.Keeps, nil
	}
	return protocol.Alters, nil
}

// Missed returns the keys of which a reply says that they have no string.
func Missed(req *protocol.Request, reply Value) (keys [][]byte) {
	if !req.Command.Is(protocol.Get) && req.Command.Name != "getex" {
		return nil
	}
	items := []Value{reply}
	if req.Command.Shape == protocol.Items {
		items = reply.Items()
	}
	for i, item := range items {
		if item.IsNull() && i < len(req.Keys) {
			keys = append(keys, req.Keys[i])
		}
	}
	return keys
}

// Refusal returns the reply to a write that Adds, when its key is taken.
func Refusal(req *protocol.Request, v Version) []byte {
	if f, _ := fillOf(req); f.refused != "" {
		return []byte(f.refused)
	}
	return v.Null(nil)
}

// Withhold takes a write that Stores, and returns commands that do the same except that
// they delete the dropped keys. The last one's reply is the write's, unless reply is set.
func Withhold(req *protocol.Request, dropped func(key []byte) bool) (commands [][]byte, reply []byte) {
	f, _ := fillOf(req)
	if f.old {
		return [][]byte{AppendCommand(nil, []byte("GETDEL"), req.Keys[0])}, nil
	}
	deletion, rest, kept := [][]byte{[]byte("DEL")}, slices.Clone(req.Args[:f.first]), 0
	for i, key := range req.Keys {
		if dropped(key) {
			deletion = append(deletion, key)
		} else {
			rest, kept = append(rest, req.Args[f.first+2*i:][:2]...), kept+1
		}
	}
	if commands = [][]byte{AppendCommand(nil, deletion...)}; kept == 0 {
		return commands, []byte(f.stored)
	}
	if f.first == 2 {
		rest[1] = strconv.AppendInt(nil, int64(kept), 10)
	}
	return append(commands, AppendCommand(nil, append(rest, req.Args[f.first+2*len(req.Keys):]...)...)), nil
}

// Queued returns the commands between a transaction's MULTI and its EXEC.
func Queued(transaction []byte) (commands [][]byte) {
	all := Value(slices.Concat([]byte("*0\r\n"), transaction)).Items() // Items does not count
	for _, command := range all[1 : len(all)-1] {
		commands = append(commands, command)
	}
	return commands
}
