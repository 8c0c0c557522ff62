package routing

import (
	"cmp"
	"crypto/md5"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// twemproxyServer is a server as twemproxy knows it.
type twemproxyServer struct {
	name   string
	index  int
	weight int
}

// newTwemproxyPlacer places keys as twemproxy 0.5.0 does on x86-64, quirks and
// all, so that taking over its servers moves no key.
func newTwemproxyPlacer(spec poolSpec, at yamlfile.Position) (placer, error) {
	servers := make([]twemproxyServer, len(spec.Servers))
	names := make(map[string]bool)
	for i, server := range spec.Servers {
		name := twemproxyName(server)
		if names[name] {
			return nil, at.Index(i).Errorf("%s would know two servers as %q", spec.Placement, name)
		}
		names[name] = true
		servers[i] = twemproxyServer{name, i, server.Weight}
	}
	slices.SortFunc(servers, func(a, b twemproxyServer) int {
		return cmp.Or(cmp.Compare(len(a.name), len(b.name)), strings.Compare(a.name, b.name))
	})
	if spec.Placement == Ketama {
		return newKetama(servers, twemproxyHashes[spec.Hash]), nil
	}
	m := &modula{hash: twemproxyHashes[spec.Hash]}
	for _, server := range servers {
		m.add(server.index, server.weight)
	}
	return m, nil
}

func twemproxyName(server serverSpec) string {
	if server.Name != "" {
		return server.Name
	}
	network, addr := SplitAddress(server.Address)
	if network == "unix" {
		return addr + ":"
	}
	// twemproxy writes an IPv6 host without brackets.
	return strings.TrimSuffix(strings.NewReplacer("[", "", "]", "").Replace(addr), ":11211")
}

type modula struct {
	buckets
	hash twemproxyHash
}

func (m *modula) place(key []byte) int { return m.owner(uint64(m.hash.of(key)) % m.count) }

type ketama struct {
	hash   twemproxyHash
	points []ketamaPoint // sorted by value
	// firsts[h>>ketamaShift] is where to start looking for hash h, which spares
	// a binary search its mispredicted branches.
	firsts [1 << (32 - ketamaShift)]uint32
}

const ketamaShift = 20

type ketamaPoint struct{ value, server uint32 }

func newKetama(servers []twemproxyServer, hash twemproxyHash) *ketama {
	var totalWeight uint64
	for _, server := range servers {
		totalWeight += uint64(server.weight)
	}
	k := &ketama{hash: hash}
	for _, server := range servers {
		// twemproxy rounds to float32 at each step, which can cost a server a
		// digest. The conversions stop the compiler from fusing steps.
		share := float32(server.weight) / float32(totalWeight)
		digests := int(float32(float32(share*160) / 4 * float32(len(servers))))
		for n := range digests {
			digest := md5.Sum(fmt.Appendf(nil, "%s-%d", server.name, n))
			for word := range slices.Chunk(digest[:], 4) {
				k.points = append(k.points, ketamaPoint{binary.LittleEndian.Uint32(word), uint32(server.index)})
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
