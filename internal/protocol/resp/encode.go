package resp

import (
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// appendHeader appends a type and a number. Most are the lengths of keys, for which
// strconv would cost more than the rest of the encoding.
func appendHeader(dst []byte, kind byte, number int64) []byte {
	switch n := uint64(number); {
	case n < 10:
		return append(dst, kind, '0'+byte(n), '\r', '\n')
	case n < 100:
		return append(dst, kind, '0'+byte(n/10), '0'+byte(n%10), '\r', '\n')
	}
	return append(strconv.AppendInt(append(dst, kind), number, 10), '\r', '\n')
}

// AppendInt appends an integer.
func AppendInt(dst []byte, number int64) []byte { return appendHeader(dst, ':', number) }

// AppendArray opens an array.
func AppendArray(dst []byte, items int) []byte { return appendHeader(dst, '*', int64(items)) }

// AppendBulk appends each word as a bulk string.
func AppendBulk[Word string | []byte](dst []byte, words ...Word) []byte {
	for _, word := range words {
		dst = append(append(appendHeader(dst, '$', int64(len(word))), word...), '\r', '\n')
	}
	return dst
}

// An error may quote a client, and a line break in it would make two replies.
var oneLine = strings.NewReplacer("\r", " ", "\n", " ")

// AppendError appends an error, whose message starts with its code.
func AppendError(dst []byte, message string) []byte {
	return append(append(append(dst, '-'), oneLine.Replace(message)...), '\r', '\n')
}

// AppendCommand appends words as an array of bulk strings, the form of a request.
func AppendCommand[Word string | []byte](dst []byte, words ...Word) []byte {
	return AppendBulk(AppendArray(dst, len(words)), words...)
}

// AppendScript appends a request to run a script with EVAL or one of its kin.
func AppendScript(dst []byte, command, script string, keys [][]byte, args ...[]byte) []byte {
	head := [][]byte{[]byte(command), []byte(script), strconv.AppendInt(nil, int64(len(keys)), 10)}
	return AppendCommand(dst, slices.Concat(head, keys, args)...)
}

// Version is 2 or 3, and appends the types in which those versions of RESP differ.
type Version int

// Null is a missing string.
func (v Version) Null(dst []byte) []byte {
	if v == 3 {
		return append(dst, "_\r\n"...)
	}
	return append(dst, "$-1\r\n"...)
}

// Misses is the reply to a protocol.Lookup that finds none of its keys.
func (v Version) Misses(dst []byte, shape protocol.Shape, keys int) []byte {
	if shape != protocol.Items {
		return v.Null(dst)
	}
	return append(AppendArray(dst, keys), slices.Repeat(v.Null(nil), keys)...)
}

// Map opens a map.
func (v Version) Map(dst []byte, pairs int) []byte {
	if v == 3 {
		return appendHeader(dst, '%', int64(pairs))
	}
	return AppendArray(dst, 2*pairs)
}

// Aggregate opens a set or a push, by its RESP3 type.
func (v Version) Aggregate(dst []byte, kind byte, items int) []byte {
	if v == 3 {
		return appendHeader(dst, kind, int64(items))
	}
	return AppendArray(dst, items)
}

// Text is a string for people to read.
func (v Version) Text(dst []byte, text string) []byte {
	if v == 3 {
		return append(appendHeader(dst, '=', int64(len("txt:")+len(text))), "txt:"+text+"\r\n"...)
	}
	return AppendBulk(dst, text)
}
