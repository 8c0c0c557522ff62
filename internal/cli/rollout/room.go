package rollout

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// roomPatience is for all servers together, since an operator's machine often
	// reaches none.
	roomPatience = time.Second
	maxAsking    = 128
	// samplesPerServer puts a source's shares within about two points.
	samplesPerServer = 2048
)

// A leg is a pool of each table, between which the fleet carries keys.
type leg struct{ from, to *routing.Pool }

// An intake is a destination, and the part of each source's keys that it gets.
type intake struct {
	to      routing.Place
	inflows []inflow
}

type inflow struct {
	from  routing.Place
	share float64
}

// A reading is one server's answer, in its protocol.
type reading struct {
	memcached memcachemove.Memory
	redis     redisMemory
	err       error
}

func (r *reading) process() string { return cmp.Or(r.redis.runID, r.memcached.Process()) }

// CheckRoom asks the servers, and warns of each that has no room for its new keys.
func (p *Preview) CheckRoom(ctx context.Context) {
	intakes := intakesOf(p.legs)
	readings := readMemories(ctx, intakes)
	for _, in := range intakes {
		mine := readings[locationOf(in.to)]
		if mine.err != nil {
			p.Unchecked = append(p.Unchecked, mine.err.Error())
			continue
		}
		// What the sources that answer would send may be too much already.
		var known []inflow
		var silent error
		for _, flow := range in.inflows {
			if theirs := readings[locationOf(flow.from)]; theirs.err != nil {
				silent = theirs.err
			} else if !sameName(flow.from, in.to) || theirs.process() != mine.process() { // or only the address is new
				known = append(known, flow)
			}
		}
		if err := p.obstacle(intake{in.to, known}, readings); err != nil {
			p.warn("the fleet would reject this: %v", err)
		} else if silent != nil {
			p.Unchecked = append(p.Unchecked, fmt.Sprintf("%s gets keys from %v", in.to, silent))
		}
	}
}

func sameName(a, b routing.Place) bool {
	return move.Name(a) == move.Name(b) && a.Pool.Access.Database == b.Pool.Access.Database
}

func (p *Preview) obstacle(in intake, readings map[routing.Location]*reading) error {
	mine := readings[locationOf(in.to)]
	if in.to.Pool.Protocol == protocol.Redis {
		need := 0.0
		for _, flow := range in.inflows {
			need += flow.share * readings[locationOf(flow.from)].redis.data
		}
		return mine.redis.obstacle(in.to, int64(need))
	}
	whole := memcachemove.Intake{Place: in.to, Memory: mine.memcached, Added: len(p.from.PlacesOf(in.to.ID())) == 0}
	for _, flow := range in.inflows {
		whole.Inflows = append(whole.Inflows, memcachemove.Inflow{
			Memory: readings[locationOf(flow.from)].memcached, Share: flow.share, Stays: len(p.to.PlacesOf(flow.from.ID())) > 0,
		})
	}
	return whole.Obstacle()
}

// intakesOf places the same made-up keys by both pools of each leg.
func intakesOf(legs []leg) (intakes []*intake) {
	byLocation, seen := map[routing.Location]*intake{}, map[[2]routing.Location]bool{}
	for _, l := range legs {
		owned, passed := make([]float64, len(l.from.Servers)), make([]map[int]float64, len(l.to.Servers))
		random, key := rand.NewPCG(1, 1), make([]byte, 0, 16)
		for range samplesPerServer * max(len(l.from.Servers), len(l.to.Servers)) {
			key = strconv.AppendUint(key[:0], random.Uint64(), 32)
			i, j := l.from.Place(key), l.to.Place(key)
			if passed[j] == nil {
				passed[j] = map[int]float64{}
			}
			owned[i]++
			passed[j][i]++
		}
		for j := range passed {
			for i := range owned {
				if passed[j][i] == 0 {
					continue
				}
				from, to := routing.Place{Pool: l.from, Server: i}, routing.Place{Pool: l.to, Server: j}
				pair := [2]routing.Location{l.from.Location(i), l.to.Location(j)}
				if pair[0] == pair[1] || seen[pair] { // several pools may list the same servers
					continue
				}
				seen[pair] = true
				if byLocation[pair[1]] == nil {
					byLocation[pair[1]] = &intake{to: to}
					intakes = append(intakes, byLocation[pair[1]])
				}
				byLocation[pair[1]].inflows = append(byLocation[pair[1]].inflows, inflow{from, passed[j][i] / owned[i]})
			}
		}
	}
	return intakes
}

func readMemories(ctx context.Context, intakes []*intake) map[routing.Location]*reading {
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	readings, slots := map[routing.Location]*reading{}, make(chan struct{}, maxAsking)
	var asking sync.WaitGroup
	ask := func(place routing.Place) {
		if readings[locationOf(place)] != nil {
			return
		}
		r := &reading{}
		readings[locationOf(place)] = r
		asking.Go(func() {
			slots <- struct{}{}
			defer func() { <-slots }()
			if place.Pool.Protocol == protocol.Redis {
				r.redis, r.err = readRedisMemory(ctx, place)
			} else {
				r.memcached, r.err = memcachemove.ReadMemory(ctx, place)
			}
			if r.err != nil && ctx.Err() != nil {
				r.err = fmt.Errorf("%s: no answer in %v", place, roomPatience)
			}
		})
	}
	for _, in := range intakes {
		ask(in.to)
		for _, flow := range in.inflows {
			ask(flow.from)
		}
	}
	asking.Wait()
	return readings
}

func locationOf(place routing.Place) routing.Location { return place.Pool.Location(place.Server) }
