package hotkey

import (
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// hotShare is the part of one server's fair load that makes a key hot. It is
	// low because copying only the few hottest keys leaves shards uneven, and
	// because every copied key is load that can go wherever there is room.
	hotShare = 0.02
	// minPoolShare is the least part of a pool's load that makes a key hot,
	// however many servers it has. Sampling cannot tell smaller shares from luck.
	minPoolShare = 0.001
	// bytesPerRead is how many bytes of replies count as one read towards
	// min_rate, so that a large value is hot at a lower rate.
	bytesPerRead = 16 << 10
	// coolScore is the score below which a hot key stops being hot.
	coolScore = 0.5

	// Beside a hot key, the merely warm ones are what leaves a wide pool uneven: each is
	// much of one server's load. So there the default min_rate falls with the square of
	// the servers past narrowPool, down to leastMinRate.
	narrowPool   = 4
	leastMinRate = 50
)

// A threshold is the load at which a key is hot, by either measure.
type threshold struct{ requests, bytes float64 }

// thresholdFor returns the threshold for one of so many equal parts of a fleet,
// given the pool's total load on that part, and whether it has a hot key already.
func thresholdFor(pool *routing.Pool, total plan.Load, parts int, skewed bool) threshold {
	share := max(hotShare/float64(len(pool.Servers)), minPoolShare)
	minRate := float64(pool.HotKeys.MinRate)
	if width := float64(len(pool.Servers)) / narrowPool; skewed && width > 1 && !pool.MinRateSet {
		minRate = max(minRate/(width*width), leastMinRate)
	}
	minRate /= float64(parts)
	return threshold{max(minRate, share*total.Requests()), max(minRate*bytesPerRead, share*total.Bytes)}
}

// score says how hot a load is: 1 is just hot.
func (t threshold) score(load plan.Load) float64 {
	return max(load.Requests()/t.requests, load.Bytes/t.bytes)
}

// A Name identifies a key among all pools.
type Name struct{ Pool, Key string }

// NameOf returns a hot key's name.
func NameOf(key *plan.HotKey) Name { return Name{key.Pool, string(key.Key)} }

// Demand is the sum of a fleet's reports.
type Demand struct {
	Pools map[string]plan.Load
	Keys  map[Name]plan.Load
}

// Sum adds up the members' reports.
func Sum(members []plan.Member) Demand {
	d := Demand{Pools: map[string]plan.Load{}, Keys: map[Name]plan.Load{}}
	for i := range members {
		for _, report := range members[i].Reports {
			d.Pools[report.Pool] = d.Pools[report.Pool].Plus(report.Total)
			for _, key := range report.Keys {
				name := Name{report.Pool, string(key.Key)}
				d.Keys[name] = d.Keys[name].Plus(key.Load)
			}
		}
	}
	return d
}
