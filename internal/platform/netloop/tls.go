package netloop

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
)

const (
	// maxEncrypted bounds the plain text encrypted ahead of a socket that is full.
	maxEncrypted = 64 << 10
	// smallestRecord is under the size at which crypto/tls splits a write.
	smallestRecord = 1 << 10
)

// secureConn is a TLS connection whose handshake ran in a goroutine. It blocks
// like any net.Conn until a loop takes it over, and is then that loop's transport.
type secureConn struct {
	*tls.Conn
	wire      *cipherStream
	encrypted int // plain text whose records are still in wire.unsent
}

// Secure runs a TLS handshake, as tls.Client or tls.Server, and returns a
// connection that Detach accepts. On failure conn is closed.
func Secure(ctx context.Context, conn net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) (net.Conn, error) {
	wire := &cipherStream{Conn: conn}
	secure := &secureConn{Conn: side(wire, config), wire: wire}
	if err := secure.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return secure, nil
}

// Detach takes a connection away from the Go runtime, for a loop to attach. The
// caller must not use conn again, even after an error.
func Detach(conn net.Conn) (*Socket, error) {
	secure, isSecure := conn.(*secureConn)
	if isSecure {
		conn = secure.wire.Conn
	}
	socket, err := detach(conn)
	if err == nil {
		socket.secure = secure
	}
	return socket, err
}

// NetConn returns the socket underneath.
func (s *secureConn) NetConn() net.Conn { return s.wire.Conn }

// attach turns the connection non-blocking.
func (s *secureConn) attach(loop *Loop, socket transport) {
	s.wire.socket, s.wire.unsent, s.wire.pieces = socket, loop.Arena.NewQueue(), loop.pieces[:]
}

func (s *secureConn) read(p []byte) (n int, more bool, err error) {
	s.wire.readable = true
	for n < len(p) && err == nil {
		var count int
		count, err = s.Read(p[n:])
		n += count
	}
	if errors.Is(err, wouldBlock{}) {
		return n, false, nil
	}
	if n > 0 {
		return n, true, nil // an error is permanent, so the next read meets it again
	}
	return 0, false, err
}

// write counts plain text as written only once its records are, so that the loop
// keeps calling until then.
func (s *secureConn) write(pieces [][]byte) (n int, blocked bool, err error) {
	if s.encrypted == 0 {
		if err := s.encrypt(pieces); err != nil {
			return 0, false, err
		}
	}
	if blocked, err = s.wire.flush(); s.wire.unsent.Len() == 0 {
		n, s.encrypted = s.encrypted, 0
	}
	return n, blocked, err
}

// encrypt gives the last byte of several records a record of its own. memcached 1.6.18
// reads a value that spans records to its very end, and leaves what follows it in
// that record unread until the socket has more.
func (s *secureConn) encrypt(pieces [][]byte) error {
	for i, piece := range pieces {
		s.encrypted += len(piece)
		last := i == len(pieces)-1 || s.encrypted >= maxEncrypted
		if last && len(piece) > 1 && (i > 0 || len(piece) > smallestRecord) {
			if _, err := s.Write(piece[:len(piece)-1]); err != nil {
				return err
			}
			piece = piece[len(piece)-1:]
		}
		if _, err := s.Write(piece); err != nil || last {
			return err
		}
	}
	return nil
}

func (s *secureConn) closeWrite() {
	_ = s.CloseWrite()
	_, _ = s.wire.flush()
	s.wire.socket.closeWrite()
}

func (s *secureConn) close(reset bool) {
	s.wire.unsent.Reset()
	s.wire.socket.close(reset)
}

// cipherStream is what crypto/tls takes for the network.
type cipherStream struct {
	net.Conn
	socket   transport // set once a loop owns the connection
	readable bool
	unsent   buffer.Queue
	pieces   [][]byte // the loop's scratch
}

func (c *cipherStream) Read(p []byte) (n int, err error) {
	if c.socket == nil {
		return c.Conn.Read(p)
	}
	if c.readable {
		n, c.readable, err = c.socket.read(p)
	}
	if n == 0 && err == nil {
		err = wouldBlock{}
	}
	return n, err
}

func (c *cipherStream) Write(p []byte) (int, error) {
	if c.socket == nil {
		return c.Conn.Write(p)
	}
	if c.unsent.Len() > 4*maxEncrypted {
		return 0, errors.New("the TLS peer asks for replies that it does not read")
	}
	c.unsent.Append(p)
	return len(p), nil
}

func (c *cipherStream) SetWriteDeadline(deadline time.Time) error {
	if c.socket == nil {
		return c.Conn.SetWriteDeadline(deadline)
	}
	return nil
}

func (c *cipherStream) flush() (blocked bool, err error) {
	for c.unsent.Len() > 0 && !blocked && err == nil {
		var n int
		n, blocked, err = c.socket.write(c.unsent.Peek(c.pieces))
		c.unsent.Discard(n)
	}
	return blocked, err
}

// wouldBlock is temporary, the one kind of error that crypto/tls does not keep.
type wouldBlock struct{}

func (wouldBlock) Error() string   { return "no input yet" }
func (wouldBlock) Timeout() bool   { return true }
func (wouldBlock) Temporary() bool { return true }
