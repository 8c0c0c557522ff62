package memcachemove

import (
	"bufio"
	"bytes"
	"io"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// batchSize is how many keys share a round trip. Their requests, or else their
// replies, fit a socket's buffer, so that neither side waits for the other to read.
const batchSize = 128

// client pipelines meta commands on a blocking connection. Its errors name the
// server, and a failed send shows at the next read.
type client struct {
	place routing.Place
	in    *bufio.Reader
	out   *bufio.Writer
}

func newClient(place routing.Place, conn move.Conn) client {
	const bufferSize = 32 << 10
	return client{place, bufio.NewReaderSize(conn, bufferSize), bufio.NewWriterSize(conn, bufferSize)}
}

func (c client) send(wire []byte) { _, _ = c.out.Write(wire) }

// line is valid until the next read.
func (c client) line() ([]byte, error) {
	if err := c.out.Flush(); err != nil {
		return nil, move.Blame(c.place, err)
	}
	line, err := c.in.ReadSlice('\n')
	return line, move.Blame(c.place, err)
}

func (c client) status() (status, error) {
	line, err := c.line()
	if err != nil {
		return status{}, err
	}
	s, err := parseStatus(line)
	return s, move.Blame(c.place, err)
}

// statuses reads that many replies.
func (c client) statuses(count int) (all []status, err error) {
	all = make([]status, count)
	for i := range all {
		if all[i], err = c.status(); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// ask sends one request for each key.
func (c client) ask(keys [][]byte, request func(key []byte) []byte) ([]status, error) {
	for _, key := range keys {
		c.send(request(key))
	}
	return c.statuses(len(keys))
}

func (c client) item() (memcache.MetaItem, error) {
	reply, err := c.line()
	if err != nil {
		return memcache.MetaItem{}, err
	}
	if words := bytes.Fields(reply); len(words) > 1 && string(words[0]) == "VA" {
		size, _ := strconv.ParseUint(string(words[1]), 10, 30) // a bad one fails the parse below
		head := len(reply)
		reply = slices.Concat(reply, make([]byte, int(size)+len(crlf)))
		if _, err := io.ReadFull(c.in, reply[head:]); err != nil {
			return memcache.MetaItem{}, move.Blame(c.place, err)
		}
	}
	item, ok := parseItem(reply)
	if !ok {
		return item, move.Blame(c.place, unexpected(reply))
	}
	return item, nil
}
