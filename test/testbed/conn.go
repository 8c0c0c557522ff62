package testbed

import (
	"bufio"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Conn sends and expects raw bytes. Each call has Patience to finish.
type Conn struct {
	net.Conn
	t      testing.TB
	reader *bufio.Reader
}

// Dial connects to host:port or unix:/path.
func Dial(t testing.TB, addr string) *Conn {
	t.Helper()
	network, address := routing.SplitAddress(addr)
	conn, err := net.DialTimeout(network, address, Patience)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	c := &Conn{Conn: conn, t: t}
	c.reader = bufio.NewReader(patientReader{conn})
	return c
}

type patientReader struct{ conn net.Conn }

func (r patientReader) Read(p []byte) (int, error) {
	_ = r.conn.SetReadDeadline(time.Now().Add(Patience))
	return r.conn.Read(p)
}

// Read reads from the buffer that the other methods use.
func (c *Conn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// Write is Send for callers that handle the error.
func (c *Conn) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(Patience))
	return c.Conn.Write(p)
}

// Send writes the bytes.
func (c *Conn) Send(data string) {
	c.t.Helper()
	_, err := c.Write([]byte(data))
	must(c.t, err)
}

// CloseWrite half-closes the connection.
func (c *Conn) CloseWrite() {
	c.t.Helper()
	must(c.t, c.Conn.(interface{ CloseWrite() error }).CloseWrite())
}

// Expect requires exactly these bytes next.
func (c *Conn) Expect(want string) {
	c.t.Helper()
	got := make([]byte, len(want))
	for n := 0; n < len(want); {
		more, err := c.Read(got[n:])
		if err != nil || string(got[n:n+more]) != want[n:n+more] {
			from := max(0, n-100)
			c.t.Fatalf("from byte %d got %.300q (error: %v), want %.300q", from, got[from:n+more], err, want[from:])
		}
		n += more
	}
}

// Line reads a line and returns it without its CRLF.
func (c *Conn) Line() string {
	c.t.Helper()
	line, err := c.line()
	must(c.t, err)
	return line
}

func (c *Conn) line() (string, error) {
	line, err := c.reader.ReadString('\n')
	return strings.TrimSuffix(line, "\r\n"), err
}

// block reads n bytes and the CRLF after them.
func (c *Conn) block(n int) (string, error) {
	data := make([]byte, n+2)
	if _, err := io.ReadFull(c, data); err != nil {
		return "", err
	}
	if string(data[n:]) != "\r\n" {
		return "", errors.New("value does not end in CRLF")
	}
	return string(data[:n]), nil
}

// Rest returns all that arrives until the peer closes or resets the connection.
func (c *Conn) Rest() string {
	c.t.Helper()
	data, err := io.ReadAll(c)
	if err != nil && !errors.Is(err, syscall.ECONNRESET) {
		c.t.Fatalf("waiting for the peer to close, after %.300q: %v", data, err)
	}
	return string(data)
}

// ExpectClosed requires the peer to close without sending anything more.
func (c *Conn) ExpectClosed() {
	c.t.Helper()
	if rest := c.Rest(); rest != "" {
		c.t.Fatalf("got %.300q, want the connection closed", rest)
	}
}
