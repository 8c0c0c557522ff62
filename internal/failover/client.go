package failover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/textproto"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
)

// A client is a blocking connection to one server, made when it is needed.
type client struct {
	target  pool.Target
	conn    net.Conn
	dialect dialect
}

// A dialect words probes and cleanups in one protocol.
type dialect interface {
	// ping takes most error replies for a sign of life: a server that has no room
	// for the probe's connection still serves those of the event loops.
	ping() error
	perform(cleanup Cleanup) error
}

// do runs work within the timeout. An error costs the connection.
func (c *client) do(ctx context.Context, timeout time.Duration, work func(dialect) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if c.conn == nil {
		conn, err := pool.Connect(ctx, c.target)
		if err != nil {
			return err
		}
		if c.conn = conn; c.target.Protocol == protocol.Redis {
			c.dialect = redisDialect{redis.NewConn(conn, 0, 0)}
		} else {
			c.dialect = memcachedDialect{textproto.NewConn(conn)}
		}
	}
	conn := c.conn
	stop := context.AfterFunc(ctx, func() { reset(conn) })
	err := work(c.dialect)
	if interrupted := !stop(); interrupted || err != nil {
		c.close()
		if interrupted && err != nil {
			err = fmt.Errorf("no answer within %v", timeout)
		}
	}
	return err
}

// isFull reports that a server had no room for a connection that logs in or
// picks a database, and so said it before ping could.
func isFull(err error) bool {
	refusal, ok := errors.AsType[*pool.Refusal](err)
	return ok && strings.HasPrefix(refusal.Reply, "ERR max number of clients")
}

// hungUp reports that a server took a TLS connection and closed it.
func (c *client) hungUp(err error) bool {
	return c.target.Access.Secure && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE))
}

// gist drops the keys that Redis quotes, and the port numbers that would make a
// new plan of each attempt.
func gist(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	text, _, _ := strings.Cut(err.Error(), ", with args")
	return errors.New(text)
}

func (c *client) close() {
	if c.conn != nil {
		reset(c.conn)
		c.conn = nil
	}
}

// reset drops what is unsent, so that fewer cleanups land late.
func reset(conn net.Conn) {
	if secure, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

type redisDialect struct{ redis.Conn }

func (d redisDialect) ping() error {
	_, err := d.Do("PING")
	if reply, ok := errors.AsType[redis.Error](err); ok && !strings.HasPrefix(string(reply), "LOADING") {
		return nil
	}
	return err
}

func (d redisDialect) perform(cleanup Cleanup) error {
	if cleanup.Flush {
		_, err := d.Do("FLUSHDB", "ASYNC")
		return err
	}
	_, err := d.Do("UNLINK", redis.Args{}.AddFlat(cleanup.Keys)...)
	return err
}

// memcachedDialect writes its own three commands because client libraries take
// a round trip for each delete, and refuse some keys that memcached stores.
type memcachedDialect struct{ *textproto.Conn }

func (d memcachedDialect) ping() error {
	if err := d.PrintfLine("version"); err != nil {
		return err
	}
	_, err := d.ReadLine()
	return err
}

func (d memcachedDialect) perform(cleanup Cleanup) error {
	if cleanup.Flush {
		return d.exchange("flush_all\r\n", 1, "OK")
	}
	var deletes []byte
	for _, key := range cleanup.Keys {
		deletes = memcache.AppendMetaLine(deletes, "md", []byte(key), "")
	}
	return d.exchange(string(deletes), len(cleanup.Keys), "HD", "NF")
}

func (d memcachedDialect) exchange(requests string, replies int, accepted ...string) error {
	_, _ = d.W.WriteString(requests) // Flush reports the error
	if err := d.W.Flush(); err != nil {
		return err
	}
	for range replies {
		line, err := d.ReadLine()
		if err != nil {
			return err
		}
		if !slices.Contains(accepted, line) {
			return fmt.Errorf("the server answered %.80q", line)
		}
	}
	return nil
}
