package placement

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/bits"
	"slices"
)

// HashStop is the Tag of mcrouter's algorithms. It leaves out a key's routing prefix,
// and everything from the first hash stop on.
const HashStop Tag = "|#|"

// MaxSalt is the longest salt, in bytes.
const MaxSalt = 256

// CutRoutingPrefix splits off a leading /region/cluster/, if the key has one.
func CutRoutingPrefix(key []byte) (prefix, rest []byte) {
	if len(key) == 0 || key[0] != '/' {
		return nil, key
	}
	end := 1
	for range 2 {
		slash := bytes.IndexByte(key[end:], '/')
		if slash < 0 {
			return nil, key
		}
		end += slash + 1
	}
	return key[:end], key[end:]
}

func beforeHashStop(key []byte) []byte {
	_, key = CutRoutingPrefix(key)
	key, _, _ = bytes.Cut(key, []byte(HashStop))
	return key
}

// Refusal returns the Server.Refuses for a weight of mcrouter's, which is from 0 to 1.
func Refusal(weight float64) uint32 { return math.MaxUint32 - uint32(weight*math.MaxUint32) }

// positional is mcrouter's Ch3, WeightedCh3 or Crc32. They know a server by its position alone.
type positional struct {
	count   uint32
	salt    []byte
	crc     bool
	refuses []uint32 // nil if no server refuses any key
}

func newPositional(scheme Scheme, servers []Server) *positional {
	p := &positional{count: uint32(len(servers)), salt: []byte(scheme.Salt), crc: scheme.Algorithm == CRC32}
	if slices.ContainsFunc(servers, func(s Server) bool { return s.Refuses > 0 }) {
		for _, server := range servers {
			p.refuses = append(p.refuses, server.Refuses)
		}
	}
	return p
}

func (p *positional) place(key []byte) int {
	switch {
	case p.crc:
		return int(crc32.Update(crc32.ChecksumIEEE(key), crc32.IEEETable, p.salt) &^ (1 << 31) % p.count)
	case len(p.salt) == 0 && p.refuses == nil:
		return ch3(murmur64(key), p.count)
	}
	var room [256 + MaxSalt]byte // for any key that memcached takes, and a round's number
	text := append(append(room[:0], key...), p.salt...)
	for round, size := byte(0), len(text); ; round++ {
		server := ch3(murmur64(text), p.count)
		if p.refuses == nil || round == weightedRounds-1 || spooky32(text, weightedSeed) < math.MaxUint32-p.refuses[server] {
			return server
		}
		// A refused key tries again with a number behind it, last digit first.
		if text = append(text[:size], '0'+round%10); round >= 10 {
			text = append(text, '0'+round/10)
		}
	}
}

// positionalOf returns nil for another kind of placer.
func positionalOf(p placer) *positional {
	found, _ := p.(*positional)
	return found
}

// alike reports whether two of one scheme give every key the same position. Either may be nil.
func (p *positional) alike(other *positional) bool {
	return p != nil && other != nil && p.count == other.count && slices.Equal(p.refuses, other.refuses)
}

// share estimates the part of the keys that a position gets.
func (p *positional) share(position int) float64 {
	taken := 0.0
	for _, refused := range p.refuses {
		taken += float64(math.MaxUint32 - refused)
	}
	if taken == 0 {
		return 1 / float64(p.count)
	}
	return float64(math.MaxUint32-p.refuses[position]) / taken
}

const (
	weightedRounds, weightedSeed = 32, 0xface2014

	ch3Attempts = 32
	// ch3Stride is the distance between two bits that one depth reads. It keeps the depths apart.
	ch3Stride = 23
)

// ch3 takes a key's hash as the start of a stream of bits. The stream picks a depth,
// and then a position that has that many binary digits, until one is in the list.
func ch3(hash uint64, count uint32) int {
	stream := bitStream{first: hash, word: hash}
	depth := uint(bits.Len32(count - 1))
	at := depth
	for range ch3Attempts {
		for depth > 0 && stream.bit(at) == 0 {
			depth--
			at = depth
		}
		if depth == 0 {
			break
		}
		position := uint32(1)
		for range depth - 1 {
			at += ch3Stride
			position = position<<1 | stream.bit(at)
		}
		if at += ch3Stride; position < count {
			return int(position)
		}
	}
	return 0
}

// A bitStream is a chain of words, each the hash of the one before. It keeps only
// the latest, since ch3 goes back to none but the first.
type bitStream struct {
	first, word uint64
	index       uint // of word
}

func (s *bitStream) bit(at uint) uint32 {
	if at/64 < s.index {
		s.word, s.index = s.first, 0
	}
	for ; s.index < at/64; s.index++ {
		var word [8]byte
		binary.LittleEndian.PutUint64(word[:], s.word)
		s.word = murmur64(word[:])
	}
	return uint32(s.word >> (at % 64) & 1)
}

// murmur64 is MurmurHash64A with mcrouter's seed.
func murmur64(text []byte) uint64 {
	const seed, m = 4193360111, 0xc6a4a7935bd1e995
	h := seed ^ uint64(len(text))*m
	for ; len(text) >= 8; text = text[8:] {
		k := binary.LittleEndian.Uint64(text) * m
		h = (h ^ (k^k>>47)*m) * m
	}
	if len(text) > 0 {
		var tail [8]byte
		copy(tail[:], text)
		h = (h ^ binary.LittleEndian.Uint64(tail[:])) * m
	}
	h = (h ^ h>>47) * m
	return h ^ h>>47
}

// poolPerZone is how mcrouter replicates: each zone is a pool that has every key, and
// numbers its own servers. The zones are in the list's order, and the first has the
// owners, as it is the one whose values mcrouter's clients see.
type poolPerZone []zone

func (p poolPerZone) place(key []byte) int { return p[0].place(key) }

// PoolPerZone returns the Map for a pool that is about to be replicated. It differs from
// m only under mcrouter's algorithms, with as many zones as the factor.
func (m *Map) PoolPerZone(factor int, zones []string) Map {
	var pools poolPerZone
	for i, name := range zones {
		z := slices.IndexFunc(pools, func(z zone) bool { return z.name == name })
		if z < 0 {
			z, pools = len(pools), append(pools, zone{name: name})
		}
		pools[z].servers = append(pools[z].servers, i)
	}
	if !m.Algorithm.FromMcrouter() || len(pools) != factor {
		return *m
	}
	for z := range pools {
		var own []Server
		for _, i := range pools[z].servers {
			own = append(own, m.servers[i])
		}
		pools[z].placer = newPositional(m.Scheme, own)
	}
	return Map{m.Scheme, pools, m.servers}
}

func (p poolPerZone) equal(other poolPerZone, same func(i, j int) bool) bool {
	return slices.EqualFunc(p, other, func(a, b zone) bool {
		return positionalOf(a.placer).alike(positionalOf(b.placer)) && slices.EqualFunc(a.servers, b.servers, same)
	})
}
