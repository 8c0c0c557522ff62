package memcachemove

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// server is a blocking connection, and where it leads.
type server struct {
	place routing.Place
	conn  *pool.Conn
}

func (s server) blame(err error) error { return move.Blame(s.place, err) }

// connect returns a connection that the caller must close.
func connect(ctx context.Context, place routing.Place) (server, error) {
	conn, err := move.Connect(ctx, place)
	return server{place, conn}, err
}

// use lends work one of the client's connections. work names the server in its errors.
func use(ctx context.Context, client *pool.Client, place routing.Place, work func(server) error) error {
	connected := false
	err := client.Use(ctx, pool.TargetAt(place), func(conn *pool.Conn) error {
		connected = true
		return work(server{place, conn})
	})
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case !connected:
		return move.Blame(place, err)
	}
	return err
}

func useBoth(ctx context.Context, client *pool.Client, path move.Path, work func(from, to server) error) error {
	return use(ctx, client, path.From, func(from server) error {
		return use(ctx, client, path.To, func(to server) error { return work(from, to) })
	})
}

// maxStats is several times the lines in a server's longest list.
const maxStats = 1 << 14

// stats is a reply to one form of the command, by name.
type stats map[string]string

// add reports false for a line that is no statistic.
func (s stats) add(line []byte) bool {
	text, ok := bytes.CutPrefix(bytes.TrimSpace(line), []byte("STAT "))
	if name, value, _ := strings.Cut(string(text), " "); ok {
		s[name] = value
	}
	return ok
}

// number is 0 for a statistic that this version lacks.
func (s stats) number(name string) int64 {
	n, _ := strconv.ParseInt(s[name], 10, 64)
	return n
}

// time is what the server compares expiry dates with. It drifts from its host's.
func (s stats) time() (int64, error) {
	if now := s.number("time"); now > 0 {
		return now, nil
	}
	return 0, errors.New("its stats do not give its time")
}

func statsRequest(form string) []byte { return []byte(strings.TrimSpace("stats "+form) + "\r\n") }

func (s server) stats(ctx context.Context, form string) (stats, error) {
	all, last := stats{}, []byte(nil)
	err := s.conn.Lines(ctx, statsRequest(form), func(line []byte) bool {
		last = line
		return all.add(line) && len(all) <= maxStats
	})
	if err == nil && string(last) != "END\r\n" {
		err = unexpected(last)
	}
	return all, s.blame(err)
}

func unexpected(line []byte) error { return fmt.Errorf("it answered %.100q", bytes.TrimSpace(line)) }
