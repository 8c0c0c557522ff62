//go:build clients

package clients

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestStockRedisPyCluster(t *testing.T) { onFleet(t, python, "redis_py_cluster.py") }
func TestStockIoredisCluster(t *testing.T) { onFleet(t, "node", "ioredis_cluster.js") }

// onFleet runs a script that asks for changes to the fleet by printing "join", "stop"
// or "kill", and reads a line once each is made. The proxy that it was given stays.
func onFleet(t *testing.T, interpreter, file string) {
	EachRedis(t, func(t *testing.T, describe Describe) {
		fleet := StartFleet(t, describe, 3)
		host, port, _ := net.SplitHostPort(fleet.Addrs()[2])
		ctx, cancel := context.WithTimeout(t.Context(), 3*testbed.Patience)
		defer cancel()
		var complaints strings.Builder
		cmd := exec.CommandContext(ctx, interpreter, file, host, port)
		cmd.Dir, cmd.Stderr = "testdata", &complaints
		in, _ := cmd.StdinPipe()
		out, _ := cmd.StdoutPipe()
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		var said []string
		for lines := bufio.NewScanner(out); lines.Scan(); _, _ = fmt.Fprintln(in) {
			switch said = append(said, lines.Text()); lines.Text() {
			case "join":
				fleet.Join()
			case "stop":
				fleet.Stop(0, syscall.SIGTERM)
			case "kill":
				fleet.Stop(0, syscall.SIGKILL)
				fleet.AwaitMap()
			}
		}
		if err := cmd.Wait(); err != nil || strings.Join(said, " ") != "join stop kill done" {
			t.Fatalf("the job said %q, and ended with %v:\n%s", said, err, complaints.String())
		}
	})
}

func TestStockRedisCliCluster(t *testing.T) {
	EachRedis(t, func(t *testing.T, describe Describe) {
		addrs := StartFleet(t, describe, 2).Addrs()
		var writes, reads, values strings.Builder
		for i := range 30 {
			fmt.Fprintf(&writes, "SET item:%d %d\n", i, i)
			fmt.Fprintf(&reads, "GET item:%d\n", i)
			fmt.Fprintln(&values, i)
		}
		tool(t, addrs[0], writes.String(), "redis-cli", "-c")
		if got := tool(t, addrs[1], reads.String(), "redis-cli", "-c", "-3"); got != values.String() {
			t.Errorf("the other node gave %q", got)
		}
		wantText(t, tool(t, addrs[1], "CLUSTER INFO\nCLUSTER NODES\n", "redis-cli", "-c"), "cluster_state:ok", addrs[0], addrs[1]+"@0 myself,master")
		wantText(t, execute(t, "", "redis-cli", []string{"--cluster", "check", addrs[1]}), "30 keys in 2 masters", "All nodes agree", "All 16384 slots covered")
	})
}
