package hotkey

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// A key is write-hot with fewer than writeHotRatio reads to a write, and
	// until it has writeCoolRatio again.
	writeHotRatio  = 8
	writeCoolRatio = 12
	// readsPerFill is the least reads that each copy should serve between two
	// writes, since every write costs it a delete and a fill.
	readsPerFill = 4

	// copyShare is the part of a server's fair load that one copy should carry.
	copyShare = 0.1
	// minCopies gives a key enough servers for one of them to have room.
	minCopies = 2
	// maxCopies bounds a key's copies, and so the deletes that follow a write.
	maxCopies = 63
	// pinnedCopies is the least that a pinned key gets, servers permitting.
	pinnedCopies = 7
	// A key sheds copies only when it has over surplus times what it needs.
	surplus = 2

	// maxPlanBytes bounds the hot keys in a plan: with the largest routing
	// document it stays under etcd's request limit. The hottest come first.
	maxPlanBytes = 224 << 10
)

// A policy decides the hot keys of the next plan. It is pure.
type policy struct {
	Table  *routing.Table
	Demand Demand
	// DefaultMode is that of a pool that sets none.
	DefaultMode routing.HotKeyMode
	// Outages are the servers that are out of service, where a copy is no use.
	Outages []plan.Outage
	// Absent are those of replicated pools.
	Absent []routing.ServerID
	// Unreachable are the servers on which some proxy could not clear a copy.
	Unreachable []routing.ServerID
	// Nonce is unique to the next plan.
	Nonce string
}

func (p *policy) mode(pool *routing.Pool) routing.HotKeyMode {
	return cmp.Or(pool.HotKeys.Mode, p.DefaultMode)
}

// A candidate is a key on its way into the next plan, or out of it.
type candidate struct {
	plan.HotKey
	pool   *routing.Pool
	out    []string // its pool's servers that can hold no copy
	listed bool     // in the present plan
	score  float64
	// weight is its load in units of one server's fair load.
	weight float64
	hot    bool
	want   int // copies
}

// next moves every copy one step on in its life, and starts and ends lives as
// the demand calls for. Every proxy must have drained the plan that has current.
// The result is in order of name.
func (p *policy) next(current []plan.HotKey) []plan.HotKey {
	candidates := p.candidates(current)
	room := maxPlanBytes
	skewed := map[string]bool{}
	for _, c := range candidates {
		if c.pool != nil && c.loaded(thresholdFor(c.pool, p.Demand.Pools[c.Pool], 1, false)) {
			skewed[c.Pool] = true
		}
	}
	for _, c := range candidates {
		p.assess(c, skewed[c.Pool])
		c.advance()
		c.followSlots()
		if c.listed {
			room -= c.size()
		}
	}
	slices.SortStableFunc(candidates, func(a, b *candidate) int { return cmp.Compare(b.score, a.score) })
	room += makeRoom(candidates, room)

	var next []plan.HotKey
	loads, promotions := newServerLoads(candidates), 0
	for _, c := range candidates {
		if !c.listed {
			if !c.hot || room < c.size() {
				continue
			}
			room -= c.size()
		}
		for c.live() < c.want {
			server, found := loads.lightest(c)
			if !found || room < copySize(server) {
				break
			}
			room -= copySize(server)
			promotions++
			loads.add(c, plan.Copy{
				Server: server, Tag: c.tagFor(server), Promotion: p.Nonce + strconv.FormatInt(int64(promotions), 36), State: plan.CopyAnnounced,
			})
		}
		if c.hot || len(c.Copies) > 0 {
			next = append(next, c.HotKey)
		}
	}
	slices.SortFunc(next, func(a, b plan.HotKey) int { return compareNames(NameOf(&a), NameOf(&b)) })
	return next
}

func compareNames(a, b Name) int {
	return cmp.Or(strings.Compare(a.Pool, b.Pool), strings.Compare(a.Key, b.Key))
}

// candidates returns the keys that are listed, pinned or reported, by name.
func (p *policy) candidates(current []plan.HotKey) []*candidate {
	byName := map[Name]*candidate{}
	get := func(name Name) *candidate {
		if byName[name] == nil {
			byName[name] = &candidate{HotKey: plan.HotKey{Pool: name.Pool, Key: []byte(name.Key)}}
		}
		return byName[name]
	}
	for _, key := range current {
		key.Pinned = false
		byName[NameOf(&key)] = &candidate{HotKey: key, listed: true}
	}
	for _, home := range p.Table.Pools {
		for _, key := range home.HotKeys.Pinned {
			get(Name{home.Route([]byte(key)).Name, key}).Pinned = true
		}
	}
	for name := range p.Demand.Keys {
		get(name)
	}
	var all []*candidate
	unreachable := p.unreachableServers()
	for _, name := range slices.SortedFunc(maps.Keys(byName), compareNames) {
		c := byName[name]
		c.Load, c.pool = p.Demand.Keys[name], holder(p.Table, &c.HotKey)
		for _, outage := range p.Outages {
			if outage.Pool == c.Pool {
				c.out = append(c.out, outage.Server)
			}
		}
		if c.pool != nil && c.pool.IsCluster() {
			c.out = c.pool.Slotless()
		}
		c.out = slices.Concat(c.out, unreachable[c.Pool])
		all = append(all, c)
	}
	return all
}

// unreachableServers names the Unreachable and the Absent in each pool that has them.
func (p *policy) unreachableServers() map[string][]string {
	names := map[string][]string{}
	for _, id := range slices.Concat(p.Unreachable, p.Absent) {
		for _, place := range p.Table.PlacesOf(id) {
			names[place.Pool.Name] = append(names[place.Pool.Name], place.Pool.Servers[place.Server].Name)
		}
	}
	return names
}

// holder returns the key's pool, or nil if the table sends the key there no more.
func holder(table *routing.Table, key *plan.HotKey) *routing.Pool {
	if pool := table.Pool(key.Pool); pool != nil && pool.Route(key.Key) == pool {
		return pool
	}
	return nil
}

// loaded reports whether a key's load makes it hot, or keeps it so.
func (c *candidate) loaded(t threshold) bool {
	score := t.score(c.Load)
	return score >= 1 || c.listed && score >= coolScore
}

// assess decides whether a key is hot, and how many copies it should have.
func (p *policy) assess(c *candidate, skewed bool) {
	if c.pool == nil || p.mode(c.pool) == routing.HotKeysOff {
		return
	}
	total, servers := p.Demand.Pools[c.Pool], len(c.pool.Servers)
	threshold := thresholdFor(c.pool, total, 1, skewed)
	c.score = threshold.score(c.Load)
	loaded := c.loaded(threshold)
	c.hot = loaded || c.Pinned

	c.weight = c.Load.Reads / max(total.Requests(), 1) * float64(servers)
	if c.Load.Bytes >= coolScore*threshold.bytes {
		c.weight = max(c.weight, c.Load.Bytes/max(total.Bytes, 1)*float64(servers))
	}
	ratio := float64(writeHotRatio)
	if c.WriteHot {
		ratio = writeCoolRatio
	}
	c.WriteHot = loaded && c.Load.Reads < ratio*c.Load.Writes

	mildWeight := copyShare
	if c.listed && !c.Mild {
		mildWeight *= coolScore
	}
	copied := p.mode(c.pool) == routing.HotKeysCopy
	c.Mild = copied && !c.Pinned && c.weight < mildWeight
	if !copied {
		return
	}
	if loaded && !c.WriteHot {
		affordable := c.Load.Reads/max(c.Load.Writes*readsPerFill, forgottenRate) - 1
		c.want = int(max(1, min(max(math.Ceil(c.weight/copyShare), minCopies), affordable, maxCopies)))
	}
	if c.Pinned {
		c.want = max(c.want, pinnedCopies)
	}
	c.want = min(c.want, servers-1)
}

// advance drops retiring copies, activates announced ones, and retires a surplus
// and those on servers that are out.
func (c *candidate) advance() {
	keep := c.live()
	if keep > surplus*c.want {
		keep = c.want
	}
	var copies []plan.Copy
	for _, held := range c.Copies {
		if held.State == plan.CopyRetiring {
			continue
		}
		if held.State = plan.CopyActive; len(copies) >= keep || slices.Contains(c.out, held.Server) {
			held.State = plan.CopyRetiring
		}
		copies = append(copies, held)
	}
	c.Copies = copies
}

// makeRoom keeps a full plan from shutting out a key that turns viral: it cuts
// back the keys that are far cooler than the hottest one in want of copies. It
// returns the bytes free at once; those of retiring copies follow a step later.
func makeRoom(hottestFirst []*candidate, room int) (freed int) {
	const farCooler = 4
	i := slices.IndexFunc(hottestFirst, func(c *candidate) bool { return c.hot && (!c.listed || c.live() < c.want) })
	if i < 0 {
		return 0
	}
	needy := hottestFirst[i]
	lacking := -room
	if !needy.listed {
		lacking += needy.size()
	}
	longest := slices.MaxFunc(needy.pool.Servers, func(a, b routing.Server) int { return len(a.Name) - len(b.Name) })
	lacking += max(0, needy.want-needy.live()) * copySize(longest.Name)
	for _, c := range slices.Backward(hottestFirst) {
		if lacking <= 0 || c.score*farCooler >= needy.score {
			break
		}
		if !c.listed {
			c.hot = false
			continue
		}
		lacking -= c.size()
		c.hot, c.want = false, 0
		for i := range c.Copies {
			c.Copies[i].State = plan.CopyRetiring
		}
		if len(c.Copies) == 0 {
			c.listed = false
			freed += c.size()
		}
	}
	return freed
}

// live counts the copies that are not retiring.
func (c *candidate) live() (n int) {
	for _, held := range c.Copies {
		if held.State != plan.CopyRetiring {
			n++
		}
	}
	return n
}

func (c *candidate) size() int {
	size := storedSize(c.Key) + quotedSize(c.Pool)
	for _, held := range c.Copies {
		size += copySize(held.Server)
	}
	return size
}

// copySize bounds what a copy takes in a plan.
func copySize(server string) int {
	const fields = 80
	return fields + quotedSize(server)
}

func quotedSize(name string) int { return len(strconv.Quote(name)) }
