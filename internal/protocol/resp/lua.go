package resp

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// A server runs a script's commands out of the proxy's sight. So the proxy reads the
// source for what it could not allow, as far as that is spelled out.

const (
	maxKeptNames      = 256
	maxScriptNameSize = 512
)

// An Outline is what a Lua script shows of the commands that it runs.
type Outline struct {
	Selects bool
	names   []ScriptName
	unkept  []byte // the source, if it has too many names to keep
}

// Names yields the texts that the script may use for keys, other than those that it declares.
func (o Outline) Names(yield func(ScriptName) bool) {
	if o.unkept != nil {
		readScript(o.unkept, yield)
	} else {
		slices.Values(o.names)(yield)
	}
}

// A ScriptName is a concatenation.
type ScriptName struct {
	list  string // KEYS or ARGV, if it starts with one of those
	index int    // from 1
	text  string // the rest, with a digit for each part that is computed
}

// With returns the name in a call with such keys and arguments.
func (n ScriptName) With(keys, arguments [][]byte) []byte {
	if n.list == "" {
		return []byte(n.text)
	}
	if n.list == "ARGV" {
		keys = arguments
	}
	if n.index < 1 || n.index > len(keys) {
		return nil
	}
	start := keys[n.index-1]
	return append(slices.Clip(start[:min(len(start), maxScriptNameSize)]), n.text...)
}

// OutlineOf takes any bytes, in one pass, and may keep them.
func OutlineOf(source []byte) (o Outline) {
	o.Selects = readScript(source, func(name ScriptName) bool {
		switch {
		case o.unkept != nil || slices.Contains(o.names, name):
		case len(o.names) == maxKeptNames:
			o.names, o.unkept = nil, source
		default:
			o.names = append(o.names, name)
		}
		return true
	})
	return o
}

func readScript(source []byte, yield func(ScriptName) bool) (selects bool) {
	l := luaReader{rest: source}
	for l.next(); !l.ended; {
		var called *command
		if !l.quoted && bytes.HasSuffix(l.token, []byte("call")) { // or pcall, or an alias such as rcall
			if l.next(); !l.take("(") && !l.take(",") || !l.quoted {
				continue
			}
			called = lookUp(l.token)
			selects = selects || called != nil && called.Verb == verb.Select
			l.next()
			l.take(",")
		}
		name, ok := l.name()
		switch {
		case !ok, called != nil && called.Verb == verb.Publish:
		case name.text == "" && (name.list != "ARGV" || called == nil): // a declared key, or a value
		case !yield(name):
			return selects
		}
	}
	return selects
}

// A luaReader is at one token.
type luaReader struct {
	rest          []byte
	token         []byte // without its quotes; escapes stay as they are
	quoted, ended bool
}

// name reads at least one token, and a whole concatenation if one starts here.
func (l *luaReader) name() (n ScriptName, ok bool) {
	var text []byte
	switch {
	case l.quoted:
		text = l.operand(text)
	case l.is("KEYS"), l.is("ARGV"):
		n.list = string(l.token)
		if l.next(); !l.take("[") {
			return n, false
		}
		n.index, _ = strconv.Atoi(string(l.token))
		if l.next(); !l.take("]") {
			return n, false
		}
	case l.take(".."): // it follows something that is computed
		for l.operand(nil); l.take(".."); {
			l.operand(nil)
		}
		return n, false
	default:
		l.next()
		return n, false
	}
	for l.take("..") {
		text = l.operand(text)
	}
	n.text = string(text)
	return n, true
}

// operand appends a string, or a stand-in for an expression such as #a.b(c)[d].
func (l *luaReader) operand(text []byte) []byte {
	part := l.token
	if l.quoted {
		l.next()
	} else {
		part = []byte("0")
		l.take("#")
		for more := true; more; more = l.take(".") || l.take(":") {
			if !l.is("(") {
				l.next()
			}
			for depth := 0; !l.ended && (depth > 0 || l.is("(") || l.is("[")); l.next() {
				if l.is("(") || l.is("[") {
					depth++
				} else if l.is(")") || l.is("]") {
					depth--
				}
			}
		}
	}
	return append(text, part[:min(len(part), maxScriptNameSize-len(text))]...)
}

func (l *luaReader) is(token string) bool { return !l.quoted && string(l.token) == token }

func (l *luaReader) take(token string) (taken bool) {
	if taken = l.is(token); taken {
		l.next()
	}
	return taken
}

func (l *luaReader) next() {
	for l.rest = bytes.TrimSpace(l.rest); bytes.HasPrefix(l.rest, []byte("--")); l.rest = bytes.TrimSpace(l.rest) {
		if l.rest = l.rest[2:]; !l.longString() {
			_, l.rest, _ = bytes.Cut(l.rest, []byte("\n"))
		}
	}
	l.token, l.ended = nil, len(l.rest) == 0
	if l.quoted = l.longString(); l.quoted || l.ended {
		return
	}
	size := 1
	switch first := l.rest[0]; {
	case first == '"' || first == '\'':
		for ; size < len(l.rest) && l.rest[size] != first; size++ {
			if l.rest[size] == '\\' {
				size++
			}
		}
		l.token, l.rest, l.quoted = l.rest[1:min(size, len(l.rest))], l.rest[min(size+1, len(l.rest)):], true
		return
	case bytes.HasPrefix(l.rest, []byte("..")):
		size = 2
	case isLuaLetter(first):
		for size < len(l.rest) && isLuaLetter(l.rest[size]) {
			size++
		}
	}
	l.token, l.rest = l.rest[:size], l.rest[size:]
}

func isLuaLetter(b byte) bool {
	return b == '_' || b >= '0' && b <= '9' || b|0x20 >= 'a' && b|0x20 <= 'z'
}

// longString reads one such as [==[text]==], if it starts here.
func (l *luaReader) longString() bool {
	inner, opens := bytes.CutPrefix(l.rest, []byte("["))
	if !opens {
		return false
	}
	level := inner[:len(inner)-len(bytes.TrimLeft(inner, "="))]
	if inner, opens = bytes.CutPrefix(inner[len(level):], []byte("[")); opens {
		l.token, l.rest, _ = bytes.Cut(inner, slices.Concat([]byte("]"), level, []byte("]")))
	}
	return opens
}
