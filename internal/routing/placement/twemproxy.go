package placement

import (
	"cmp"
	"crypto/md5"
	"encoding/binary"
	"fmt"
	"slices"
)

// twemproxyOrder returns the servers' indexes as twemproxy sorts them. Ketama and
// modula follow twemproxy 0.5.0 on x86-64, quirks and all, so that taking over its
// servers moves no key.
func twemproxyOrder(servers []Server) []int {
	order := byName(servers)
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(len(servers[a].Name), len(servers[b].Name)) })
	return order
}

type modula struct {
	Buckets
	hash twemproxyHash
}

func newModula(servers []Server, hash twemproxyHash) *modula {
	m := &modula{hash: hash}
	for _, i := range twemproxyOrder(servers) {
		m.Add(i, servers[i].Weight)
	}
	return m
}

func (m *modula) place(key []byte) int { return m.Pick(uint64(m.hash.of(key))) }

type ketama struct {
	hash   twemproxyHash
	points []ketamaPoint // sorted by value
	// firsts[h>>ketamaShift] is where to start looking for hash h, which spares
	// a binary search its mispredicted branches.
	firsts [1 << (32 - ketamaShift)]uint32
}

const ketamaShift = 20

type ketamaPoint struct{ value, server uint32 }

func newKetama(servers []Server, hash twemproxyHash) *ketama {
	k, total := &ketama{hash: hash}, totalWeight(servers)
	for _, i := range twemproxyOrder(servers) {
		// twemproxy rounds to float32 at each step, which can cost a server a
		// digest. The conversions stop the compiler from fusing steps.
		share := float32(servers[i].Weight) / float32(total)
		digests := int(float32(float32(share*160) / 4 * float32(len(servers))))
		for n := range digests {
			digest := md5.Sum(fmt.Appendf(nil, "%s-%d", servers[i].Name, n))
			for word := range slices.Chunk(digest[:], 4) {
				k.points = append(k.points, ketamaPoint{binary.LittleEndian.Uint32(word), uint32(i)})
			}
		}
	}
	slices.SortStableFunc(k.points, func(a, b ketamaPoint) int { return cmp.Compare(a.value, b.value) })
	// A hash beyond the last point wraps round to the first.
	k.points = append(k.points, ketamaPoint{1<<32 - 1, k.points[0].server})
	var first uint32
	for i := range k.firsts {
		for k.points[first].value < uint32(i)<<ketamaShift {
			first++
		}
		k.firsts[i] = first
	}
	return k
}

func (k *ketama) place(key []byte) int {
	hash := k.hash.of(key)
	i := k.firsts[hash>>ketamaShift]
	for k.points[i].value < hash {
		i++
	}
	return int(k.points[i].server)
}
