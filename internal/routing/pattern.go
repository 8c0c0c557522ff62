package routing

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const maxPatternSize = 128

// A Pattern describes the names of namespaces. A star stands for the bytes, if any, up
// to the next of the character that follows it, so a key starts with at most one name.
type Pattern string

func (p Pattern) check() error {
	switch text := string(p); {
	case text == "" || len(text) > maxPatternSize || !printable(text):
		return fmt.Errorf("must be 1 to %d bytes of printable text", maxPatternSize)
	case strings.HasSuffix(text, "*") || strings.Contains(text, "**"):
		return errors.New(`a star must be followed by the character that ends it, as in "user:*:"`)
	case strings.HasPrefix(text, protocol.ReservedPrefix):
		return errors.New("keys that start with " + protocol.ReservedPrefix + " are reserved for the proxy")
	}
	return nil
}

// Match returns the length of the name that key starts with, or 0.
func (p Pattern) Match(key []byte) (n int) {
	for i := range len(p) {
		switch {
		case p[i] == '*':
			skipped := bytes.IndexByte(key[n:], p[i+1])
			if skipped < 0 {
				return 0
			}
			n += skipped
		case n < len(key) && key[n] == p[i]:
			n++
		default:
			return 0
		}
	}
	return n
}

// next is Match one byte at a time: it goes from a position in p to another, or to -1.
func (p Pattern) next(at int, b byte) int {
	switch {
	case p[at] == '*' && p[at+1] == b:
		return at + 2
	case p[at] == '*':
		return at
	case p[at] == b:
		return at + 1
	}
	return -1
}

// Meets reports whether a key with that prefix can be in one of the namespaces.
func (p Pattern) Meets(prefix string) bool {
	at := 0
	for i := 0; i < len(prefix) && at >= 0 && at < len(p); i++ {
		at = p.next(at, prefix[i])
	}
	return at >= 0
}

// Divides reports whether some keys of one namespace have the prefix, and others do not.
func (p Pattern) Divides(prefix string) bool {
	n := p.Match([]byte(prefix))
	return n > 0 && n < len(prefix)
}

// overlaps reports whether some key matches both. It walks the two side by side, and only
// their own bytes lead anywhere new.
func (p Pattern) overlaps(other Pattern) bool {
	seen := map[[2]int]bool{}
	var from func(i, j int) bool
	from = func(i, j int) bool {
		if i < 0 || j < 0 || seen[[2]int{i, j}] {
			return false
		}
		if seen[[2]int{i, j}] = true; i == len(p) || j == len(other) {
			return true
		}
		a, b := p.awaited(i), other.awaited(j)
		return from(p.next(i, a), other.next(j, a)) || from(p.next(i, b), other.next(j, b))
	}
	return from(0, 0)
}

// awaited is the byte that leads on from a position.
func (p Pattern) awaited(at int) byte {
	if p[at] == '*' {
		return p[at+1]
	}
	return p[at]
}
