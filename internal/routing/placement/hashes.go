package placement

import (
	"crypto/md5"
	"encoding/binary"
	"hash/crc32"
	"math/bits"
)

// twemproxyHash is one of twemproxy's key hashes. Most differ from the
// published function of the same name, so a library's would misplace keys.
type twemproxyHash func(key []byte) uint32

func (h twemproxyHash) of(key []byte) uint32 {
	if len(key) == 0 {
		return 0
	}
	return h(key)
}

var twemproxyHashes = map[string]twemproxyHash{
	"one_at_a_time": oneAtATime,
	"md5":           md5Word,
	"crc16":         unmaskedCRC16,
	"crc32":         func(key []byte) uint32 { return crc32.ChecksumIEEE(key) >> 16 & 0x7fff },
	"crc32a":        crc32.ChecksumIEEE,
	// Only the low halves of the 64-bit constants reach a 32-bit result.
	"fnv1_64":  func(key []byte) uint32 { return fnv1(key, 0x84222325, 0x1b3) },
	"fnv1a_64": func(key []byte) uint32 { return fnv1a(key, 0x84222325, 0x1b3) },
	"fnv1_32":  func(key []byte) uint32 { return fnv1(key, 0x811c9dc5, 0x01000193) },
	"fnv1a_32": func(key []byte) uint32 { return fnv1a(key, 0x811c9dc5, 0x01000193) },
	"hsieh":    hsieh,
	"murmur":   murmur2,
	"jenkins":  lookup3,
}

// signed widens a byte as C widens a char on x86-64.
func signed(b byte) uint32 { return uint32(int8(b)) }

func word16(b []byte) uint32 { return uint32(binary.LittleEndian.Uint16(b)) }
func word32(b []byte) uint32 { return binary.LittleEndian.Uint32(b) }

func oneAtATime(key []byte) (h uint32) {
	for _, b := range key {
		h += signed(b)
		h += h << 10
		h ^= h >> 6
	}
	h += h << 3
	h ^= h >> 11
	return h + h<<15
}

func md5Word(key []byte) uint32 {
	digest := md5.Sum(key)
	return word32(digest[:])
}

// unmaskedCRC16 keeps the bits that a 16-bit register would shift out.
func unmaskedCRC16(key []byte) (h uint32) {
	for _, b := range key {
		h = h<<8 ^ uint32(crc16Tables[0][byte(h>>8)^b])
	}
	return h
}

func fnv1(key []byte, h, prime uint32) uint32 {
	for _, b := range key {
		h = h*prime ^ signed(b)
	}
	return h
}

func fnv1a(key []byte, h, prime uint32) uint32 {
	for _, b := range key {
		h = (h ^ signed(b)) * prime
	}
	return h
}

// hsieh is SuperFastHash, starting from 0 instead of the length.
func hsieh(key []byte) (h uint32) {
	for ; len(key) >= 4; key = key[4:] {
		h += word16(key)
		h ^= h<<16 ^ word16(key[2:])<<11
		h += h >> 11
	}
	switch len(key) {
	case 3:
		h += word16(key)
		h ^= h<<16 ^ signed(key[2])<<18
		h += h >> 11
	case 2:
		h += word16(key)
		h ^= h << 11
		h += h >> 17
	case 1:
		h += uint32(key[0])
		h ^= h << 10
		h += h >> 1
	}
	h ^= h << 3
	h += h >> 5
	h ^= h << 4
	h += h >> 17
	h ^= h << 25
	return h + h>>6
}

// murmur2 is MurmurHash2, seeded from the length.
func murmur2(key []byte) uint32 {
	const m = 0x5bd1e995
	n := uint32(len(key))
	h := 0xdeadbeef*n ^ n
	for ; len(key) >= 4; key = key[4:] {
		k := word32(key) * m
		h = h*m ^ (k^k>>24)*m
	}
	if len(key) > 0 {
		var tail [4]byte
		copy(tail[:], key)
		h = (h ^ word32(tail[:])) * m
	}
	h = (h ^ h>>13) * m
	return h ^ h>>15
}

// lookup3 is Jenkins's hashlittle with an initial value of 13. Each of its
// steps does the same to the three words in turn, so the loops rotate them.
func lookup3(key []byte) uint32 {
	a := 0xdeadbeef + uint32(len(key)) + 13
	b, c := a, a
	for ; len(key) > 12; key = key[12:] {
		a, b, c = a+word32(key), b+word32(key[4:]), c+word32(key[8:])
		for _, turn := range [...]int{4, 6, 8, 16, 19, 4} {
			a, b, c = b, c+b, (a-c)^bits.RotateLeft32(c, turn)
		}
	}
	var tail [12]byte
	copy(tail[:], key)
	a, b, c = a+word32(tail[:]), b+word32(tail[4:]), c+word32(tail[8:])
	for _, turn := range [...]int{14, 11, 25, 16, 4, 14, 24} {
		a, b, c = b, (c^b)-bits.RotateLeft32(b, turn), a
	}
	return b
}
