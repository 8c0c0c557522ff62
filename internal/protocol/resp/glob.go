package resp

import "bytes"

// Matches reports whether a key fits a pattern of KEYS or SCAN, as Redis reads those.
func Matches(pattern, key []byte) bool {
	p, k := 0, 0
	starP, starK := -1, 0 // where to try again: after the last star, with one more byte taken
	for k < len(key) {
		if p < len(pattern) && pattern[p] == '*' {
			p++
			starP, starK = p, k
		} else if size, fits := matchByte(pattern[p:], key[k]); fits {
			p, k = p+size, k+1
		} else if starP >= 0 {
			starK++
			p, k = starP, starK
		} else {
			return false
		}
	}
	return len(bytes.TrimLeft(pattern[p:], "*")) == 0
}

// matchByte tries the first item of a pattern, and returns its size.
func matchByte(pattern []byte, b byte) (size int, fits bool) {
	switch {
	case len(pattern) == 0:
		return 0, false
	case pattern[0] == '?':
		return 1, true
	case pattern[0] == '\\' && len(pattern) > 1:
		return 2, pattern[1] == b
	case pattern[0] != '[':
		return 1, pattern[0] == b
	}
	at, negated := 1, len(pattern) > 1 && pattern[1] == '^'
	if negated {
		at++
	}
	for at < len(pattern) && pattern[at] != ']' {
		switch rest := pattern[at:]; {
		case rest[0] == '\\' && len(rest) > 1:
			at, fits = at+2, fits || rest[1] == b
		case len(rest) > 2 && rest[1] == '-':
			at, fits = at+3, fits || min(rest[0], rest[2]) <= b && b <= max(rest[0], rest[2])
		default:
			at, fits = at+1, fits || rest[0] == b
		}
	}
	return min(at+1, len(pattern)), fits != negated
}

// WithAnyEnding returns a pattern for all that this one matches, whatever follows, and perhaps more.
func WithAnyEnding(pattern []byte) []byte {
	if at := bytes.IndexAny(pattern, `[\`); at >= 0 { // either may be unfinished, and take the star in
		pattern = pattern[:at]
	}
	return append(bytes.Clone(pattern), '*')
}

// PatternsAt returns where the words of a KEYS or SCAN have patterns. The last one counts.
func PatternsAt(args [][]byte) (positions []int) {
	if isWord(args[0], "keys") {
		return []int{1}
	}
	for i := 2; i+1 < len(args); i += 2 {
		if isOption(args[i], "match") {
			positions = append(positions, i+1)
		}
	}
	return positions
}
