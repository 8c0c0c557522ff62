package plan

import "slices"

// A ClusterGroup says which listeners with cluster_mode appear as one Redis Cluster:
// those that a client could use in each other's place.
type ClusterGroup struct {
	Pool string `json:"pool"`
	TLS  bool   `json:"tls,omitempty"`
	// Rights is a digest of the users and of what the listener allows.
	Rights string `json:"rights,omitempty"`
	// Loopback addresses mean nothing to a client on another host.
	Loopback bool `json:"loopback,omitempty"`
}

// A ClusterNode is one such listener. It is known by the address that it advertises,
// so it stays the same node through a restart, and several may share a load balancer.
type ClusterNode struct {
	ClusterGroup
	Address string `json:"address"`
}

// A Cluster is what a group's clients are told. A proxy that ignores it, or has an old
// one, still answers for every key.
type Cluster struct {
	ClusterGroup
	// Nodes are addresses, in the order that they joined. If there are none, each
	// listener appears alone.
	Nodes []string `json:"nodes,omitempty"`
	// Heir is set while the first node has gone, and is the next to be first.
	Heir string `json:"heir,omitempty"`
}

// Cluster returns that of a group, or nil.
func (p *Plan) Cluster(group ClusterGroup) *Cluster {
	if i := slices.IndexFunc(p.Clusters, func(c Cluster) bool { return c.ClusterGroup == group }); i >= 0 {
		return &p.Clusters[i]
	}
	return nil
}
