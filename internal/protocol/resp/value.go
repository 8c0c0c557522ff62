package resp

import (
	"bytes"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A Value is one whole reply, or one item of it, as Scan has framed it. What its
// methods return borrows from it. Asked for what it is not, it gives a zero value,
// and so does the nil Value.
type Value []byte

// An Error is the text of an error reply, which starts with its code.
type Error string

func (e Error) Error() string { return string(e) }

// split cuts v into its type byte, the rest of its first line, and what follows.
func (v Value) split() (kind byte, line, rest []byte) {
	if len(v) == 0 {
		return 0, nil, nil
	}
	line, rest, _ = bytes.Cut(v[1:], []byte("\r\n"))
	return v[0], line, rest
}

// IsNull reports whether v is a null of either version of the protocol.
func (v Value) IsNull() bool {
	switch string(v) {
	case "$-1\r\n", "*-1\r\n", "_\r\n":
		return true
	}
	return false
}

// Err returns an Error if v is an error reply.
func (v Value) Err() error {
	if len(v) == 0 || v[0] != '-' && v[0] != '!' {
		return nil
	}
	return Error(v.Bytes())
}

// Bytes returns the text of a string, number or error. It is nil for a null, and
// not for an empty string.
func (v Value) Bytes() []byte {
	switch kind, line, rest := v.split(); kind {
	case '+', '-', ':', ',', '(', '#':
		return slices.Clip(line)
	case '$', '=', '!':
		if len(rest) >= crlfSize {
			return slices.Clip(rest[:len(rest)-crlfSize])
		}
	}
	return nil
}

// Text is Bytes as a string.
func (v Value) Text() string { return string(v.Bytes()) }

// Number reads an integer, or a string that spells one.
func (v Value) Number() (n int64, ok bool) { return parseInt(v.Bytes()) }

// Int is Number, with 0 for anything else.
func (v Value) Int() int64 {
	if n, ok := v.Number(); ok {
		return n
	}
	return 0
}

// Items cuts up an array, set or push. A map gives its names and values in turn.
func (v Value) Items() (items []Value) {
	kind, _, rest := v.split()
	if kind != '*' && kind != '~' && kind != '>' && kind != '%' {
		return nil
	}
	var codec Codec
	for len(rest) > 0 {
		size, done, _ := codec.Scan(&protocol.Exchange{}, rest)
		if !done {
			break
		}
		items, rest = append(items, rest[:size:size]), rest[size:]
	}
	return items
}

// Words returns the Bytes of each item.
func (v Value) Words() (words [][]byte) {
	for _, item := range v.Items() {
		words = append(words, item.Bytes())
	}
	return words
}

// Fields reads a map, or an array that alternates names and values.
func (v Value) Fields() map[string]Value {
	fields := map[string]Value{}
	for items := v.Items(); len(items) >= 2; items = items[2:] {
		fields[items[0].Text()] = items[1]
	}
	return fields
}

// Field returns one of Fields, or nil.
func (v Value) Field(name string) Value { return v.Fields()[name] }

// Info is the name:value lines of a reply to INFO or CLUSTER INFO.
type Info map[string]string

// Info reads such a reply.
func (v Value) Info() Info {
	info := make(Info, bytes.Count(v, []byte{'\n'}))
	for line := range strings.Lines(v.Text()) {
		if name, value, found := strings.Cut(strings.TrimSpace(line), ":"); found {
			info[name] = value
		}
	}
	return info
}

// Int is 0 for a field that the server's version lacks.
func (i Info) Int(name string) int64 {
	n, _ := strconv.ParseInt(i[name], 10, 64)
	return n
}
