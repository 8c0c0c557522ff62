package placement

import (
	"encoding/binary"
	"math/bits"
)

const spookyConstant = 0xdeadbeefdeadbeef

// spooky32 is the low half of the first word of SpookyHash V2, with one seed for both.
func spooky32(text []byte, seed uint64) uint32 {
	if len(text) < 192 {
		return uint32(spookyShort(text, seed))
	}
	return uint32(spookyLong(text, seed))
}

func word64(b []byte, i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }

func spookyShort(text []byte, seed uint64) uint64 {
	h, length := [4]uint64{seed, seed, spookyConstant, spookyConstant}, uint64(len(text))
	for len(text) >= 16 {
		h[2], h[3], text = h[2]+word64(text, 0), h[3]+word64(text, 1), text[16:]
		for i, turn := range [...]int{50, 52, 30, 41, 54, 48, 38, 37, 62, 34, 5, 36} {
			h[(i+2)%4] = bits.RotateLeft64(h[(i+2)%4], turn) + h[(i+3)%4]
			h[i%4] ^= h[(i+2)%4]
		}
		if len(text) >= 16 {
			h[0], h[1], text = h[0]+word64(text, 0), h[1]+word64(text, 1), text[16:]
		}
	}
	var tail [16]byte
	if copy(tail[:], text) == 0 {
		h[2], h[3] = h[2]+spookyConstant, h[3]+spookyConstant
	}
	h[2], h[3] = h[2]+word64(tail[:], 0), h[3]+word64(tail[:], 1)+length<<56
	for i, turn := range [...]int{15, 52, 26, 51, 28, 9, 47, 54, 32, 25, 63} {
		h[(i+3)%4] ^= h[(i+2)%4]
		h[(i+2)%4] = bits.RotateLeft64(h[(i+2)%4], turn)
		h[(i+3)%4] += h[(i+2)%4]
	}
	return h[0]
}

func spookyLong(text []byte, seed uint64) uint64 {
	const words, blockSize = 12, 96
	var h [words]uint64
	for i := 0; i < words; i += 3 {
		h[i], h[i+1], h[i+2] = seed, seed, spookyConstant
	}
	for ; len(text) >= blockSize; text = text[blockSize:] {
		for i, turn := range [words]int{11, 32, 43, 31, 17, 28, 39, 57, 55, 54, 22, 46} {
			h[i] += word64(text, i)
			h[(i+2)%words] ^= h[(i+10)%words]
			h[(i+11)%words] ^= h[i]
			h[i] = bits.RotateLeft64(h[i], turn)
			h[(i+11)%words] += h[(i+1)%words]
		}
	}
	var tail [blockSize]byte
	tail[blockSize-1] = byte(copy(tail[:], text))
	for i := range h {
		h[i] += word64(tail[:], i)
	}
	for range 3 {
		for i, turn := range [words]int{44, 15, 34, 21, 38, 33, 10, 13, 38, 53, 42, 54} {
			h[(i+11)%words] += h[(i+1)%words]
			h[(i+2)%words] ^= h[(i+11)%words]
			h[(i+1)%words] = bits.RotateLeft64(h[(i+1)%words], turn)
		}
	}
	return h[0]
}
