package redismove

import (
	"bufio"
	"context"
	"errors"
	"io"
	"strconv"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxReported is the longest key that Redis takes by default.
const maxReported = 512 << 20

var errNotRESP3 = errors.New("its reply is not RESP3")

// reports is a connection on which a server names the keys that change. It speaks
// RESP3, since RESP2 needs a subscription, which a full Redis 8 refuses.
type reports struct {
	move.Conn
	in *bufio.Reader
}

func askForReports(ctx context.Context, place routing.Place) (*reports, error) {
	conn, err := move.Dial(ctx, place)
	if err != nil {
		return nil, err
	}
	r := &reports{conn, bufio.NewReader(conn)}
	ignore := func(any) error { return nil } // nothing is copied yet
	if err = r.exchange(ctx, "HELLO 3\r\nCLIENT TRACKING ON BCAST\r\n", ignore); err == nil {
		// A server limits what it keeps for a subscriber that has stopped reading.
		if err = r.exchange(ctx, "SUBSCRIBE __redis__:invalidate\r\nPING\r\n", ignore); isReply(err, "") {
			err = r.exchange(ctx, "", ignore)
		}
	}
	if err != nil {
		_ = r.Close()
		return nil, move.Blame(place, err)
	}
	return r, nil
}

// exchange reads up to a reply that is a status or an error. note gets each report
// on the way: a list of keys, or nil for a flush.
func (r *reports) exchange(ctx context.Context, request string, note func(report any) error) error {
	defer r.Watch(ctx)()
	_, err := io.WriteString(r, request)
	for err == nil {
		var value any
		switch value, err = r.read(); value := value.(type) {
		case string:
			return nil
		case []any:
			if len(value) != 2 {
				continue
			}
			if name, _ := value[0].([]byte); string(name) == "invalidate" {
				err = note(value[1])
			}
		}
	}
	return err
}

// read returns values as package redis does.
func (r *reports) read() (any, error) {
	line, err := r.in.ReadSlice('\n')
	if err != nil {
		return nil, err
	} else if len(line) < len("_\r\n") {
		return nil, errNotRESP3
	}
	mark, text := line[0], string(line[1:len(line)-2])
	n, err := strconv.Atoi(text)
	switch {
	case mark == '+':
		return text, nil
	case mark == '-':
		return nil, redis.Error(text)
	case mark == '_':
		return nil, nil
	case mark == ':':
		return int64(n), err
	case err != nil || n < 0 || n > maxReported:
		return nil, errNotRESP3
	case mark == '$':
		word := make([]byte, n+2)
		_, err = io.ReadFull(r.in, word)
		return word[:n], err
	case mark == '%':
		n *= 2
	case mark != '*' && mark != '>':
		return nil, errNotRESP3
	}
	items := []any{}
	for range n {
		item, err := r.read()
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	return items, nil
}
