package chaos

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A client pipelines requests on one connection, and dials again if that breaks.
// It shares no code with the proxy, and unlike a library it takes no reply that
// does not fit its request.
type client struct {
	clock
	protocol  protocol.Name
	addr, via string
	conn      net.Conn
	reader    *bufio.Reader
}

// errRefused is an error reply, after which the connection goes on.
var errRefused = errors.New("refused")

// A misfit is a line that cannot be part of the reply to its request.
type misfit string

func (m misfit) Error() string { return strconv.Quote(string(m)) }

func (c *client) close() {
	if c.conn != nil {
		_ = c.conn.Close()
		c.conn = nil
	}
}

// exchange fills in what came of each op, and reports whether any was sent.
func (c *client) exchange(pipeline []request) bool {
	encode, receive := encodeRedis, c.receiveRedis
	if c.protocol == protocol.Memcached {
		encode, receive = encodeMemcached, c.receiveMemcached
	}
	var wire strings.Builder
	start := c.now()
	for _, r := range pipeline {
		wire.WriteString(encode(r))
		for i := range r {
			r[i].Start, r[i].Via, r[i].Failed = start, c.via, true
		}
	}
	if c.conn == nil {
		conn, err := net.DialTimeout("tcp", c.addr, testbed.Patience)
		if err != nil {
			return false
		}
		c.conn, c.reader = conn, bufio.NewReader(conn)
	}
	_ = c.conn.SetDeadline(time.Now().Add(testbed.Patience))
	_, err := io.WriteString(c.conn, wire.String())
	for _, r := range pipeline {
		if err == nil || errors.Is(err, errRefused) {
			err = receive(r)
			// No fault lasts as long as the deadline.
			if errors.As(err, new(misfit)) || errors.Is(err, os.ErrDeadlineExceeded) {
				r[0].misfit = err.Error()
			}
		}
		for i := range r {
			r[i].End, r[i].Failed = c.now(), err != nil
		}
	}
	if err != nil && !errors.Is(err, errRefused) {
		c.close()
	}
	return true
}

func (c *client) line(errorPrefix string) (string, error) {
	line, err := c.reader.ReadString('\n')
	if err == nil && strings.HasPrefix(line, errorPrefix) {
		err = errRefused
	}
	return strings.TrimSuffix(line, "\r\n"), err
}

// value reads the block that a header line announces.
func (c *client) value(into *op, header, size string) error {
	n, err := strconv.ParseUint(size, 10, 20)
	if err != nil {
		return misfit(header)
	}
	block := make([]byte, n+2)
	if _, err := io.ReadFull(c.reader, block); err != nil {
		return err
	}
	if into.Value = string(block[:n]); n == 0 && !isLog(into.Key) {
		return misfit(header)
	}
	if isQueue(into.Key) {
		into.Value, into.data, _ = strings.Cut(into.Value, "=")
	}
	return nil
}

func keysOf(r request) (keys []string) {
	for i := range r {
		keys = append(keys, r[i].Key)
	}
	return keys
}

func encodeRedis(r request) string {
	switch first := &r[0]; {
	case len(r) > 1:
		return testbed.Command(append([]string{"MGET"}, keysOf(r)...)...)
	case isQueue(first.Key) && first.Kind == history.Read:
		return testbed.Command("EVAL", takeJob, "1", first.Key)
	case isQueue(first.Key):
		return testbed.Command("EVAL", addJob, "1", first.Key, first.Value, dataOf(first.Value))
	case first.Kind == history.Read:
		return testbed.Command("GET", first.Key)
	case first.Kind == history.Delete:
		return testbed.Command("DEL", first.Key)
	case isLog(first.Key):
		return testbed.Command("APPEND", first.Key, first.Value)
	default:
		return testbed.Command("SET", first.Key, first.Value)
	}
}

func (c *client) receiveRedis(r request) error {
	line, err := c.line("-")
	if err != nil {
		return err
	}
	switch first := &r[0]; {
	case len(r) > 1:
		if line == fmt.Sprint("*", len(r)) {
			for i := 0; i < len(r) && err == nil; i++ {
				if err = c.receiveRedis(r[i : i+1]); errors.Is(err, errRefused) {
					err = misfit("an error inside an array")
				}
			}
			return err
		}
	case first.Kind == history.Read:
		if size, ok := strings.CutPrefix(line, "$"); ok && size != "-1" {
			return c.value(first, line, size)
		} else if ok {
			return nil
		}
	case first.Kind == history.Delete:
		if line == ":0" || line == ":1" {
			return nil
		}
	case isLog(first.Key):
		if _, err := fmt.Sscanf(line, ":%d", &first.length); err == nil {
			return nil
		}
	case line == "+OK":
		return nil
	}
	return misfit(line)
}

func encodeMemcached(r request) string {
	switch first := &r[0]; {
	case first.Kind == history.Read:
		return "get " + strings.Join(keysOf(r), " ") + "\r\n"
	case first.Kind == history.Delete:
		return "delete " + first.Key + "\r\n"
	case isLog(first.Key):
		return fmt.Sprintf("add %s 0 0 0\r\n\r\nappend %[1]s 0 0 %d\r\n%s\r\n", first.Key, len(first.Value), first.Value)
	default:
		return fmt.Sprintf("set %s 0 0 %d\r\n%s\r\n", first.Key, len(first.Value), first.Value)
	}
}

// receiveStored takes NOT_STORED for a refusal.
func (c *client) receiveStored() error {
	switch line, err := c.line("SERVER_ERROR "); {
	case err != nil || line == "STORED":
		return err
	case line == "NOT_STORED":
		return errRefused
	default:
		return misfit(line)
	}
}

func (c *client) receiveMemcached(r request) error {
	if r[0].Kind == history.Write && isLog(r[0].Key) {
		// The add only sees to it that there is something to append to.
		if err := c.receiveStored(); err != nil && !errors.Is(err, errRefused) {
			return err
		}
		return c.receiveStored()
	}
	for kind := r[0].Kind; ; {
		line, err := c.line("SERVER_ERROR ")
		switch {
		case err != nil:
			return err
		case kind == history.Read && line == "END", kind == history.Write && line == "STORED",
			kind == history.Delete && (line == "DELETED" || line == "NOT_FOUND"):
			return nil
		}
		words := strings.Fields(line)
		if kind != history.Read || len(words) != 4 || words[0] != "VALUE" || words[2] != "0" {
			return misfit(line)
		}
		i := slices.Index(keysOf(r), words[1])
		if i < 0 {
			return misfit(line)
		}
		if err := c.value(&r[i], line, words[3]); err != nil {
			return err
		}
		r = r[i+1:]
	}
}
