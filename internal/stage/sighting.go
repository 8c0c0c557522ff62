package stage

import (
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// MaxSightedKey is how much of a key a Sighting keeps: any of memcached's.
const MaxSightedKey = 250

// A Sighting is one key of a sampled request, as its client named it and was answered.
type Sighting struct {
	Home, Pool *routing.Pool // as in Route
	Peer       net.Addr
	ClientName string

	// Weight is how many like it this one stands for. It is 0 for a write that was
	// noted only for its size.
	Weight         float32
	Hits, Misses   float32
	Sent, Received uint32 // the key's part of the request and of the reply, in bytes
	Took           time.Duration
	Write, Failed  bool

	Cut     bool // the key was longer
	keySize uint8
	key     [MaxSightedKey]byte
}

// Key is valid until the sighting is reused.
func (s *Sighting) Key() []byte { return s.key[:s.keySize] }

// SetKey copies the start of key.
func (s *Sighting) SetKey(key []byte) {
	s.keySize, s.Cut = uint8(copy(s.key[:], key)), len(key) > len(s.key)
}

// Sightings takes those of one event loop. It is on the request path, so it copies
// each without a shared lock or an allocation.
type Sightings func(*Sighting)
