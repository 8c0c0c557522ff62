package replica

import (
	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A tag is set in a CAS token to say which server gave it out. Each counts its own
// tokens up from one, so a bare one could match another version of the key elsewhere.
type tag uint64

const (
	// tagBits are above any count that a server reaches, and spare the sign bit for
	// clients that have no unsigned numbers.
	tagBits  = 0x7fff << tagShift
	tagShift = 48
	// foreignBit is in no tag, and in every mark that a reshard puts there.
	foreignBit = 1 << 62
	tagCount   = foreignBit>>tagShift - 1
)

// newTag returns one that is the same on every proxy, and not yet taken in its pool.
func newTag(id routing.ServerID, taken map[tag]*server) tag {
	for n := xxhash.Sum64String(string(id)); ; n++ {
		if t := tag(n%tagCount+1) << tagShift; taken[t] == nil {
			return t
		}
	}
}

func tagOf(token uint64) tag { return tag(token & tagBits) }

// salt tells the runs of a server apart, since it counts from one again when it restarts.
// It fills the bits just below the tag.
func (s *server) salt() uint64 { return uint64(s.found) << (tagShift - 32) }

// clientToken gives one of the server's tokens as clients know it.
func (s *server) clientToken(token uint64) uint64 {
	if token == 0 {
		return 0
	}
	return (token ^ s.salt()) | uint64(s.tag)
}

// ownToken undoes clientToken. That of another server, or of an earlier run, then matches nothing.
func (s *server) ownToken(token uint64) uint64 {
	if token == 0 { // which some commands take for no condition
		return 0
	}
	if own := (token &^ tagBits) ^ s.salt(); tagOf(token) == s.tag && own != 0 {
		return own
	}
	return token | foreignBit
}
