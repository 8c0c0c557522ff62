package netloop

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// A PipeAddr names both ends of a Pipe.
type PipeAddr string

// Network implements net.Addr.
func (PipeAddr) Network() string { return "pipe" }

func (a PipeAddr) String() string { return string(a) }

// Conn returns the far end, which behaves as a TCP connection does. Call it once.
func (p *Pipe) Conn(name PipeAddr) net.Conn { return &pipeConn{pipe: p, addr: name} }

type pipeConn struct {
	pipe    *Pipe
	addr    net.Addr
	writing sync.Mutex // keeps each write in one piece
}

func (c *pipeConn) Read(p []byte) (int, error) {
	n, err := c.pipe.receive(p)
	return n, c.explain("read", err)
}

func (c *pipeConn) Write(p []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	n, err := c.pipe.send(p)
	return n, c.explain("write", err)
}

func (c *pipeConn) Close() error { return c.explain("close", c.pipe.hangUp()) }

func (c *pipeConn) LocalAddr() net.Addr  { return c.addr }
func (c *pipeConn) RemoteAddr() net.Addr { return c.addr }

func (c *pipeConn) SetDeadline(t time.Time) error {
	return c.setDeadline(t, &c.pipe.inward, &c.pipe.outward)
}

func (c *pipeConn) SetReadDeadline(t time.Time) error  { return c.setDeadline(t, &c.pipe.outward) }
func (c *pipeConn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.pipe.inward) }

func (c *pipeConn) setDeadline(t time.Time, flows ...*flow) error {
	c.pipe.mu.Lock()
	defer c.pipe.mu.Unlock()
	if c.pipe.hungUp {
		return c.explain("set", net.ErrClosed)
	}
	for _, f := range flows {
		f.deadline = t
		f.changed.Broadcast()
	}
	return nil
}

func (c *pipeConn) explain(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) {
		return err
	}
	return &net.OpError{Op: op, Net: c.addr.Network(), Addr: c.addr, Err: err}
}

// SyscallConn serves the health check of a connection pool such as go-redis's, which
// peeks at the descriptor of an idle connection for an end or for unread input.
func (c *pipeConn) SyscallConn() (syscall.RawConn, error) { return peeker{c.pipe}, nil }

type peeker struct{ pipe *Pipe }

func (peeker) Control(func(uintptr)) error    { return errors.ErrUnsupported }
func (peeker) Write(func(uintptr) bool) error { return errors.ErrUnsupported }

// Read does not call peek while there is nothing to see, so the usual check costs no
// system call. Only a descriptor can tell peek of input, so it then gets one that
// holds a copy of the next byte.
func (k peeker) Read(peek func(fd uintptr) bool) error {
	next, err := k.pipe.peek()
	if next == nil {
		return err
	}
	syscall.ForkLock.RLock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err == nil {
		syscall.CloseOnExec(pair[0])
		syscall.CloseOnExec(pair[1])
	}
	syscall.ForkLock.RUnlock()
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	defer func() { _ = syscall.Close(pair[0]) }()
	_, err = syscall.Write(pair[1], next)
	if _ = syscall.Close(pair[1]); err == nil {
		peek(uintptr(pair[0]))
	}
	return os.NewSyscallError("write", err)
}

// peek returns the far end's next byte, or else why none will come, or neither.
func (p *Pipe) peek() ([]byte, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.hungUp:
		return nil, net.ErrClosed
	case p.outward.len() > 0:
		return []byte{p.outward.data[p.outward.start]}, nil
	}
	return nil, p.endCause
}
