package redismove

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

type command struct {
	name string
	args redis.Args
}

func cmd(name string, args ...any) command { return command{name, args} }

func (c command) with(words [][]byte) command { return command{c.name, c.args.AddFlat(words)} }

// pipeline returns every reply, and the first that is an error as one too.
func pipeline(conn redis.Conn, commands ...command) ([]any, error) {
	if len(commands) == 0 {
		return nil, nil
	}
	for _, c := range commands {
		_ = conn.Send(c.name, c.args...) // a failure shows in Do
	}
	replies, err := redis.Values(conn.Do(""))
	return replies, cmp.Or(err, firstError(replies))
}

func firstError(replies []any) error {
	for _, reply := range replies {
		if err, failed := reply.(redis.Error); failed {
			return err
		}
	}
	return nil
}

// isReply reports whether err is an error reply that starts with one of prefixes.
func isReply(err error, prefixes ...string) bool {
	reply, ok := errors.AsType[redis.Error](err)
	return ok && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(string(reply), prefix) })
}

// classify marks the error replies that another attempt would meet again.
func classify(err error) error {
	switch {
	case isReply(err, "ERR DUMP payload version"):
		return fmt.Errorf("%w: %w; an older Redis cannot load the values of a newer one", move.ErrImpossible, err)
	case isReply(err, "OOM"):
		return fmt.Errorf("%w: there is no room: %w", move.ErrImpossible, err)
	case isReply(err, "NOPERM", "ERR unknown", "ERR The user executing", "ERR ACL failure", "ERR Protocol error", "ERR Bad data format"):
		return fmt.Errorf("%w: %w", move.ErrImpossible, err)
	}
	return err
}

// A server is one connection, for one goroutine at a time. Its errors name it.
type server struct {
	place routing.Place
	links move.Links[redis.Conn]
}

func newServer(place routing.Place) server {
	wrap := func(_ routing.Place, conn move.Conn) redis.Conn { return redis.NewConn(conn, 0, 0) }
	return server{place, move.Links[redis.Conn]{Wrap: wrap}}
}

// use keeps to one connection throughout work.
func (s *server) use(ctx context.Context, work func(redis.Conn) error) error {
	err := s.links.Use(ctx, func(conns []redis.Conn) error { return work(conns[0]) }, s.place)
	if _, named := errors.AsType[*move.ServerError](err); named {
		return err
	}
	return s.blame(err)
}

func (s *server) blame(err error) error { return move.Blame(s.place, err) }

func (s *server) ask(ctx context.Context, commands ...command) (replies []any, err error) {
	err = s.use(ctx, func(conn redis.Conn) error {
		replies, err = pipeline(conn, commands...)
		return err
	})
	return replies, err
}

func (s *server) do(ctx context.Context, name string, args ...any) (any, error) {
	replies, err := s.ask(ctx, cmd(name, args...))
	if err != nil {
		return nil, err
	}
	return replies[0], nil
}

// Close implements move.Source.
func (s *server) Close() { s.links.Close() }

// info is the fields of a reply to INFO.
type info map[string]string

func parseInfo(reply any) info {
	text, _ := redis.String(reply, nil)
	fields := info{}
	for line := range strings.Lines(text) {
		if name, value, found := strings.Cut(strings.TrimSpace(line), ":"); found {
			fields[name] = value
		}
	}
	return fields
}

func (i info) number(name string) int64 {
	n, _ := strconv.ParseInt(i[name], 10, 64)
	return n
}

// A process is what an attempt knows of the one behind an address.
type process struct {
	info info // the newest
	// Its clock is ahead of the proxy's by something between these.
	aheadLeast, aheadMost time.Duration
}

// observe takes in the reply to an INFO that was sent at asked.
func (p *process) observe(reply any, asked time.Time) error {
	now := parseInfo(reply)
	switch {
	case p.info != nil && p.info["run_id"] != now["run_id"]:
		return errors.New("it has restarted, or its address leads to another server")
	case now["role"] == "slave":
		return errors.New("it is a replica")
	}
	if micros := now.number("server_time_usec"); micros > 0 {
		clock := time.UnixMicro(micros)
		least, most := time.Until(clock), clock.Sub(asked)
		if p.info != nil && least <= p.aheadMost && most >= p.aheadLeast { // or else a clock was set
			least, most = max(least, p.aheadLeast), min(most, p.aheadMost)
		}
		p.aheadLeast, p.aheadMost = least, most
	}
	p.info = now
	return nil
}

// skew is what to add to a time of one process for that of another, in
// milliseconds. It is 0 unless the clocks are seen to differ, and errs early.
func skew(from, to *process) int64 {
	least, most := to.aheadLeast-from.aheadMost, to.aheadMost-from.aheadLeast
	if least <= time.Millisecond && most >= -time.Millisecond {
		return 0
	}
	return least.Milliseconds()
}
