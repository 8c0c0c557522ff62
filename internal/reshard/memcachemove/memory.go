package memcachemove

import (
	"context"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// memcached takes memory a page at a time, and cuts each into chunks of one size.
	pageSize = 1 << 20
	// unevenness is how far past its due a placement may load one server.
	unevenness = 1.25

	wayThrough = "give it more memory, or set when_full: evict on its pool to let it evict"
)

// Memory is what one server has, and what it does when that runs out.
type Memory struct {
	limit, allocated int64
	largestItem      int64
	evicts           bool
	classes          map[int64]class // by the size of a chunk

	// Each of these changes when the server loses an item in that way.
	evictions, refusals, flushes int64
	process                      string
}

// A class is the bytes in the pages that were cut into chunks of one size.
type class struct{ used, free int64 }

// ReadMemory asks a server.
func ReadMemory(ctx context.Context, place routing.Place) (m Memory, err error) {
	s, err := bulk.Open(ctx, place)
	if err != nil {
		return m, err
	}
	defer s.Conn.Close()
	var general, settings, slabs, items store.Stats
	for form, into := range map[string]*store.Stats{"": &general, "settings": &settings, "slabs": &slabs, "items": &items} {
		if *into, err = s.Stats(ctx, form); err != nil {
			return m, err
		}
	}
	m = Memory{
		limit: general.Number("limit_maxbytes"), largestItem: settings.Number("item_size_max"), evicts: settings["evictions"] != "off",
		classes: map[int64]class{}, evictions: general.Number("evictions"), refusals: general.Number("store_no_memory"),
		flushes: general.Number("cmd_flush"), process: fmt.Sprint(general.Process()),
	}
	for name := range slabs {
		if id, isClass := strings.CutSuffix(name, ":chunk_size"); isClass {
			size := slabs.Number(name)
			m.classes[size] = class{size * slabs.Number(id+":used_chunks"), size * slabs.Number(id+":free_chunks")}
			m.allocated += pageSize * slabs.Number(id+":total_pages")
			m.refusals += items.Number("items:" + id + ":outofmemory")
		}
	}
	return m, nil
}

// Process tells one run of a server from the next.
func (m Memory) Process() string { return m.process }

// isFull is the usual state of a cache, in which each new item pushes out an old one.
func (m Memory) isFull() bool { return m.evictions > 0 && m.allocated+pageSize > m.limit }

// An Intake is a destination and all that it is to get.
type Intake struct {
	Place  routing.Place
	Memory Memory
	// Added is set for a server that the old table lacks.
	Added   bool
	Inflows []Inflow
}

// An Inflow is what one source hands over.
type Inflow struct {
	Memory Memory
	// Share is the part of the source's items, by size.
	Share float64
	// Stays is set for a source that the new table has too.
	Stays bool
}

// Obstacle says why the destination has no room, and how to get past that, or is nil.
func (in Intake) Obstacle() error {
	for _, flow := range in.Inflows {
		if mine, theirs := in.Memory.largestItem, flow.Memory.largestItem; mine < theirs {
			return fmt.Errorf("%s has no room for items over %s, while their old server takes %s; raise its -I", in.Place, size(mine), size(theirs))
		}
	}
	need, free := in.need(), max(in.Memory.limit-in.Memory.allocated, 0)
	if need <= free || in.mayEvict() {
		return nil
	}
	advice := wayThrough
	if !in.Memory.evicts {
		advice = "give it more memory, or run it without -M and set when_full: evict on its pool"
	}
	return fmt.Errorf("%s has no room: its new keys need about %s of memory, and it has %s free; %s", in.Place, size(need), size(free), advice)
}

// need counts only the pages that the destination has yet to take.
func (in Intake) need() (total int64) {
	bySize := map[int64]int64{}
	for _, flow := range in.Inflows {
		for size, c := range flow.Memory.classes {
			bySize[size] += int64(flow.Share * float64(c.used))
		}
	}
	for size, need := range bySize {
		// A class gets its first page whatever the limit.
		if c, exists := in.Memory.classes[size]; exists || need > pageSize {
			total += max(need-c.free, 0)
		}
	}
	return total
}

// mayEvict reports whether the destination's evictions let the edit go on.
func (in Intake) mayEvict() bool {
	return in.Memory.evicts && (in.Place.Pool.Reshard.WhenFull == routing.WhenFullEvict || in.takesOverFullCache())
}

// takesOverFullCache reports whether a new server gives keys as much memory as
// they had on servers that were evicting them. Writes alone will fill it sooner or
// later, and it then evicts as they did.
func (in Intake) takesOverFullCache() bool {
	had, full, joinsAsPeer := 0.0, false, true
	for _, flow := range in.Inflows {
		had += flow.Share * float64(flow.Memory.limit)
		full = full || flow.Memory.isFull()
		joinsAsPeer = joinsAsPeer && flow.Stays && flow.Memory.limit <= in.Memory.limit
	}
	if joinsAsPeer {
		had /= unevenness
	}
	return in.Added && full && had <= float64(in.Memory.limit)
}

// lossSince says how the destination may have lost a copy since its Memory was read.
func (in Intake) lossSince(now Memory) error {
	switch before := in.Memory; {
	case now.process != before.process, now.flushes != before.flushes:
		return fmt.Errorf("%s was restarted or flushed, and lost its copies; apply the edit again", in.Place)
	case now.refusals != before.refusals:
		return fmt.Errorf("%s has no room: %w", in.Place, store.ErrNoMemory)
	case now.evictions != before.evictions && !in.mayEvict():
		return fmt.Errorf("%s has no room: it evicted items while keys were copied to it; %s", in.Place, wayThrough)
	}
	return nil
}

func size(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
