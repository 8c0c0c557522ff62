package diff

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// A Flow estimates how the keys that one pool held are shared out after an edit.
type Flow struct {
	// Home and Prefix are set for keys that the edit sends to another pool: those
	// that enter by Home and start with Prefix. Otherwise From and To are one
	// pool in the two tables.
	Home, Prefix string
	From, To     *routing.Pool

	// Share is the part of the keys that change servers.
	Share float64
	// Copies is how many copies are made for each key that the pool holds.
	Copies float64
	// Before and After have each server's part, as in From.Servers and To.Servers.
	// In a replicated pool they add up to its factor. They are nil for a Cluster, where Redis decides.
	Before, After []float64
	// Retagged means that keys with a hash tag move too, beyond Share.
	Retagged bool
	// Carried means that a fleet brings keys along; otherwise they start cold.
	Carried bool
}

// Flows lists every way in which keys change servers between two tables.
func Flows(from, to *routing.Table) []Flow {
	c, _ := Tables(from, to, nil) // with no homes there is nothing to refuse
	var flows []Flow
	classes, measured := c.keyClasses(), map[leg]Flow{}
	for _, pool := range from.DeclaredPools() {
		home := leg{pool, to.Pool(pool.Name)}
		if home.to == nil || home.to.Protocol != pool.Protocol {
			continue
		}
		for _, prefix := range classes {
			l := home.follow([]byte(prefix))
			// A class that only extends a shorter one, or that stays with its pool, is covered already.
			covered := prefix != "" && (l.from.Name == l.to.Name || l == home.follow([]byte(prefix[:len(prefix)-1])))
			if covered || l.from.IsCluster() == l.to.IsCluster() && c.shift(l).Empty() {
				continue
			}
			flow, known := measured[l]
			if !known {
				flow = c.measure(l)
				measured[l] = flow
			}
			if flow.Carried = c.carries(home, l); prefix != "" {
				flow.Home, flow.Prefix = pool.Name, prefix
			}
			flows = append(flows, flow)
		}
	}
	return flows
}

func (c *Change) measure(l leg) Flow {
	flow := Flow{From: l.from, To: l.to, Retagged: l.from.Tag != l.to.Tag}
	flow.Before, flow.After = make([]float64, len(l.from.Servers)), make([]float64, len(l.to.Servers))
	before, after := c.nodesOf(l.from), c.nodesOf(l.to)
	if l.replicated() {
		c.measureHolders(l, &flow)
		return flow
	}
	placement.Measure(&l.from.Map, &l.to.Map, func(i, j int, share float64) {
		flow.Before[i] += share
		flow.After[j] += share
		if before[i] != after[j] {
			flow.Share += share
		}
	})
	if l.from.IsCluster() {
		flow.Before, flow.Share = nil, 1
	}
	if l.to.IsCluster() {
		flow.After, flow.Share = nil, 1
	}
	flow.Copies = flow.Share
	return flow
}

// measureHolders places made-up keys.
func (c *Change) measureHolders(l leg, flow *Flow) {
	const samples = 1 << 16
	var holders []int
	for n := range samples {
		key := strconv.AppendInt(nil, int64(n)*0x9e3779b9, 32)
		holders = l.from.Holders(holders, key)
		for _, i := range holders {
			flow.Before[i] += 1.0 / samples
		}
		holders = l.to.Holders(holders, key)
		for _, j := range holders {
			flow.After[j] += 1.0 / samples
		}
		copies := len(c.recipients(l, key))
		flow.Share += float64(min(copies, 1)) / samples
		flow.Copies += float64(copies) / samples
	}
}

// Readdressed names the servers that keep their name at another address.
func Readdressed(from, to *routing.Pool) (names []string) {
	if from.Managed() || to.Managed() {
		return nil
	}
	for _, server := range to.Servers {
		if i := from.ServerNamed(server.Name); i >= 0 && from.Servers[i].Address != server.Address {
			names = append(names, server.Name)
		}
	}
	return names
}
