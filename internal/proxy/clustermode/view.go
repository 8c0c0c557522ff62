package clustermode

import (
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// A View is the Cluster that one listener shows under one plan.
type View struct {
	self  plan.ClusterNode
	nodes []string // at least one
	heir  string
	// Planned is false until the leader has heard of the listener's group.
	Planned bool
}

// ViewOf returns that of a listener with cluster_mode.
func ViewOf(p *plan.Plan, l *config.Listener) View {
	v := View{self: NodeOf(l), nodes: []string{l.Advertise}}
	c := p.Cluster(v.self.ClusterGroup)
	if v.Planned = c != nil; v.Planned && len(c.Nodes) > 0 {
		v.nodes, v.heir = c.Nodes, c.Heir
	}
	return v
}

// ListsKeys reports whether the listener shows the pool's keys to SCAN, KEYS and DBSIZE.
// One that is not advertised does, since repeating a key is better than hiding it.
func (v View) ListsKeys() bool {
	return slices.Index(v.nodes, v.self.Address) <= 0 || v.heir == v.self.Address
}

// Successor returns the node that has a key's slot, if the map has dropped this listener.
func (v View) Successor(key []byte) (slot int, address string) {
	if slices.Contains(v.nodes, v.self.Address) {
		return 0, ""
	}
	slot = placement.Slot(key)
	s := v.shardAt(v.nodes[((slot+1)*len(v.nodes)-1)/placement.SlotCount])
	return slot, s.host + ":" + strconv.Itoa(s.port) // Redis puts no brackets around an IPv6 address
}

// HasPeers reports whether a client may send one command to several nodes.
func (v View) HasPeers() bool { return len(v.nodes) > 1 }

// ID is the listener's own.
func (v View) ID() string { return v.idOf(v.self.Address) }

func (v View) idOf(address string) string { return digest(v.self.Pool + " " + address) }

// A shard is a node with its slots.
type shard struct {
	id, host          string
	port, first, last int
}

func (v View) shardAt(address string) shard {
	host, port, _ := net.SplitHostPort(address)
	s := shard{id: v.idOf(address), host: host}
	s.port, _ = strconv.Atoi(port)
	return s
}

func (v View) shards() (all []shard) {
	for i, address := range v.nodes {
		s := v.shardAt(address)
		s.first, s.last = i*placement.SlotCount/len(v.nodes), (i+1)*placement.SlotCount/len(v.nodes)-1
		all = append(all, s)
	}
	return all
}

func appendInts(dst []byte, numbers ...int) []byte {
	for _, number := range numbers {
		dst = resp.AppendInt(dst, int64(number))
	}
	return dst
}

// Slots is the reply to CLUSTER SLOTS.
func (v View) Slots(version resp.Version) []byte {
	reply := resp.AppendArray(nil, len(v.nodes))
	for _, s := range v.shards() {
		reply = appendInts(resp.AppendArray(reply, 3), s.first, s.last)
		reply = appendInts(resp.AppendBulk(resp.AppendArray(reply, 4), s.host), s.port)
		reply = version.Map(resp.AppendBulk(reply, s.id), 0)
	}
	return reply
}

// Shards is the reply to CLUSTER SHARDS.
func (v View) Shards(version resp.Version) []byte {
	reply, port := resp.AppendArray(nil, len(v.nodes)), "port"
	if v.self.TLS {
		port = "tls-port"
	}
	for _, s := range v.shards() {
		reply = appendInts(resp.AppendArray(resp.AppendBulk(version.Map(reply, 2), "slots"), 2), s.first, s.last)
		reply = version.Map(resp.AppendArray(resp.AppendBulk(reply, "nodes"), 1), 7)
		reply = appendInts(resp.AppendBulk(reply, "id", s.id, port), s.port)
		reply = appendInts(resp.AppendBulk(reply, "ip", s.host, "endpoint", s.host, "role", "master", "replication-offset"), 0)
		reply = resp.AppendBulk(reply, "health", "online")
	}
	return reply
}

// Nodes is the text of CLUSTER NODES. Clients insist on a line for the node that they
// asked, so one that is not advertised passes for a replica of the first.
func (v View) Nodes() string {
	var text strings.Builder
	for i, s := range v.shards() {
		flags := "master"
		if s.id == v.ID() {
			flags = "myself,master"
		}
		fmt.Fprintf(&text, "%s %s:%d@0 %s - 0 0 %d connected %d-%d\n", s.id, s.host, s.port, flags, i+1, s.first, s.last)
	}
	if s := v.shardAt(v.self.Address); !slices.Contains(v.nodes, v.self.Address) {
		fmt.Fprintf(&text, "%s %s:%d@0 myself,slave %s 0 0 1 connected\n", s.id, s.host, s.port, v.idOf(v.nodes[0]))
	}
	return text.String()
}

// Info is the text of CLUSTER INFO.
func (v View) Info(serving bool) string {
	state, known, position := "ok", len(v.nodes), slices.Index(v.nodes, v.self.Address)
	if !serving {
		state = "fail"
	}
	if position < 0 {
		known, position = known+1, 0
	}
	return fmt.Sprintf("cluster_state:%s\r\ncluster_slots_assigned:%[2]d\r\ncluster_slots_ok:%[2]d\r\ncluster_slots_pfail:0\r\ncluster_slots_fail:0\r\n"+
		"cluster_known_nodes:%d\r\ncluster_size:%[4]d\r\ncluster_current_epoch:%[4]d\r\ncluster_my_epoch:%d\r\n",
		state, placement.SlotCount, known, len(v.nodes), position+1)
}
