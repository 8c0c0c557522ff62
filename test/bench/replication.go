//go:build linux

package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"
)

const replicationRow = "%-16s %22s %22s %22s %22s\n"

var replicated = ours{pool: "replication: {factor: 2}", zoned: true}

// A commandLoad is a workload of one memcached command.
type commandLoad struct {
	command string
	shape   workload
}

var replicationLoads = []commandLoad{
	{"get", plain}, {"gets", plain}, {"mg", plain}, {"set", plain},
	{"get", pipeline16}, {"gets", pipeline16}, {"set", pipeline16},
	{"get", get20}, {"gets", get20},
}

func printReplicationHeading(opts options) {
	fmt.Printf("\nReplication: memcached at factor 2, on %d backends in two zones, with %d connections. Every read is a hit.\n", backendCount, opts.connections)
	fmt.Printf("Reads go to the %d in the proxy's zone, which saves sends, so the last ratio is over a plain pool of that size.\n\n", backendCount/2)
	fmt.Printf(replicationRow, "workload", "plain, CPU µs/req", "replicated", "ratio", "over one zone")
}

func (l *lab) compareReplication() error {
	if l.protocol.name != "memcached" {
		return nil
	}
	var runners []*runner
	for _, pool := range []struct {
		peer    peer
		servers int
	}{{cacheproxy, backendCount}, {cacheproxy, backendCount / 2}, {replicated.named("replicated"), backendCount}} {
		backends, err := l.startBackends(pool.servers)
		if err != nil {
			return err
		}
		r, err := l.prepare(pool.peer, backends, plain)
		if err == nil {
			err = awaitSettled(r.site) // until its first sweep, a replicated pool reads primaries
		}
		if err != nil {
			return err
		}
		runners = append(runners, r)
	}
	for _, load := range replicationLoads {
		name := load.command + " " + load.shape.name
		if err := l.raceAt(runners, load); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		whole, oneZone, r := runners[0], runners[1], runners[2]
		fmt.Printf(replicationRow, name, whole.series(cpu).withSpread(2), r.series(cpu).withSpread(2),
			r.over(whole, cpu).withSpread(3), r.over(oneZone, cpu).withSpread(3))
	}
	return nil
}

func awaitSettled(at site) error {
	for start := time.Now(); time.Since(start) < patience; time.Sleep(20 * time.Millisecond) {
		if status, err := fetch[adminReply](at, "/v1/status"); err != nil || status.Settled {
			return err
		}
	}
	return errors.New("the proxy did not settle")
}

func (l *lab) raceAt(runners []*runner, load commandLoad) (err error) {
	for _, r := range runners {
		if r.script, err = load.script(l.protocol, r.listen); err != nil {
			return err
		}
		if _, err := r.load.run(r.script.mix(0), warmUp/4); err != nil {
			return err
		}
	}
	return l.race(runners, flatOut)
}

// script spells the load for one proxy.
func (c commandLoad) script(d dialect, addr string) (*script, error) {
	c.shape.only = onlyReads
	switch c.command {
	case "set":
		c.shape.only = onlyWrites
	case "mg":
		d.readHead, d.readTail = func(int) text { return text{request: "mg"} }, text{request: " v\r\n"}
		d.readItem = func(key, value string) text {
			return text{" " + key, fmt.Sprintf("VA %d\r\n%s\r\n", len(value), value)}
		}
	case "gets":
		s := newScript(d, c.shape)
		return s, s.askForTokens(addr)
	}
	return newScript(d, c.shape), nil
}

// askForTokens turns the script's get into gets. It learns each key's token, which
// stays the same as long as nothing is written.
func (s *script) askForTokens(addr string) error {
	conn, err := new(net.Dialer).DialContext(context.Background(), "tcp", addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	s.readHead.request = "gets"
	request := []byte(s.readHead.request)
	for _, item := range s.readItems {
		request = append(request, item.request...)
	}
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write(append(request, s.readTail.request...)); err != nil {
		return err
	}
	replies := bufio.NewReader(conn)
	for i, item := range s.readItems {
		bare, block, _ := strings.Cut(item.reply, "\r\n")
		header, err := replies.ReadString('\n')
		if err != nil || !strings.HasPrefix(header, bare+" ") {
			return errors.Join(fmt.Errorf("wrong reply: got %.200q, want %q and a token", header, bare), err)
		}
		if _, err := io.CopyN(io.Discard, replies, int64(len(block))); err != nil {
			return err
		}
		s.readItems[i].reply = header + block
	}
	return nil
}
