package move

import (
	"context"
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// patience is how long a server may be silent during a sweep.
	patience = 10 * time.Second
	// maxWrite is the most that must be sent within that time.
	maxWrite = 1 << 20
	// maxIdle is under a second, the shortest idle timeout that a server can have.
	maxIdle = 900 * time.Millisecond
)

// Conn is a blocking connection that gives up on a silent server, however long
// the whole exchange takes.
type Conn struct{ net.Conn }

// Dial connects to a place.
func Dial(ctx context.Context, place routing.Place) (Conn, error) {
	conn, err := pool.Connect(ctx, pool.TargetOf(place.Pool, place.Server))
	return Conn{conn}, Blame(place, err)
}

// Watch closes the connection if ctx ends before stop is called.
func (c Conn) Watch(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.Close() })
}

func (c Conn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

func (c Conn) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		if err = c.SetWriteDeadline(time.Now().Add(patience)); err == nil {
			var n int
			n, err = c.Conn.Write(p[written:min(len(p), written+maxWrite)])
			written += n
		}
	}
	return written, err
}

// Links keeps a Source's connections, each wrapped in its protocol's client C.
type Links[C any] struct {
	// Wrap makes the client for a new connection.
	Wrap func(routing.Place, Conn) C

	open map[routing.Place]*link[C]
}

type link[C any] struct {
	conn   Conn
	client C
	usedAt time.Time
}

// Use runs work with a client for each place, dialing those that have none. After
// an error replies may be left unread, so it starts afresh next time.
func (l *Links[C]) Use(ctx context.Context, work func(clients []C) error, places ...routing.Place) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if l.open == nil {
		l.open = map[routing.Place]*link[C]{}
	}
	clients := make([]C, len(places))
	for i, place := range places {
		link, err := l.linkTo(ctx, place)
		if err != nil {
			return err
		}
		clients[i] = link.client
		defer link.conn.Watch(ctx)()
		defer func() { link.usedAt = time.Now() }()
	}
	err := work(clients)
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	if err != nil {
		l.Close()
	}
	return err
}

// linkTo replaces a connection that has idled, as one does between slow batches.
func (l *Links[C]) linkTo(ctx context.Context, place routing.Place) (*link[C], error) {
	if old := l.open[place]; old != nil {
		if time.Since(old.usedAt) < maxIdle {
			return old, nil
		}
		_ = old.conn.Close()
	}
	conn, err := Dial(ctx, place)
	if err != nil {
		return nil, err
	}
	l.open[place] = &link[C]{conn, l.Wrap(place, conn), time.Now()}
	return l.open[place], nil
}

// Close ends every connection.
func (l *Links[C]) Close() {
	for _, link := range l.open {
		_ = link.conn.Close()
	}
	clear(l.open)
}
