package memcachemove

import (
	"context"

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
