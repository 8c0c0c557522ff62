package bulk

import (
	"bytes"
	"context"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A Server is a blocking connection, and where it leads.
type Server struct {
	Place routing.Place
	Conn  *pool.Conn
}

// Blame names the server in an error, if there is one.
func (s Server) Blame(err error) error { return Blame(s.Place, err) }

// Open returns a connection that the caller must close.
func Open(ctx context.Context, place routing.Place) (Server, error) {
	conn, err := Connect(ctx, place)
	return Server{place, conn}, err
}

// Use lends work one of the client's connections. work names the server in its errors.
func Use(ctx context.Context, client *pool.Client, place routing.Place, work func(Server) error) error {
	connected := false
	err := client.Use(ctx, pool.TargetAt(place), func(conn *pool.Conn) error {
		connected = true
		return work(Server{place, conn})
	})
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case !connected:
		return Blame(place, err)
	}
	return err
}

// UseBoth is Use for two servers.
func UseBoth(ctx context.Context, client *pool.Client, from, to routing.Place, work func(from, to Server) error) error {
	return Use(ctx, client, from, func(from Server) error {
		return Use(ctx, client, to, func(to Server) error { return work(from, to) })
	})
}

// maxStats is several times the lines in a server's longest list.
const maxStats = 1 << 14

// Stats asks a memcached for one form of its statistics.
func (s Server) Stats(ctx context.Context, form string) (store.Stats, error) {
	all, last := store.Stats{}, []byte(nil)
	err := s.Conn.Lines(ctx, []byte(strings.TrimSpace("stats "+form)+"\r\n"), func(line []byte) bool {
		last = line
		return all.Add(line) && len(all) <= maxStats
	})
	if err == nil && string(last) != "END\r\n" {
		err = unexpected(last)
	}
	return all, s.Blame(err)
}

func unexpected(line []byte) error { return fmt.Errorf("it answered %.100q", bytes.TrimSpace(line)) }
