package top

import (
	"bytes"
	"strings"
	"unicode/utf8"
)

// What can be told from one key: which of its words are ids, and where its segments end.

const (
	star = "*"
	// A pattern has so many segments of so many bytes. The rest is starred.
	maxSegments    = 8
	maxSegmentSize = 48
	// otherSeparators divide a key that has no colon.
	otherSeparators = "/|._-# "
)

// separatorOf returns 0 for a pattern of one segment.
func separatorOf(pattern string) byte {
	if strings.Contains(pattern, ":") {
		return ':'
	}
	if i := strings.IndexAny(pattern, otherSeparators); i >= 0 {
		return pattern[i]
	}
	return 0
}

// appendPattern appends a key with its ids starred. The result is valid UTF-8, and not empty.
func appendPattern(dst, key []byte, cut bool) []byte {
	var space [256]byte
	rest := appendWords(space[:0], key)
	separator := byte(':')
	if bytes.IndexByte(rest, ':') < 0 {
		if i := bytes.IndexAny(rest, otherSeparators); i >= 0 {
			separator = rest[i]
		}
	}
	for n := 1; ; n++ {
		segment, after, more := bytes.Cut(rest, []byte{separator})
		if more && n == maxSegments || !more && cut || len(key) == 0 {
			return append(dst, star...)
		}
		if len(segment) > maxSegmentSize || !isText(segment) {
			segment = []byte(star)
		}
		if dst = append(dst, segment...); !more {
			return dst
		}
		dst, rest = append(dst, separator), after
	}
}

func isText(segment []byte) bool {
	for _, c := range segment {
		if c < ' ' {
			return false
		}
	}
	return utf8.Valid(segment)
}

// appendWords appends a key with a star for each id in it.
func appendWords(dst, key []byte) []byte {
	const (
		shortestHex   = 8
		shortestToken = 16
		tokenDigits   = 3
	)
	for len(key) > 0 {
		if startsWithUUID(key) {
			dst, key = append(dst, star...), key[len(uuidShape):]
			continue
		}
		size, digits, hex, stem := 0, 0, 0, 0
		for ; size < len(key) && (isDigit(key[size]) || isLetter(key[size])); size++ {
			if isHex(key[size]) {
				hex++
			}
			if isDigit(key[size]) {
				digits++
			} else {
				stem = size + 1
			}
		}
		switch {
		case size == 0:
			dst, size = append(dst, key[0]), 1
		case digits == size, hex == size && size >= shortestHex, size >= shortestToken && digits-(size-stem) >= tokenDigits:
			dst = append(dst, star...)
		case stem < size && (key[0] != 'v' || stem > 1 || digits > 2): // user17, but not v2
			dst = append(append(dst, key[:stem]...), star...)
		default:
			dst = append(dst, key[:size]...)
		}
		key = key[size:]
	}
	return dst
}

const uuidShape = "00000000-0000-0000-0000-000000000000"

func startsWithUUID(key []byte) bool {
	if len(key) < len(uuidShape) {
		return false
	}
	for i := range len(uuidShape) {
		if uuidShape[i] == '-' && key[i] != '-' || uuidShape[i] != '-' && !isHex(key[i]) {
			return false
		}
	}
	return true
}

func isDigit(c byte) bool  { return c-'0' < 10 }
func isLetter(c byte) bool { return (c|0x20)-'a' < 26 }
func isHex(c byte) bool    { return isDigit(c) || (c|0x20)-'a' < 6 }
