//go:build linux

package main

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// manners are how a client talks, beyond its protocol.
type manners struct{ tls, resp3 bool }

// A client is one connection, and the batch in flight on it.
type client struct {
	socket
	stream io.ReadWriter // the socket, or TLS over it
	batch
	received  int    // bytes of replies, or answers to queries
	unmatched []byte // the start of the next answer
	since     time.Time
}

// A socket blocks: the proxies take a whole batch without its replies being
// read, and a read follows only epoll's word. Go's own sockets would wake the
// runtime's poller as well.
type socket struct {
	net.Conn // nil; TLS calls only Read and Write
	fd       int
}

func (s socket) Read(p []byte) (int, error) {
	n, err := unix.Read(s.fd, p)
	if n == 0 {
		err = io.ErrUnexpectedEOF
	}
	return max(n, 0), err
}

func (s socket) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		n, err = unix.Write(s.fd, p[written:])
		written += max(n, 0)
	}
	return written, err
}

func (c *client) connect(target netip.AddrPort, how manners) error {
	c.stream = c.socket
	if err := errors.Join(
		unix.SetsockoptInt(c.fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		unix.Connect(c.fd, &unix.SockaddrInet4{Addr: target.Addr().As4(), Port: int(target.Port())}),
	); err != nil {
		return err
	}
	switch {
	case how.tls:
		secure := tls.Client(c.socket, &tls.Config{InsecureSkipVerify: true}) //nolint:gosec // our own process, on loopback
		c.stream = secure
		return secure.Handshake() //nolint:noctx // the socket has no deadlines
	case how.resp3:
		if _, err := io.WriteString(c.stream, "HELLO 3\r\nPING\r\n"); err != nil {
			return err
		}
		lines := bufio.NewScanner(c.stream)
		if !lines.Scan() || !bytes.HasPrefix(lines.Bytes(), []byte("%")) {
			return fmt.Errorf("HELLO 3 was answered with %q", lines.Text())
		}
		for lines.Scan() {
			if lines.Text() == "+PONG" {
				break
			}
		}
		return lines.Err()
	}
	return nil
}

// read checks what has arrived, and reports whether the batch is answered.
func (c *client) read(buffer []byte) (done bool, err error) {
	// TLS reads ahead, out of epoll's sight, so it must go on to the end.
	_, readsAhead := c.stream.(*tls.Conn)
	for again := true; again; again = readsAhead && !done {
		n, err := c.stream.Read(buffer)
		if err != nil {
			return false, fmt.Errorf("reading a reply: %w", err)
		}
		if len(c.queries) > 0 {
			if done, err = c.checkQueries(buffer[:n]); err != nil {
				return false, err
			}
			continue
		}
		if due := c.replies[c.received:]; !bytes.HasPrefix(due, buffer[:n]) {
			return false, fmt.Errorf("wrong reply: got %.200q, want %.200q", buffer[:n], due)
		}
		c.received += n
		done = c.received == len(c.replies)
	}
	return done, nil
}
