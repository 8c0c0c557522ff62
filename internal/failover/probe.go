package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// ping takes most error replies for a sign of life: a server that has no room
// for the probe's connection still serves those of the event loops.
func (m *monitor) ping(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return m.client.UseWithRetry(ctx, m.target, func(conn *pool.Conn) (err error) {
		if m.target.Protocol == protocol.Redis {
			_, err = conn.Command(ctx, "PING")
		} else {
			_, err = conn.Ping(ctx) // what a full memcached says is no valid reply
		}
		if reply, ok := errors.AsType[resp.Error](err); ok && !strings.HasPrefix(string(reply), "LOADING") {
			return nil
		}
		return explainTimeout(err, timeout)
	})
}

// perform takes a database that the server lacks for clean.
func (m *monitor) perform(ctx context.Context, cleanup Cleanup, timeout time.Duration) error {
	dialect := store.For(m.target.Protocol)
	for number := 0; cleanup.Flush && number < cleanup.databases; number++ {
		if err := m.send(ctx, number, []store.Request{dialect.Flush()}, timeout); err != nil && !pool.NoSuchDatabase(err) {
			return err
		}
	}
	for number, keys := range byDatabase(cleanup.Keys) {
		if err := m.send(ctx, number, dialect.Purge(keys), timeout); err != nil && !pool.NoSuchDatabase(err) {
			return err
		}
	}
	return nil
}

func (m *monitor) send(ctx context.Context, database int, requests []store.Request, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return m.client.Use(ctx, m.target.Database(database), func(conn *pool.Conn) (refusal error) {
		batch := store.NewBatch(ctx, conn)
		for _, request := range requests {
			request.Run(batch, func(reply store.Reply) {
				if reply.Outcome == store.Refused { // the operator needs the server's own words
					reply.Err = errors.New(strings.TrimPrefix(string(reply.Value), "-"))
				}
				refusal = cmp.Or(refusal, reply.Err)
			})
		}
		err := batch.Flush()
		return cmp.Or(refusal, explainTimeout(err, timeout))
	})
}

func explainTimeout(err error, timeout time.Duration) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("no answer within %v", timeout)
	}
	return err
}

// isFull reports that a server had no room for a connection that logs in or
// picks a database, and so said it before ping could.
func isFull(err error) bool {
	refusal, ok := errors.AsType[*pool.Refusal](err)
	return ok && protocol.HasAnyPrefix([]byte(refusal.Reply), "ERR max number of clients", "ERROR Too many open connections")
}

// hungUp reports that a server took a TLS connection and closed it.
func hungUp(target pool.Target, err error) bool {
	return target.Access.Secure && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE))
}

// summarize drops the keys that Redis quotes, and the port numbers that would make a
// new plan of each attempt.
func summarize(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	text, _, _ := strings.Cut(err.Error(), ", with args")
	return errors.New(text)
}
