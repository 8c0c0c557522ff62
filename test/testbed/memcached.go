package testbed

import (
	"fmt"
	"strconv"
	"strings"
	"testing"
)

// A MemcachedConn is a Conn that also speaks memcached's text protocol.
type MemcachedConn struct{ *Conn }

// DialMemcached connects to a memcached server or listener.
func DialMemcached(t testing.TB, addr string) *MemcachedConn {
	t.Helper()
	return &MemcachedConn{Dial(t, addr)}
}

// Do sends lines, adding CRLF to each, and returns one reply.
func (c *MemcachedConn) Do(lines ...string) string {
	c.t.Helper()
	c.Send(strings.Join(lines, "\r\n") + "\r\n")
	return c.Reply()
}

// Reply reads one whole reply and returns it without its last CRLF, such as
// "STORED" or "VALUE k 0 1\r\nv\r\nEND".
func (c *MemcachedConn) Reply() string {
	c.t.Helper()
	var lines []string
	for {
		line := c.Line()
		lines = append(lines, line)
		switch fields := strings.Fields(line); {
		case len(fields) >= 4 && fields[0] == "VALUE":
			lines = append(lines, c.value(fields[3]))
		case len(fields) >= 2 && fields[0] == "VA":
			return line + "\r\n" + c.value(fields[1])
		case !strings.HasPrefix(line, "STAT "):
			return strings.Join(lines, "\r\n")
		}
	}
}

func (c *MemcachedConn) value(sizeWord string) string {
	c.t.Helper()
	size, err := strconv.Atoi(sizeWord)
	must(c.t, err)
	value, err := c.block(size)
	must(c.t, err)
	return value
}

// Set stores a value and requires STORED.
func (c *MemcachedConn) Set(key, value string) {
	c.t.Helper()
	if reply := c.Do(fmt.Sprintf("set %s 0 0 %d", key, len(value)), value); reply != "STORED" {
		c.t.Fatalf("set %s: got %.300q", key, reply)
	}
}

// Get fetches a value and requires a hit on that key or a miss.
func (c *MemcachedConn) Get(key string) (value string, found bool) {
	c.t.Helper()
	reply := c.Do("get " + key)
	if reply == "END" {
		return "", false
	}
	header, rest, _ := strings.Cut(reply, "\r\n")
	value, ended := strings.CutSuffix(rest, "\r\nEND")
	if !ended || !strings.HasPrefix(header, "VALUE "+key+" ") {
		c.t.Fatalf("get %s: got %.300q", key, reply)
	}
	return value, true
}
