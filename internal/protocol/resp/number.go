package resp

import "math"

// parseInt reads an integer as strictly as Redis does: no plus sign, leading
// zero, negative zero or space, all of which but the last strconv accepts.
func parseInt(text []byte) (int64, bool) {
	negative := len(text) > 0 && text[0] == '-'
	if negative {
		text = text[1:]
	}
	if len(text) == 0 || len(text) > len("9223372036854775807") {
		return 0, false
	}
	if text[0] == '0' {
		return 0, len(text) == 1 && !negative
	}
	var value uint64
	for _, char := range text {
		if char-'0' > 9 {
			return 0, false
		}
		value = value*10 + uint64(char-'0')
	}
	if negative {
		return -int64(value), value <= -math.MinInt64
	}
	return int64(value), value <= math.MaxInt64
}

// plainLength reads the usual header, a type byte at in[at], a small positive
// number and CRLF, and returns the offset after it. It returns a zero offset
// for anything else, which is left to slower code that knows every case.
func plainLength(in []byte, at int) (length, next int) {
	for next = at + 1; next+1 < len(in) && next-at < 10; next++ {
		if digit := in[next] - '0'; digit <= 9 {
			length = length*10 + int(digit)
		} else if in[next] == '\r' && in[next+1] == '\n' && in[at+1] > '0' {
			return length, next + 2
		} else {
			break
		}
	}
	return 0, 0
}
