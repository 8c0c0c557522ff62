// Package placement has the algorithms that share out keys among servers. It
// knows a server only by its name, its weight and its index in a list.
//
// Placement is a stored format: data lives where it says. It must give the same
// answer in every release and on every platform.
package placement

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// An Algorithm names a way to share out keys.
type Algorithm string

// The algorithms, as operators spell them.
const (
	Ring       Algorithm = "ring"
	Slots      Algorithm = "slots"
	Rendezvous Algorithm = "rendezvous"
	Jump       Algorithm = "jump"
	Ketama     Algorithm = "ketama"
	Modula     Algorithm = "modula"
	Ch3        Algorithm = "ch3"
	CRC32      Algorithm = "crc32"
)

// FromTwemproxy reports whether the algorithm is one of twemproxy's, which take a hash.
func (a Algorithm) FromTwemproxy() bool { return a == Ketama || a == Modula }

// FromMcrouter reports whether the algorithm is one of mcrouter's, which take a salt,
// and know a server only by its position.
func (a Algorithm) FromMcrouter() bool { return a == Ch3 || a == CRC32 }

// MaxServers bounds a list of servers.
const MaxServers = 4096

// A Server is what the algorithms know of one. Names must differ, and the sum of
// the weights must fit 32 bits.
type Server struct {
	Name   string
	Weight int
	// Refuses is how many in 2^32 of its keys the server passes on to others, under Ch3.
	Refuses uint32
}

// A Scheme is all that decides a key's server, but for the servers themselves.
type Scheme struct {
	Algorithm Algorithm
	Hash      string // for Ketama and Modula: a key of twemproxyHashes
	Salt      string // for Ch3 and CRC32
	Tag       Tag
}

// A Map says which server holds each key. It is immutable.
type Map struct {
	Scheme
	placer  placer
	servers []Server
}

// A placer maps the hashed part of a key to a server's index.
type placer interface {
	place(key []byte) int
}

// New shares out keys among one or more servers.
func New(scheme Scheme, servers []Server) Map {
	m := Map{Scheme: scheme, servers: servers}
	switch {
	case len(servers) == 1:
		m.placer = onlyServer{}
	case m.Algorithm == Slots:
		m.placer = shared(Slots, "", servers, func() *SlotTable { return DealSlots(servers) })
	case m.Algorithm == Rendezvous:
		m.placer = newRendezvous(servers)
	case m.Algorithm == Jump:
		m.placer = newJump(servers)
	case m.Algorithm == Ketama:
		m.placer = shared(Ketama, m.Hash, servers, func() *ketama { return newKetama(servers, twemproxyHashes[m.Hash]) })
	case m.Algorithm == Modula:
		m.placer = newModula(servers, twemproxyHashes[m.Hash])
	case m.Algorithm.FromMcrouter():
		m.placer = newPositional(scheme, servers)
	default:
		m.placer = sharedRing(servers)
	}
	return m
}

// Place returns the index of the server that holds key.
func (m *Map) Place(key []byte) int { return m.placer.place(m.Tag.Of(key)) }

type onlyServer struct{}

func (onlyServer) place([]byte) int { return 0 }

// A Tag is an opening and a closing byte, HashStop, or empty. If a key has something
// between the two bytes, only that is hashed.
type Tag string

// Of returns the part of a key that places it. A namespace's version is no part of that.
func (t Tag) Of(key []byte) []byte {
	if key, _ = protocol.CutVersion(key); t == "" {
		return key
	}
	if t == HashStop {
		return beforeHashStop(key)
	}
	return tagged(key, t[0], t[1])
}

// Hash hashes the part of a key that places it, in a way that lines up with no algorithm's choice.
func (t Tag) Hash(key []byte) uint64 { return mix(^xxhash.Sum64(t.Of(key))) }

// tagged returns what lies between the first opening byte and the next closing
// one, or the whole key if that is nothing. Redis Cluster and twemproxy agree.
func tagged(key []byte, opening, closing byte) []byte {
	if start := bytes.IndexByte(key, opening) + 1; start > 0 {
		if n := bytes.IndexByte(key[start:], closing); n > 0 {
			return key[start : start+n]
		}
	}
	return key
}

func totalWeight(servers []Server) (total uint64) {
	for _, server := range servers {
		total += uint64(server.Weight)
	}
	return total
}

// byName returns the servers' indexes in an order that ignores the list's.
func byName(servers []Server) []int {
	order := make([]int, len(servers))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return strings.Compare(servers[a].Name, servers[b].Name) })
	return order
}

// mix is SplitMix64's finaliser: a bijection in which every bit affects all.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Buckets is a list in which each server appears as often as its weight, kept
// as running totals so that large weights cost no memory.
type Buckets struct {
	ends    []uint64
	servers []int
	count   uint64
}

// Add appends a server's buckets.
func (b *Buckets) Add(server, weight int) {
	b.count += uint64(weight)
	b.ends = append(b.ends, b.count)
	b.servers = append(b.servers, server)
}

// Pick returns the server that a hash falls to. There must be one.
func (b *Buckets) Pick(hash uint64) int { return b.owner(hash % b.count) }

// Equal takes same to tell whether a server of b is one of other.
func (b *Buckets) Equal(other *Buckets, same func(i, j int) bool) bool {
	return slices.Equal(b.ends, other.ends) && slices.EqualFunc(b.servers, other.servers, same)
}

func (b *Buckets) owner(bucket uint64) int {
	if b.count == uint64(len(b.servers)) {
		return b.servers[bucket]
	}
	i, _ := slices.BinarySearch(b.ends, bucket+1)
	return b.servers[i]
}
