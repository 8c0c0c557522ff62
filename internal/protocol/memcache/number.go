package memcache

import (
	"bytes"
	"math"
)

// memcached reads numbers with strtol and strtoul, so it takes a sign, white
// space before the digits and anything at all after white space behind them.
// Its 32-bit fields then keep the low bits. The functions here agree with it.

// maxPlainLength is the length of the longest 64-bit number without padding.
const maxPlainLength = len("18446744073709551615")

// parseDigits reads the digits at the start of text. It fails if there are
// none, or if they overflow.
func parseDigits(text []byte) (n uint64, length int, ok bool) {
	for _, b := range text {
		digit := uint64(b - '0')
		if digit > 9 {
			break
		}
		if n >= math.MaxUint64/10 && (n > math.MaxUint64/10 || digit > math.MaxUint64%10) {
			return 0, 0, false
		}
		n = n*10 + digit
		length++
	}
	return n, length, length > 0
}

// parsePlain reads a word of digits only, which every memcached reads alike.
func parsePlain(word []byte, limit uint64) (uint64, bool) {
	n, length, ok := parseDigits(word)
	return n, ok && length == len(word) && length <= maxPlainLength && n <= limit
}

func parseMagnitude(word []byte) (n uint64, negative, ok bool) {
	for len(word) > 0 && isSpace(word[0]) {
		word = word[1:]
	}
	if len(word) > 0 && (word[0] == '-' || word[0] == '+') {
		negative, word = word[0] == '-', word[1:]
	}
	n, length, ok := parseDigits(word)
	return n, negative, ok && (length == len(word) || isSpace(word[length]))
}

func isSpace(b byte) bool { return b >= '\t' && b <= '\r' }

func parseSigned(word []byte) (int64, bool) {
	n, negative, ok := parseMagnitude(word)
	if negative {
		return -int64(n), ok && n <= -math.MinInt64
	}
	return int64(n), ok && n <= math.MaxInt64
}

func parseUnsigned(word []byte) (uint64, bool) {
	n, negative, ok := parseMagnitude(word)
	if negative {
		n = -n
	}
	return n, ok && (n <= math.MaxInt64 || bytes.IndexByte(word, '-') < 0)
}

// signed reads an expiry time or a length, noting if it must be re-encoded.
func (c *Codec) signed(word []byte) (int32, bool) {
	// Padding with zeros could take a gat line past what touchRetrievalKeys allows for.
	if n, ok := parsePlain(word, math.MaxInt32); ok && len(word) <= len("2147483647") {
		return int32(n), true
	}
	c.canonical = false
	n, ok := parseSigned(word)
	return int32(n), ok
}

// unsigned reads a field of the bits in mask, noting if it must be re-encoded.
func (c *Codec) unsigned(word []byte, mask uint64) (uint64, bool) {
	if n, ok := parsePlain(word, mask); ok {
		return n, true
	}
	c.canonical = false
	n, ok := parseUnsigned(word)
	return n & mask, ok
}
