package placement

import (
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// AppendVersioned appends the name under which a key is stored for one version of its
// namespace. Every algorithm places it with the key, since Tag.Of leaves the suffix out.
// A Redis Cluster does not, so the padding brings the name back to the key's slot.
func AppendVersioned(dst, key []byte, version string) []byte {
	start := len(dst)
	dst = append(append(append(dst, key...), protocol.VersionMark...), version...)
	dst = appendPadding(dst, 0)
	// The checksum is linear: a change to the last bytes flips the same bits, whatever came before.
	flips := paddings()[Slot(dst[start:])^Slot(key)]
	return appendPadding(dst[:len(dst)-protocol.PaddingSize], flips)
}

// appendPadding spells a number in the characters from @ to O.
func appendPadding(dst []byte, n uint16) []byte {
	return append(dst, '@'|byte(n>>12), '@'|byte(n>>8&15), '@'|byte(n>>4&15), '@'|byte(n&15))
}

// paddings has, for each change to a slot's number, the least padding that makes it.
var paddings = sync.OnceValue(func() *[SlotCount]uint16 {
	table, word := new([SlotCount]uint16), make([]byte, 0, protocol.PaddingSize)
	none := Slot(appendPadding(word, 0))
	for n := 1<<16 - 1; n >= 0; n-- {
		table[Slot(appendPadding(word, uint16(n)))^none] = uint16(n)
	}
	return table
})
