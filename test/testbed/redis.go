package testbed

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"

	"github.com/tidwall/redcon"
)

// A RedisConn is a Conn that also speaks RESP. It shares no code with the
// proxy's own parser, so a fault there cannot hide itself.
type RedisConn struct{ *Conn }

// DialRedis connects to a Redis server or listener.
func DialRedis(t testing.TB, addr string) *RedisConn {
	t.Helper()
	return &RedisConn{Dial(t, addr)}
}

// Command encodes a request.
func Command(args ...string) string {
	data := redcon.AppendArray(nil, len(args))
	for _, arg := range args {
		data = redcon.AppendBulkString(data, arg)
	}
	return string(data)
}

// A Reply is a parsed value. A RESP3 map has its keys and values in turn.
type Reply struct {
	Type  byte // one of + - : $ * and RESP3's _ , # = % ~ >
	Text  string
	Items []Reply
	Null  bool
}

// IsError reports whether the reply is an error.
func (r Reply) IsError() bool { return r.Type == '-' }

// String gives forms such as OK, 3, (nil), (error) ERR no, [a (nil) b] and,
// for a push, >[a b].
func (r Reply) String() string {
	switch {
	case r.Null:
		return "(nil)"
	case r.IsError():
		return "(error) " + r.Text
	case r.Type == '>':
		return ">" + fmt.Sprint(r.Items)
	case r.Items != nil:
		return fmt.Sprint(r.Items)
	}
	return r.Text
}

// Do sends a command and returns its reply.
func (c *RedisConn) Do(args ...string) Reply {
	c.t.Helper()
	c.Send(Command(args...))
	return c.Reply()
}

// Try is Do for other goroutines than the test's: it returns what went wrong.
func (c *RedisConn) Try(args ...string) (Reply, error) {
	if _, err := c.Write([]byte(Command(args...))); err != nil {
		return Reply{}, err
	}
	return c.reply()
}

// Want sends a command and requires a reply whose String is want.
func (c *RedisConn) Want(want string, args ...string) {
	c.t.Helper()
	if got := c.Do(args...).String(); got != want {
		c.t.Fatalf("%.100q: got %.300q, want %.300q", args, got, want)
	}
}

// Keys lists a server's keys, but for the proxy's own.
func (c *RedisConn) Keys() (keys []string) {
	c.t.Helper()
	for _, key := range c.Do("KEYS", "*").Items {
		if !protocol.IsReserved([]byte(key.Text)) {
			keys = append(keys, key.Text)
		}
	}
	return keys
}

// Reply reads the next reply.
func (c *RedisConn) Reply() Reply {
	c.t.Helper()
	reply, err := c.reply()
	must(c.t, err)
	return reply
}

// Info returns a field of INFO, or "" if there is none.
func (c *RedisConn) Info(field string) string {
	c.t.Helper()
	_, rest, _ := strings.Cut(c.Do("INFO", "everything").Text, "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

func (c *RedisConn) reply() (Reply, error) {
	line, err := c.line()
	if err != nil {
		return Reply{}, fmt.Errorf("reading a reply: %w", err)
	}
	if strings.IndexAny(line, "+-:$*_,#=%~>") != 0 {
		return Reply{}, fmt.Errorf("not a RESP reply: %.300q", line)
	}
	r := Reply{Type: line[0], Null: line[0] == '_'}
	if strings.IndexByte("$=*%~>", r.Type) < 0 {
		r.Text = line[1:]
		return r, nil
	}
	n, err := strconv.Atoi(line[1:])
	switch {
	case err != nil:
	case n < 0:
		r.Null = true
	case r.Type == '$', r.Type == '=':
		r.Text, err = c.block(n)
	default:
		if r.Type == '%' {
			n *= 2
		}
		r.Items = make([]Reply, n)
		for i := 0; i < n && err == nil; i++ {
			r.Items[i], err = c.reply()
		}
	}
	return r, err
}
