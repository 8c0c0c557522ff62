// Package rediscluster forms a Redis Cluster out of local servers.
package rediscluster

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const formingTimeout = time.Minute

// A Node is a Redis server in cluster mode, and its bus.
type Node struct{ Addr, BusAddr string }

// Spec describes the node.
func (n Node) Spec(args ...string) localserver.Spec {
	_, bus, _ := net.SplitHostPort(n.BusAddr)
	return localserver.Redis(n.Addr, append([]string{"--cluster-enabled", "yes", "--cluster-port", bus}, args...)...)
}

// Form joins running nodes, shares the slots evenly among the first so many
// primaries, and waits until every node says that the cluster works.
func Form(nodes []Node, primaries int) error {
	host, port, _ := net.SplitHostPort(nodes[0].Addr)
	_, bus, _ := net.SplitHostPort(nodes[0].BusAddr)
	for i, node := range nodes {
		commands := []string{fmt.Sprint("CLUSTER SET-CONFIG-EPOCH ", i+1)}
		if i < primaries {
			commands = append(commands, fmt.Sprint("CLUSTER ADDSLOTSRANGE ", i*placement.SlotCount/primaries, (i+1)*placement.SlotCount/primaries-1))
		}
		for _, command := range commands {
			if err := localserver.Answers(node.Addr, command+"\r\n", "+OK")(); err != nil {
				return err
			}
		}
	}
	for _, node := range nodes[1:] {
		if err := localserver.Answers(node.Addr, fmt.Sprintf("CLUSTER MEET %s %s %s\r\n", host, port, bus), "+OK")(); err != nil {
			return err
		}
	}
	deadline := time.Now().Add(formingTimeout)
	for _, node := range nodes {
		for !node.sees(len(nodes)) {
			if time.Now().After(deadline) {
				return fmt.Errorf("%s did not join the cluster", node.Addr)
			}
			time.Sleep(20 * time.Millisecond)
		}
	}
	return nil
}

func (n Node) sees(nodes int) bool {
	ctx, client := context.Background(), pool.Client{Timeout: time.Second}
	conn, err := client.Dial(ctx, pool.Target{Protocol: protocol.Redis, Network: "tcp", Address: n.Addr})
	if err != nil {
		return false
	}
	defer conn.Close()
	reply, _ := conn.Command(ctx, "CLUSTER", "INFO")
	info := reply.Info()
	return info["cluster_state"] == "ok" && info.Int("cluster_known_nodes") == int64(nodes)
}
