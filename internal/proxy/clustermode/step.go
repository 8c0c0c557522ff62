package clustermode

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A client connects to every node, and every proxy reads every plan. So these stay
// small, and the comings and goings of the proxies past them publish nothing.
const (
	maxNodes    = 64
	maxClusters = 64
)

// Feature keeps the plan's clusters. It changes where no key is, so it waits for no barrier.
func Feature() feature.Feature { return feature.Feature{Step: feature.Step{Advance: advance}} }

// candidates are the live listeners of one group.
type candidates struct {
	// drained says of each address whether all its proxies follow the published plan.
	drained map[string]bool
	hosts   map[string]bool
}

func advance(d *feature.Draft) (changed bool) {
	var groups []plan.ClusterGroup
	for _, c := range d.Plan.Clusters {
		groups = append(groups, c.ClusterGroup)
	}
	live := map[plan.ClusterGroup]candidates{}
	for i := range d.Members {
		m := &d.Members[i]
		if m.Fault != "" {
			continue
		}
		for _, node := range m.ClusterNodes {
			group, seen := live[node.ClusterGroup]
			if !seen {
				group = candidates{map[string]bool{}, map[string]bool{}}
				live[node.ClusterGroup] = group
				if d.Plan.Cluster(node.ClusterGroup) == nil && len(groups) < maxClusters && d.HasRoom(feature.Medium) {
					groups = append(groups, node.ClusterGroup)
				}
			}
			others, shared := group.drained[node.Address]
			group.drained[node.Address], group.hosts[m.Host] = m.Drained == d.Plan.Generation && (others || !shared), true
		}
	}

	var next []plan.Cluster
	for _, group := range groups {
		c := plan.Cluster{ClusterGroup: group}
		if was := d.Plan.Cluster(group); was != nil {
			c = *was
		}
		switch found := live[group]; {
		case group.Loopback && len(found.hosts) > 1: // sidecars
			next = append(next, plan.Cluster{ClusterGroup: group})
		case len(found.drained) > 0 || !d.MembersTrusted:
			next = append(next, revise(d, c, found.drained))
		}
	}
	if changed = !slices.EqualFunc(next, d.Plan.Clusters, func(a, b plan.Cluster) bool {
		return a.ClusterGroup == b.ClusterGroup && a.Heir == b.Heir && slices.Equal(a.Nodes, b.Nodes)
	}); changed {
		d.Next.Clusters = next
	}
	return changed
}

// revise drops the nodes that have gone, and adds new ones at the end.
func revise(d *feature.Draft, c plan.Cluster, drained map[string]bool) plan.Cluster {
	// Just after an outage of etcd, a proxy with no record may only be slow to return.
	kept := slices.DeleteFunc(slices.Clone(c.Nodes), func(address string) bool {
		_, lives := drained[address]
		return !lives && d.MembersTrusted
	})
	heir := ""
	// The next node must list the keys before any client's map lacks the first.
	if len(kept) > 0 && kept[0] != c.Nodes[0] && (c.Heir != kept[0] || !drained[c.Heir]) {
		heir = kept[0]
		kept = slices.Insert(kept, 0, c.Nodes[0])
	}
	if len(kept) < maxNodes {
		for _, address := range slices.Sorted(maps.Keys(drained)) {
			if len(kept) < maxNodes && d.HasRoom(feature.Medium) && !slices.Contains(kept, address) {
				kept = append(kept, address)
			}
		}
	}
	c.Nodes, c.Heir = kept, heir
	return c
}
