package simulation

import (
	"context"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A routine is blocking code, such as a mover's, that makes one round trip each
// time it is let. It reaches the servers through relays that hold its requests.
type routine struct {
	cancel context.CancelFunc
	ended  chan error
	next   *packet // nil once it has ended
	err    error
}

// A packet is what a routine wrote before it waited for a reply.
type packet struct {
	server *server
	wire   []byte
	passes chan bool
}

func (c *cluster) startRelay(t testing.TB, s *server) {
	s.relay = testbed.UnixAddr(t)
	listener := must(net.Listen("unix", s.relay[len(unixScheme):]))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go c.relay(conn, s)
		}
	}()
}

const unixScheme = "unix:"

func (c *cluster) relay(client net.Conn, s *server) {
	defer client.Close()
	server := must(net.Dial("unix", s.addr[len(unixScheme):]))
	defer server.Close()
	go func() { _, _ = io.Copy(client, server) }()
	for buffer := make([]byte, 4<<10); ; {
		n, err := client.Read(buffer)
		if err != nil {
			return
		}
		p := &packet{s, slices.Clone(buffer[:n]), make(chan bool)}
		if c.packets <- p; !<-p.passes {
			return
		}
		must(server.Write(p.wire))
	}
}

// relayed returns a place as a routine must reach it.
func (c *cluster) relayed(place routing.Place) routing.Place {
	pool := *place.Pool
	pool.Servers = slices.Clone(pool.Servers)
	pool.Servers[place.Server].Address = c.serverAt(place.Address()).relay
	return routing.Place{Pool: &pool, Server: place.Server}
}

func (c *cluster) startRoutine(work func(context.Context) error) *routine {
	ctx, cancel := context.WithCancel(context.Background())
	e := &routine{cancel: cancel, ended: make(chan error, 1)}
	go func() { e.ended <- work(ctx) }()
	c.await(e)
	return e
}

func (c *cluster) await(e *routine) {
	select {
	case e.next = <-c.packets:
	case e.err = <-e.ended:
		e.next = nil
		e.cancel()
	}
}

// advance lets a routine's next request through, or cuts its connection.
func (c *cluster) advance(e *routine, passes bool) {
	e.next.passes <- passes
	c.await(e)
}

func (c *cluster) cutOff(e *routine) {
	for e != nil && e.next != nil {
		c.advance(e, false)
	}
}
