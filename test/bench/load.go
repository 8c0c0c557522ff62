//go:build linux

package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// patience is how long the load waits for any reply at all.
const patience = 10 * time.Second

// A generator keeps one batch in flight on each of its connections, and compares
// every reply byte with what is due. It is a single epoll loop that spends one
// write and one read on a batch, since it shares its cores with the backends.
type generator struct {
	epoll   int
	clients []client
	input   []byte
}

type client struct {
	fd int
	batch
	received int
	sentAt   time.Time
}

func newGenerator(addr string, connections int) (*generator, error) {
	target, err := netip.ParseAddrPort(addr)
	if err != nil {
		return nil, err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	g := &generator{epoll: epoll, input: make([]byte, 64<<10)}
	for range connections {
		if err := g.connect(target); err != nil {
			g.close()
			return nil, fmt.Errorf("connecting to %s: %w", addr, err)
		}
	}
	return g, nil
}

// connect adds a blocking socket: a batch is small enough to write at once, and
// a read follows only epoll's word.
func (g *generator) connect(target netip.AddrPort) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(len(g.clients))}
	g.clients = append(g.clients, client{fd: fd})
	return errors.Join(
		unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		unix.Connect(fd, &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())}),
		unix.EpollCtl(g.epoll, unix.EPOLL_CTL_ADD, fd, &event),
	)
}

func (g *generator) close() {
	for _, c := range g.clients {
		_ = unix.Close(c.fd)
	}
	_ = unix.Close(g.epoll)
}

// run sends batches until the source or the time runs out, waits for the last
// replies, and returns how long each batch took.
func (g *generator) run(next source, limit time.Duration) ([]time.Duration, error) {
	deadline := time.Now().Add(limit)
	inFlight := 0
	send := func(c *client) error {
		c.requests, c.replies, c.received = c.requests[:0], c.replies[:0], 0
		if next(&c.batch); len(c.requests) == 0 {
			return nil
		}
		inFlight++
		c.sentAt = time.Now()
		return c.write()
	}
	for i := range g.clients {
		if err := send(&g.clients[i]); err != nil {
			return nil, err
		}
	}

	var latencies []time.Duration
	events := make([]unix.EpollEvent, len(g.clients))
	for inFlight > 0 {
		ready, err := unix.EpollWait(g.epoll, events, int(patience.Milliseconds()))
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return nil, err
		case ready == 0:
			return nil, fmt.Errorf("no reply for %v", patience)
		}
		for _, event := range events[:ready] {
			c := &g.clients[event.Fd]
			if err := c.read(g.input); err != nil {
				return nil, err
			}
			if c.received < len(c.replies) {
				continue
			}
			now := time.Now()
			latencies = append(latencies, now.Sub(c.sentAt))
			inFlight--
			if now.Before(deadline) {
				if err := send(c); err != nil {
					return nil, err
				}
			}
		}
	}
	return latencies, nil
}

func (c *client) write() error {
	for rest := c.requests; len(rest) > 0; {
		n, err := unix.Write(c.fd, rest)
		if err != nil {
			return fmt.Errorf("sending a request: %w", err)
		}
		rest = rest[n:]
	}
	return nil
}

func (c *client) read(buffer []byte) error {
	n, err := unix.Read(c.fd, buffer)
	if n == 0 {
		err = io.ErrUnexpectedEOF
	}
	if err != nil {
		return fmt.Errorf("reading a reply: %w", err)
	}
	if due := c.replies[c.received:]; !bytes.HasPrefix(due, buffer[:n]) {
		return fmt.Errorf("wrong reply: got %.200q, want %.200q", buffer[:n], due)
	}
	c.received += n
	return nil
}
