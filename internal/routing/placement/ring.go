package placement

import (
	"encoding/binary"
	"math/bits"
	"sync/atomic"
	"weak"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
)

const ringArcs = 1 << 17

// ring is a hash ring cut into equal arcs, each with the index of its server,
// so a look-up is one load however many servers there are. That load's cost is
// its cache miss, so an index takes no more bits than it needs.
type ring struct {
	servers int
	packed  []byte
	width   uint64 // bits for each arc
	// compared is kept since a reshard compares the same two rings again and again.
	compared atomic.Pointer[handovers]
}

// handovers are the pairs of servers, one of another ring and one of this, that share an arc.
type handovers struct {
	from  weak.Pointer[ring]
	pairs [][2]uint16
}

//go:norace
func (r *ring) handoversFrom(from *ring) [][2]uint16 {
	if known := r.compared.Load(); known != nil && known.from.Value() == from {
		return known.pairs
	}
	found, seen := &handovers{from: weak.Make(from)}, make([]uint64, from.servers*r.servers/64+1)
	for arc := range uint64(ringArcs) {
		i, j := from.owner(arc), r.owner(arc)
		if pair := i*r.servers + j; seen[pair/64]&(1<<(pair%64)) == 0 {
			seen[pair/64] |= 1 << (pair % 64)
			found.pairs = append(found.pairs, [2]uint16{uint16(i), uint16(j)})
		}
	}
	r.compared.Store(found)
	return found.pairs
}

func sharedRing(servers []Server) *ring {
	return shared(Ring, "", servers, func() *ring { return newRing(servers) })
}

//go:norace
func newRing(servers []Server) *ring {
	r := &ring{servers: len(servers), width: uint64(bits.Len(uint(len(servers) - 1)))}
	r.packed = make([]byte, ringArcs*r.width/8+4)
	for arc, owner := range deal(servers, ringArcs) {
		bit := uint64(arc) * r.width
		word := r.packed[bit/8:]
		binary.LittleEndian.PutUint32(word, binary.LittleEndian.Uint32(word)|uint32(owner)<<(bit%8))
	}
	return r
}

func (r *ring) place(key []byte) int { return r.owner(xxhash.Sum64(key) % ringArcs) }

// maxPrefetch is the size of a ring of 16 servers. A larger one has too many cache lines to fetch them all.
const maxPrefetch = ringArcs*4/8 + 4

// Prefetch readies the map for many look-ups in a row, each of which would wait for memory.
func (m *Map) Prefetch() {
	if r, ok := m.placer.(*ring); ok && len(r.packed) <= maxPrefetch {
		prefetch.Front(&r.packed[0], uintptr(len(r.packed)))
	}
}

func (r *ring) owner(arc uint64) int {
	bit := arc * r.width
	return int(binary.LittleEndian.Uint32(r.packed[bit/8:]) >> (bit % 8) & (1<<r.width - 1))
}

//go:norace
func (r *ring) owners() []uint16 {
	owners := make([]uint16, ringArcs)
	for arc := range owners {
		owners[arc] = uint16(r.owner(uint64(arc)))
	}
	return owners
}

// deal shares out n positions, a power of two, among servers by weight.
//
// Each server has an endless series of virtual nodes at positions that follow
// from its name. Its k-th node arrives at time (k + 1/2) / weight, and a
// position belongs to the first node to arrive there, the lesser name winning a
// tie. No server's series depends on another's, so a new or heavier server only
// takes positions, and one that leaves frees only its own. About n ln n nodes
// fill all positions, whatever the servers and weights.
//
// Like the other walks over all arcs it changes nothing that is shared, and the race
// detector would make it many times slower.
//
//go:norace
func deal(servers []Server, n uint64) []uint16 {
	const step = 0x9e3779b97f4a7c15 // SplitMix64's increment

	// A claim's time is ticks / (2 * weight); no ticks means no claim yet.
	type claim struct{ ticks, weight uint32 }
	claims := make([]claim, n)
	owners := make([]uint16, n)
	arrived := make([]uint64, len(servers))
	order, total := byName(servers), totalWeight(servers)
	// Each round plays every arrival up to a common time, about n of them, so
	// no later round can take a position that is already claimed.
	for round, free := uint64(1), n; free > 0; round++ {
		for _, i := range order {
			seed, weight := xxhash.Sum64String(servers[i].Name), uint64(servers[i].Weight)
			due := (2*weight*round*n/total + 1) / 2
			for k := arrived[i]; k < due; k++ {
				position, ticks := mix(seed+k*step)&(n-1), 2*k+1
				held := &claims[position]
				if held.ticks == 0 {
					free--
				} else if ticks*uint64(held.weight) >= uint64(held.ticks)*weight {
					continue
				}
				*held = claim{uint32(ticks), uint32(weight)}
				owners[position] = uint16(i)
			}
			arrived[i] = due
		}
	}
	return owners
}
