package copies

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// recentQuestions is how many different reads of one key a loop remembers.
	recentQuestions = 256
	// refusalPause is how long a reply that cannot be copied is read from the
	// owner without a look at any copy.
	refusalPause = time.Second

	filterBits = 14
)

// hotKey is a key that has copies.
type hotKey struct {
	copies []*replica // in any state
	active []*replica
	turn   int   // where the next choice starts, so that ties rotate
	newest *read // the read that others may join, if it is still unsent

	questions [recentQuestions]question
}

// replica is one copy of a hot key.
type replica struct {
	host    *host
	name    []byte
	filling bool // this loop is filling it
}

// question is one way of reading a key, such as HGET with a certain field.
type question struct {
	fingerprint  uint64
	refusedUntil time.Duration
}

func (s *spreader) newHotKey(p *plan.Plan, pool *routing.Pool, planned plan.HotKey) *hotKey {
	key := &hotKey{}
	for _, c := range planned.Copies {
		name, index := Locate(pool, planned, c)
		if index < 0 {
			continue
		}
		r := &replica{host: &s.hosts[index], name: name}
		key.copies = append(key.copies, r)
		// A server that is out misses invalidations. Its copies get new names before it returns.
		if c.State == plan.CopyActive && p.Outage(pool.Name, c.Server) == nil {
			key.active = append(key.active, r)
		}
	}
	return key
}

// Locate returns a copy's name and the index of its server, or -1 if the pool has
// no such server.
func Locate(pool *routing.Pool, key plan.HotKey, c plan.Copy) (name []byte, index int) {
	name = copyName(pool.Name, key.Key, c.Promotion)
	if c.Tag != "" {
		name = fmt.Appendf(name, "{%s}", c.Tag)
		return name, pool.Place(name)
	}
	return name, slices.IndexFunc(pool.Servers, func(server routing.Server) bool { return server.Name == c.Server })
}

// copyName is the same on every proxy of a fleet, whatever its release.
func copyName(pool string, key []byte, promotion string) []byte {
	digest := sha256.Sum256(fmt.Appendf(nil, "%x %x %x", pool, key, promotion))
	return fmt.Appendf(nil, "%scopy:%x", protocol.ReservedPrefix, digest[:16])
}

func (k *hotKey) spreads(command *protocol.Command) bool {
	return len(k.active) > 0 && command.Is(protocol.Repeatable)
}

// worthCopying notes a question, and reports whether it was asked lately and not
// refused. One-off questions, such as each player's rank, would only crowd the
// common ones out of a copy.
func (k *hotKey) worthCopying(fingerprint uint64, now time.Duration) bool {
	q := &k.questions[fingerprint%recentQuestions]
	if q.fingerprint != fingerprint {
		*q = question{fingerprint: fingerprint}
		return false
	}
	return now >= q.refusedUntil
}

func (k *hotKey) refuse(fingerprint uint64, now time.Duration) {
	k.questions[fingerprint%recentQuestions] = question{fingerprint, now + refusalPause}
}

// keySet finds hot keys. A filter turns most cold keys away before the map
// would hash them.
type keySet struct {
	filter [1 << filterBits / 64]uint64
	byName map[string]*hotKey
}

func (s *keySet) add(name []byte, key *hotKey) {
	if s.byName == nil {
		s.byName = map[string]*hotKey{}
	}
	s.byName[string(name)] = key
	bit := filterBit(name)
	s.filter[bit/64] |= 1 << (bit % 64)
}

func (s *keySet) find(name []byte) *hotKey {
	if bit := filterBit(name); s.filter[bit/64]&(1<<(bit%64)) == 0 {
		return nil
	}
	return s.byName[string(name)]
}

// filterBit mixes a key's length with its start, middle and end.
func filterBit(name []byte) uint64 {
	const odd = 0x9e3779b97f4a7c15
	mixed := uint64(len(name))
	if last := len(name) - 8; last >= 0 {
		order := binary.LittleEndian
		mixed += (order.Uint64(name)*odd+order.Uint64(name[last/2:]))*odd + order.Uint64(name[last:])
	} else {
		for _, b := range name {
			mixed = mixed<<8 | uint64(b)
		}
	}
	return (mixed ^ mixed>>32) * odd >> (64 - filterBits)
}
