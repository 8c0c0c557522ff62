package counter

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A head is what a split counter's key holds. This is a stored format:
//
//	~cacheproxy:split:GENERATION:LAYOUT:SALT,SALT,…:NUMBER
type head struct {
	generation string   // random, so that no part's name is ever used again
	layout     string   // changes with the pool's ways and servers
	salts      []string // one for each part, chosen to place it
	number     []byte
}

const (
	headMark       = protocol.VersionMark + "split:"
	generationSize = 16
	maxParts       = 64
	maxSaltSize    = 5
)

// prefix returns all but the number.
func (h *head) prefix() []byte {
	return []byte(headMark + h.generation + ":" + h.layout + ":" + strings.Join(h.salts, ",") + ":")
}

// parseHead returns nil for any other value.
func parseHead(value []byte) *head {
	rest, marked := bytes.CutPrefix(value, []byte(headMark))
	if !marked || len(value) >= store.MaxInspected {
		return nil
	}
	fields := strings.SplitN(string(rest), ":", 4)
	if len(fields) < 4 {
		return nil
	}
	h := &head{fields[0], fields[1], strings.Split(fields[2], ","), []byte(fields[3])}
	badSalt := func(salt string) bool { return len(salt) > maxSaltSize || !isWord(salt) }
	if len(h.generation) != generationSize || !isWord(h.generation) || len(h.salts) > maxParts || slices.ContainsFunc(h.salts, badSalt) {
		return nil
	}
	return h
}

// isWord keeps a value that a client has dressed as a head from putting anything else in a request.
func isWord(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return (r < 'A' || r > 'Z') && (r < '0' || r > '9') })
}

// partName starts with the counter's prefix, so that it is routed to the same pool, and
// has no more of its key, whose hash tag would keep the parts together.
func partName(pool *routing.Pool, key []byte, generation, salt string) []byte {
	return pool.AppendStoredName(nil, []byte(pool.Counters.PrefixOf(key)+generation+salt), protocol.CounterPart)
}

func (h *head) partNames(pool *routing.Pool, key []byte) (names [][]byte) {
	for _, salt := range h.salts {
		names = append(names, partName(pool, key, h.generation, salt))
	}
	return names
}

// A part counts from origin. That tells it from the key that Redis makes for an increment
// of a part that is gone, and keeps its length, so that memcached never pads it.
const (
	origin = 1 << 60
	// A counter is folded once a part has gone further than maxShare, and is not split if its
	// number is beyond maxNumber. So no sum overflows, and that is left to the server.
	maxShare  = 1 << 50
	maxNumber = 1 << 62
)

func within(n, bound int64) bool { return -bound < n && n < bound }

// shareOf reads what a part adds to its counter. It reports false if the part is gone.
func shareOf(counters store.Counters, part store.Reply) (share int64, sealed, ok bool) {
	digits := bytes.TrimRight(part.Value, store.SealMark)
	n, ok := counters.Parse(digits)
	share = int64(n - origin)
	return share, len(digits) < len(part.Value), part.Outcome == store.Found && ok && within(share, origin/2)
}
