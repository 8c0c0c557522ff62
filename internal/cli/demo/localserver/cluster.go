package localserver

import (
	"bufio"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const formingTimeout = time.Minute

// A ClusterNode is a Redis server in cluster mode, and its bus.
type ClusterNode struct{ Addr, BusAddr string }

// Spec describes the node.
func (n ClusterNode) Spec(args ...string) Spec {
	_, bus, _ := net.SplitHostPort(n.BusAddr)
	return Redis(n.Addr, append([]string{"--cluster-enabled", "yes", "--cluster-port", bus}, args...)...)
}

// FormCluster joins running nodes, shares the slots evenly among the first so many
// primaries, and waits until every node says that the cluster works.
func FormCluster(nodes []ClusterNode, primaries int) error {
	host, port, _ := net.SplitHostPort(nodes[0].Addr)
	_, bus, _ := net.SplitHostPort(nodes[0].BusAddr)
	for i, node := range nodes {
		commands := []string{fmt.Sprint("CLUSTER SET-CONFIG-EPOCH ", i+1)}
		if i < primaries {
			commands = append(commands, fmt.Sprint("CLUSTER ADDSLOTSRANGE ", i*placement.SlotCount/primaries, (i+1)*placement.SlotCount/primaries-1))
		}
		for _, command := range commands {
			if err := Answers(node.Addr, command+"\r\n", "+OK")(); err != nil {
				return err
			}
		}
	}
	for _, node := range nodes[1:] {
		if err := Answers(node.Addr, fmt.Sprintf("CLUSTER MEET %s %s %s\r\n", host, port, bus), "+OK")(); err != nil {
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

func (n ClusterNode) sees(nodes int) bool {
	conn, err := net.DialTimeout("tcp", n.Addr, time.Second)
	if err != nil {
		return false
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(time.Second))
	_, _ = fmt.Fprint(conn, "CLUSTER INFO\r\nECHO ~\r\n")
	info, _ := bufio.NewReader(conn).ReadString('~')
	return strings.Contains(info, "cluster_state:ok") && strings.Contains(info, fmt.Sprintf("cluster_known_nodes:%d\r", nodes))
}
