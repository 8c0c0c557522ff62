package placement

import (
	"math/bits"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// rendezvous gives each server a random draw for the key, and picks the least
// -log(draw) / weight. Among equal weights that is the highest draw, so servers
// are grouped by weight and only each group's winner needs a logarithm.
type rendezvous struct{ groups []weightGroup }

type weightGroup struct {
	weight  uint64
	seeds   []uint64
	servers []int
}

func newRendezvous(servers []Server) *rendezvous {
	r := new(rendezvous)
	for _, i := range byName(servers) {
		weight := uint64(servers[i].Weight)
		g := slices.IndexFunc(r.groups, func(g weightGroup) bool { return g.weight == weight })
		if g < 0 {
			g = len(r.groups)
			r.groups = append(r.groups, weightGroup{weight: weight})
		}
		group := &r.groups[g]
		group.seeds = append(group.seeds, xxhash.Sum64String(servers[i].Name))
		group.servers = append(group.servers, i)
	}
	return r
}

func (r *rendezvous) place(key []byte) int {
	hash := xxhash.Sum64(key)
	best, bestDraw := r.groups[0].winner(hash)
	if len(r.groups) == 1 {
		return best
	}
	bestCost, bestWeight := negativeLog(bestDraw), r.groups[0].weight
	for i := 1; i < len(r.groups); i++ {
		group := &r.groups[i]
		server, draw := group.winner(hash)
		cost := negativeLog(draw)
		if ours, theirs := cost*bestWeight, bestCost*group.weight; ours < theirs || ours == theirs && draw > bestDraw {
			best, bestDraw, bestCost, bestWeight = server, draw, cost, group.weight
		}
	}
	return best
}

func (g *weightGroup) winner(hash uint64) (server int, draw uint64) {
	best := 0
	for i, seed := range g.seeds {
		if d := mix(hash ^ seed); d > draw {
			best, draw = i, d
		}
	}
	return g.servers[best], draw
}

// negativeLog returns -log2(draw / 2^64) with 32 fractional bits, and never
// rises with draw. math.Log would not do: its last bit varies by platform.
func negativeLog(draw uint64) uint64 {
	zeros := bits.LeadingZeros64(draw | 1)
	fraction := draw << zeros << 1
	step, within := fraction>>56, fraction<<8>>32
	low, high := log2Table[step], log2Table[step+1]
	return uint64(zeros+1)<<32 - low - (high-low)*within>>32
}

// log2Table[i] is log2(1 + i/256) with 32 fractional bits. Squaring a number
// doubles its logarithm, which brings out one bit at a time.
var log2Table = func() (table [257]uint64) {
	for i := range 256 {
		x := uint64(256+i) << 54 // 62 fractional bits
		for range 32 {
			high, low := bits.Mul64(x, x)
			x = high<<2 | low>>62
			bit := x >> 63
			table[i] = table[i]<<1 | bit
			x >>= bit
		}
	}
	table[256] = 1 << 32
	return table
}()
