package pool

import (
	"cmp"
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// defaultMaxIdle outlasts the pause of any work that comes round regularly.
	defaultMaxIdle  = 8 * time.Second
	defaultMaxReply = 16 << 20
)

// A Client makes blocking connections, for work off the event loops such as probes
// and sweeps, and keeps one idle to each server. It is safe for concurrent use, and
// its zero value is ready.
type Client struct {
	// Timeout, unless zero, bounds each dial, and is each Conn's Timeout.
	Timeout time.Duration
	// MaxIdle is how long a connection is kept with no use. Zero means 8 s.
	MaxIdle time.Duration
	// MaxReply bounds the bytes of one reply. Zero means 16 MiB.
	MaxReply int

	mu   sync.Mutex
	idle map[Target]*idleConn
}

type idleConn struct {
	conn   *Conn
	expiry *time.Timer
}

// Dial returns a new connection, which the caller must close.
func (c *Client) Dial(ctx context.Context, target Target) (*Conn, error) {
	if c.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.Timeout)
		defer cancel()
	}
	socket, _, err := connect(ctx, net.DefaultResolver, target)
	if err != nil {
		return nil, err
	}
	conn := newConn(socket, target.Protocol, cmp.Or(c.MaxReply, defaultMaxReply))
	conn.Timeout = c.Timeout
	conn.closeWithScope(ctx)
	return conn, nil
}

// Use lends work one connection throughout. If work fails, the connection is not
// used again, so neither is any state that was left on it.
func (c *Client) Use(ctx context.Context, target Target, work func(*Conn) error) error {
	return c.use(ctx, target, c.take(target), work)
}

// UseWithRetry is Use for work that is safe to repeat. If that fails on an old
// connection, which the server may have closed, it runs again on a new one,
// unless it ran out of time.
func (c *Client) UseWithRetry(ctx context.Context, target Target, work func(*Conn) error) error {
	old := c.take(target)
	err := c.use(ctx, target, old, work)
	timedOut := errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded)
	if err == nil || old == nil || timedOut || ctx.Err() != nil {
		return err
	}
	return c.use(ctx, target, nil, work)
}

// Close ends the idle connections. The client may still be used.
func (c *Client) Close() {
	c.mu.Lock()
	closing := c.idle
	c.idle = nil
	c.mu.Unlock()
	for _, idle := range closing {
		idle.expiry.Stop()
		idle.conn.Close()
	}
}

func (c *Client) use(ctx context.Context, target Target, conn *Conn, work func(*Conn) error) (err error) {
	if conn == nil {
		if conn, err = c.Dial(ctx, target); err != nil {
			return err
		}
	}
	if err = work(conn); err != nil || conn.err != nil {
		conn.reset()
	} else if !c.keep(target, conn) {
		conn.Close()
	}
	return err
}

func (c *Client) take(target Target) *Conn {
	c.mu.Lock()
	defer c.mu.Unlock()
	idle := c.idle[target]
	if delete(c.idle, target); idle == nil || !idle.expiry.Stop() {
		return nil
	}
	return idle.conn
}

func (c *Client) keep(target Target, conn *Conn) (kept bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle[target] != nil {
		return false
	}
	if c.idle == nil {
		c.idle = map[Target]*idleConn{}
	}
	idle := &idleConn{conn: conn}
	idle.expiry = time.AfterFunc(cmp.Or(c.MaxIdle, defaultMaxIdle), func() {
		conn.Close()
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.idle[target] == idle {
			delete(c.idle, target)
		}
	})
	c.idle[target] = idle
	return true
}
