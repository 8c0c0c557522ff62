package topology

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// askTimeout is short because a node that hangs delays news of its successor.
	askTimeout = 500 * time.Millisecond
	// maxAsking bounds the questions under way at once for one pool.
	maxAsking = 32
)

// nodes asks the servers that share a login: those of a pool, or its sentinels.
type nodes struct {
	client *pool.Client
	pool   string
	access routing.Access
}

func newClient() *pool.Client { return &pool.Client{Timeout: askTimeout} }

func (n nodes) target(address string) pool.Target {
	target := pool.Target{Pool: n.pool, Protocol: protocol.Redis, Access: n.access}
	target.Network, target.Address = routing.SplitAddress(address)
	return target
}

// ask runs one command.
func (n nodes) ask(ctx context.Context, address string, words ...string) (reply resp.Value, err error) {
	var failure error // nil if there was no connection
	err = n.client.UseWithRetry(ctx, n.target(address), func(conn *pool.Conn) error {
		ctx, cancel := context.WithTimeout(ctx, askTimeout)
		defer cancel()
		if reply, failure = conn.Command(ctx, words...); refused(failure) {
			return nil // the connection is still good
		}
		return failure
	})
	if err = cmp.Or(err, failure); failure != nil {
		return nil, fmt.Errorf("%s at %s: %w", strings.Join(words, " "), address, err)
	}
	return reply, err
}

// info returns a server's INFO on replication.
func (n nodes) info(ctx context.Context, address string) (resp.Info, error) {
	reply, err := n.ask(ctx, address, "INFO", "replication")
	return reply.Info(), err
}

// refused reports whether err is a server's own reply.
func refused(err error) bool {
	_, is := errors.AsType[resp.Error](err)
	return is
}

// each runs task for every index below count, several at a time.
func each(count int, task func(index int)) {
	var tasks errgroup.Group
	tasks.SetLimit(maxAsking)
	for i := range count {
		tasks.Go(func() error { task(i); return nil })
	}
	_ = tasks.Wait()
}
