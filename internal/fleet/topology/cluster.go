package topology

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// maxTries bounds the nodes asked in one round; the next round goes on from there.
const maxTries = 4

// clusterSource reads a Redis Cluster's own map. It keeps asking one node, since
// gossip leaves nodes briefly at odds, and moves on when that node fails or
// reports a failure, as one that is cut off from the rest would.
type clusterSource struct {
	nodes nodes
	seeds []string
	known []string // every node last heard of
	turn  int
}

func (c *clusterSource) discover(ctx context.Context) (shards []routing.Shard, unsettled bool, err error) {
	candidates := slices.Concat(c.seeds, c.known)
	for range min(len(candidates), maxTries) {
		var members []clusterNode
		if members, err = c.read(ctx, candidates[c.turn%len(candidates)]); err == nil {
			shards, unsettled = shardsOf(members)
		}
		if err != nil || unsettled {
			c.turn++
		}
		if err == nil {
			c.known = nil
			for _, m := range members {
				if !m.failing {
					c.known = append(c.known, m.address)
				}
			}
			return shards, unsettled, nil
		}
	}
	return nil, false, err
}

func (c *clusterSource) snapshot() snapshot { return snapshot{nodes: c.known} }

func (c *clusterSource) read(ctx context.Context, address string) ([]clusterNode, error) {
	reply, err := c.nodes.ask(ctx, address, "CLUSTER", "NODES")
	if err != nil {
		return nil, err
	}
	asked, _, _ := net.SplitHostPort(address)
	members, err := parseClusterNodes(reply.Text(), asked)
	if err != nil {
		return nil, fmt.Errorf("CLUSTER NODES at %s: %w", address, err)
	}
	if !slices.ContainsFunc(members, func(m clusterNode) bool { return m.named != "" }) {
		return members, nil
	}
	byName, err := c.prefersHostNames(ctx, address)
	for i, m := range members {
		if byName && m.named != "" {
			members[i].address = m.named
		}
	}
	return members, err
}

// prefersHostNames finds out how redirects will spell a node, as CLUSTER SLOTS
// spells it the same way.
func (c *clusterSource) prefersHostNames(ctx context.Context, address string) (bool, error) {
	const firstNode = 2 // after the range's two ends
	ranges, err := c.nodes.ask(ctx, address, "CLUSTER", "SLOTS")
	for _, r := range ranges.Items() {
		if fields := r.Items(); len(fields) > firstNode {
			if node := fields[firstNode].Items(); len(node) > 0 {
				endpoint := node[0].Text()
				_, notAnIP := netip.ParseAddr(endpoint)
				return endpoint != "" && notAnIP != nil, nil
			}
		}
	}
	return false, err
}

// clusterNode is a line of CLUSTER NODES.
type clusterNode struct {
	id, primaryID string // the latter is empty for a primary
	address       string
	named         string // the address by its announced host name, if it has one
	failing       bool
	slots         []routing.SlotRange
}

// parseClusterNodes reads lines of the form
//
//	id ip:port@bus[,hostname[,...]] flags primary ping pong epoch link slot...
//
// A node that does not know its own IP is at the host that was asked.
func parseClusterNodes(text, asked string) (members []clusterNode, err error) {
	const firstSlot = 8
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < firstSlot {
			return nil, errors.New("a line is too short")
		}
		flags := strings.Split(fields[2], ",")
		if slices.Contains(flags, "handshake") || slices.Contains(flags, "noaddr") {
			continue
		}
		socket, extra, _ := strings.Cut(fields[1], "@")
		colon := strings.LastIndexByte(socket, ':')
		if colon < 0 {
			return nil, errors.New("an address has no port")
		}
		port := socket[colon+1:]
		m := clusterNode{
			id: fields[0], primaryID: strings.TrimPrefix(fields[3], "-"),
			address: net.JoinHostPort(cmp.Or(socket[:colon], asked), port),
			failing: slices.Contains(flags, "fail") || slices.Contains(flags, "fail?"),
		}
		if announced := strings.Split(extra, ","); len(announced) > 1 && announced[1] != "" {
			m.named = net.JoinHostPort(announced[1], port)
		}
		if err := errors.Join(routing.CheckDialAddress(m.address), routing.CheckDialAddress(cmp.Or(m.named, m.address))); err != nil {
			return nil, err
		}
		for _, field := range fields[firstSlot:] {
			if r, err := routing.ParseSlotRange(field); err == nil {
				m.slots = append(m.slots, r)
			} else if !strings.HasPrefix(field, "[") { // which is a migration under way
				return nil, fmt.Errorf("%.32q is not a range of slots", field)
			}
		}
		members = append(members, m)
	}
	if !slices.ContainsFunc(members, func(m clusterNode) bool { return m.primaryID == "" && len(m.slots) > 0 }) {
		return nil, errors.New("no node has any slot")
	}
	slices.SortFunc(members, func(a, b clusterNode) int { return strings.Compare(a.address, b.address) })
	return members, nil
}

// shardsOf includes healthy primaries with no slot, since ASK may lead to them.
func shardsOf(members []clusterNode) (shards []routing.Shard, unsettled bool) {
	covered := 0
	for _, m := range members {
		if m.primaryID != "" || m.failing && len(m.slots) == 0 ||
			slices.ContainsFunc(shards, func(s routing.Shard) bool { return s.Address == m.address }) {
			continue
		}
		shard := routing.Shard{Name: m.address, Address: m.address, Slots: m.slots}
		for _, replica := range members {
			if replica.primaryID == m.id {
				shard.Replicas = append(shard.Replicas, routing.Replica{Address: replica.address, State: routing.ReplicaUnfit})
			}
		}
		for _, r := range m.slots {
			covered += r.Last - r.First + 1
		}
		shards, unsettled = append(shards, shard), unsettled || m.failing
	}
	return shards, unsettled || covered < placement.SlotCount
}
