package rollout

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

const (
	// roomTimeout is for all servers together, since an operator's machine often
	// reaches none.
	roomTimeout = time.Second
	maxAsking   = 128
	// samplesPerServer puts a source's shares within about two points.
	samplesPerServer = 2048
)

// A transfer is a pool of each table, between which the fleet carries keys.
type transfer struct{ from, to *routing.Pool }

// A destination is a server that gets keys, and the part of each source's keys that it gets.
type destination struct {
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
	destinations := destinationsOf(p.transfers)
	readings := readMemories(ctx, destinations)
	for _, in := range destinations {
		mine := readings[in.to.Location()]
		if mine.err != nil {
			p.Unchecked = append(p.Unchecked, mine.err.Error())
			continue
		}
		// What the sources that answer would send may be too much already.
		var known []inflow
		var silent error
		for _, flow := range in.inflows {
			if theirs := readings[flow.from.Location()]; theirs.err != nil {
				silent = theirs.err
			} else if !sameName(flow.from, in.to) || theirs.process() != mine.process() { // or only the address is new
				known = append(known, flow)
			}
		}
		if err := p.checkFit(destination{in.to, known}, readings); err != nil {
			p.warn("the fleet would reject this: %v", err)
		} else if silent != nil {
			p.Unchecked = append(p.Unchecked, fmt.Sprintf("%s gets keys from %v", in.to, silent))
		}
	}
}

func sameName(a, b routing.Place) bool {
	return bulk.Name(a) == bulk.Name(b) && a.Pool.Access.Database == b.Pool.Access.Database
}

func (p *Preview) checkFit(in destination, readings map[routing.Location]*reading) error {
	mine := readings[in.to.Location()]
	if in.to.Pool.Protocol == protocol.Redis {
		need := 0.0
		for _, flow := range in.inflows {
			need += flow.share * readings[flow.from.Location()].redis.data
		}
		return mine.redis.checkFit(in.to, int64(need))
	}
	whole := memcachemove.Intake{Place: in.to, Memory: mine.memcached, Added: len(p.from.PlacesOf(in.to.ID())) == 0}
	for _, flow := range in.inflows {
		whole.Inflows = append(whole.Inflows, memcachemove.Inflow{
			Memory: readings[flow.from.Location()].memcached, Share: flow.share, Stays: len(p.to.PlacesOf(flow.from.ID())) > 0,
		})
	}
	return whole.Obstacle()
}

// sample places the same made-up keys by both pools. It counts those that each old
// server holds, and for each new server those that it gets from each old one.
func (t transfer) sample() (held []float64, passed []map[int]float64) {
	held, passed = make([]float64, len(t.from.Servers)), make([]map[int]float64, len(t.to.Servers))
	// Each new server's index in the old pool, by location or else by name.
	was, located := make([]int, len(t.to.Servers)), map[routing.Location]int{}
	for i := range t.from.Servers {
		located[t.from.Location(i)] = i
	}
	for j, server := range t.to.Servers {
		i, found := located[t.to.Location(j)]
		if !found {
			i = t.from.ServerNamed(server.Name)
		}
		was[j], passed[j] = i, map[int]float64{}
	}
	var before, after []int
	random, key := rand.NewPCG(1, 1), make([]byte, 0, 16)
	for range samplesPerServer * max(len(t.from.Servers), len(t.to.Servers)) {
		key = strconv.AppendUint(key[:0], random.Uint64(), 32)
		before, after = t.from.Holders(before, key), t.to.Holders(after, key)
		for _, i := range before {
			held[i]++
		}
		for _, j := range after {
			// From its former self if that has the key, and otherwise from the owner.
			passed[j][before[max(slices.Index(before, was[j]), 0)]]++
		}
	}
	return held, passed
}

func destinationsOf(transfers []transfer) (destinations []*destination) {
	byLocation, seen := map[routing.Location]*destination{}, map[[2]routing.Location]bool{}
	for _, t := range transfers {
		held, passed := t.sample()
		for j := range passed {
			for i := range held {
				if passed[j][i] == 0 {
					continue
				}
				from, to := routing.Place{Pool: t.from, Server: i}, routing.Place{Pool: t.to, Server: j}
				pair := [2]routing.Location{t.from.Location(i), t.to.Location(j)}
				if pair[0] == pair[1] || seen[pair] { // several pools may list the same servers
					continue
				}
				seen[pair] = true
				if byLocation[pair[1]] == nil {
					byLocation[pair[1]] = &destination{to: to}
					destinations = append(destinations, byLocation[pair[1]])
				}
				byLocation[pair[1]].inflows = append(byLocation[pair[1]].inflows, inflow{from, passed[j][i] / held[i]})
			}
		}
	}
	return destinations
}

func readMemories(ctx context.Context, destinations []*destination) map[routing.Location]*reading {
	ctx, cancel := context.WithTimeout(ctx, roomTimeout)
	defer cancel()
	readings := map[routing.Location]*reading{}
	var asking errgroup.Group
	asking.SetLimit(maxAsking)
	ask := func(place routing.Place) {
		if readings[place.Location()] != nil {
			return
		}
		r := &reading{}
		readings[place.Location()] = r
		asking.Go(func() error {
			if place.Pool.Protocol == protocol.Redis {
				r.redis, r.err = readRedisMemory(ctx, place)
			} else {
				r.memcached, r.err = memcachemove.ReadMemory(ctx, place)
			}
			if r.err != nil && ctx.Err() != nil {
				r.err = fmt.Errorf("%s: no answer in %v", place, roomTimeout)
			}
			return nil
		})
	}
	for _, in := range destinations {
		ask(in.to)
		for _, flow := range in.inflows {
			ask(flow.from)
		}
	}
	_ = asking.Wait()
	return readings
}

// redisMemory is what INFO says of a server's memory.
type redisMemory struct {
	runID, policy string
	used, limit   int64
	data          float64 // the bytes that the pool's databases take
}

func readRedisMemory(ctx context.Context, place routing.Place) (m redisMemory, err error) {
	conn, err := bulk.Connect(ctx, place)
	if err != nil {
		return m, err
	}
	defer conn.Close()
	reply, err := conn.Command(ctx, "INFO")
	if reply.Err() != nil {
		err = fmt.Errorf("it answered INFO with %.100q", bytes.TrimSpace(reply))
	}
	return redisMemoryIn(reply.Info(), place.Pool.Access.Database, place.Pool.Databases), bulk.Blame(place, err)
}

func redisMemoryIn(info resp.Info, first, databases int) redisMemory {
	var keys, allKeys float64
	for name, value := range info {
		var db, count int
		if _, err := fmt.Sscanf(name+":"+value, "db%d:keys=%d", &db, &count); err == nil {
			if allKeys += float64(count); db >= first && db < first+databases {
				keys += float64(count)
			}
		}
	}
	data := info.Int("used_memory")
	for _, other := range []string{"used_memory_startup", "mem_clients_normal", "mem_clients_slaves", "mem_replication_backlog", "mem_aof_buffer"} {
		data -= info.Int(other)
	}
	return redisMemory{
		runID: info["run_id"], policy: info["maxmemory_policy"],
		used: info.Int("used_memory") - info.Int("mem_not_counted_for_evict"), limit: info.Int("maxmemory"),
		data: float64(max(data, 0)) * keys / max(allKeys, 1),
	}
}

func (m redisMemory) checkFit(place routing.Place, need int64) error {
	free, evicts := max(m.limit-m.used, 0), m.policy != "noeviction"
	if m.limit == 0 || need <= free || evicts && place.Pool.Reshard.WhenFull == routing.WhenFullEvict {
		return nil
	}
	advice := "raise its maxmemory"
	if evicts {
		advice += ", or set when_full: evict on its pool to let it evict"
	}
	return fmt.Errorf("%s has no room: its new keys need about %s of memory, and it has %s free under %s; %s",
		place, humanize.IBytes(uint64(need)), humanize.IBytes(uint64(free)), m.policy, advice)
}
