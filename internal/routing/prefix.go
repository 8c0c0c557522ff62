package routing

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// prefixes finds the longest prefix of a key with one map look-up for each
// length in use.
type prefixes struct {
	starts  [256]bool // first bytes, to turn most other keys away at once
	lengths []int     // longest first
	pools   map[string]*Pool
	targets []*Pool // the distinct values of pools
}

func (p *Pool) followPrefixes(key []byte) *Pool {
	for p.prefixes != nil {
		next, _ := p.prefixes.match(key)
		if next == nil {
			break
		}
		p = next
	}
	return p
}

func (x *prefixes) match(key []byte) (to *Pool, length int) {
	if len(key) == 0 || !x.starts[key[0]] {
		return nil, 0
	}
	for _, n := range x.lengths {
		if n <= len(key) {
			if pool := x.pools[string(key[:n])]; pool != nil {
				return pool, n
			}
		}
	}
	return nil, 0
}

func (t *Table) linkPrefixes(pool *Pool, targets map[string]string, at yamlfile.Position) error {
	if len(targets) == 0 {
		return nil
	}
	x := &prefixes{pools: make(map[string]*Pool, len(targets))}
	visited := make([]bool, len(t.Pools))
	for _, prefix := range slices.Sorted(maps.Keys(targets)) {
		target, err := t.peerOf(pool, targets[prefix], at.Key(prefix))
		switch {
		case prefix == "":
			return at.Key(prefix).Errorf("a prefix cannot be empty")
		case err != nil:
			return err
		case target.leadsTo(pool, visited):
			return at.Key(prefix).Errorf("prefixes form a cycle: pool %q leads back to %q", target.Name, pool.Name)
		}
		x.pools[prefix] = target
		x.starts[prefix[0]] = true
		x.lengths = append(x.lengths, len(prefix))
		if !slices.Contains(x.targets, target) {
			x.targets = append(x.targets, target)
		}
	}
	// A key goes to the same pool with a routing prefix as without.
	for prefix := range targets {
		for first := range pool.RoutingPrefixes {
			if _, spelt := targets[first+prefix]; !spelt {
				x.pools[first+prefix], x.starts[first[0]] = x.pools[prefix], true
				x.lengths = append(x.lengths, len(first)+len(prefix))
			}
		}
	}
	slices.Sort(x.lengths)
	slices.Reverse(x.lengths)
	x.lengths = slices.Compact(x.lengths)
	pool.prefixes = x
	return nil
}

// leadsTo follows the prefixes linked so far, so a cycle is found at the link
// that closes it.
func (p *Pool) leadsTo(goal *Pool, visited []bool) bool {
	if p == goal {
		return true
	}
	if p.prefixes == nil || visited[p.Index] {
		return false
	}
	visited[p.Index] = true
	return slices.ContainsFunc(p.prefixes.targets, func(next *Pool) bool { return next.leadsTo(goal, visited) })
}

// Reach returns p and every pool that its prefixes can lead to, always in the
// same order.
func (p *Pool) Reach() []*Pool {
	pools := []*Pool{p}
	for i := 0; i < len(pools); i++ {
		if x := pools[i].prefixes; x != nil {
			for _, target := range x.targets {
				if !slices.Contains(pools, target) {
					pools = append(pools, target)
				}
			}
		}
	}
	return pools
}

// mapped returns the same prefixes, leading to other pools.
func (x *prefixes) mapped(counterpart func(*Pool) *Pool) *prefixes {
	if x == nil {
		return nil
	}
	clone := *x
	clone.pools, clone.targets = maps.Clone(x.pools), slices.Clone(x.targets)
	for prefix, pool := range clone.pools {
		clone.pools[prefix] = counterpart(pool)
	}
	for i, pool := range clone.targets {
		clone.targets[i] = counterpart(pool)
	}
	return &clone
}

// Prefixes returns every prefix that a pool of the table sends on, in no order.
func (t *Table) Prefixes() (all []string) {
	for _, pool := range t.Pools {
		if pool.prefixes != nil {
			all = slices.AppendSeq(all, maps.Keys(pool.prefixes.pools))
		}
	}
	return all
}
