package topology

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/gomodule/redigo/redis"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// askTimeout is short because a node that hangs delays news of its successor.
	askTimeout = 500 * time.Millisecond
	// maxAsking bounds the questions under way at once for one pool.
	maxAsking = 32
)

// nodes keeps a blocking connection to each server that a pool asks.
type nodes struct {
	target pool.Target

	mu     sync.Mutex
	idle   map[string]redis.Conn
	asked  map[string]bool // since closeUnused
	closed bool
}

func newNodes(p *routing.Pool, access routing.Access) *nodes {
	target := pool.Target{Pool: p.Name, Protocol: protocol.Redis, Access: access}
	return &nodes{target: target, idle: map[string]redis.Conn{}, asked: map[string]bool{}}
}

func (n *nodes) dial(ctx context.Context, address string) (redis.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	target := n.target
	target.Network, target.Address = routing.SplitAddress(address)
	conn, err := pool.Connect(ctx, target)
	if err != nil {
		return nil, err
	}
	return redis.NewConn(conn, askTimeout, askTimeout), nil
}

// ask runs one command, whose reply suits redigo's converters. A connection that
// was closed while idle gets a second try.
func (n *nodes) ask(ctx context.Context, address string, words ...string) (reply any, err error) {
	n.mu.Lock()
	conn, reused := n.idle[address]
	delete(n.idle, address)
	n.asked[address] = true
	n.mu.Unlock()
	if !reused {
		if conn, err = n.dial(ctx, address); err != nil {
			return nil, err
		}
	}
	reply, err = conn.Do(words[0], redis.Args{}.AddFlat(words[1:])...)
	broken := conn.Err() != nil
	n.keep(address, conn)
	if reused && broken && !errors.Is(err, os.ErrDeadlineExceeded) {
		return n.ask(ctx, address, words...)
	}
	if err != nil {
		err = fmt.Errorf("%s at %s: %w", strings.Join(words, " "), address, err)
	}
	return reply, err
}

// refused reports whether err is a server's own reply.
func refused(err error) bool {
	_, is := errors.AsType[redis.Error](err)
	return is
}

func (n *nodes) keep(address string, conn redis.Conn) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if conn.Err() != nil || n.closed || n.idle[address] != nil {
		_ = conn.Close()
	} else {
		n.idle[address] = conn
	}
}

// closeUnused closes the connections that were not asked since the last call.
func (n *nodes) closeUnused() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for address, conn := range n.idle {
		if n.closed || !n.asked[address] {
			_ = conn.Close()
			delete(n.idle, address)
		}
	}
	clear(n.asked)
}

func (n *nodes) close() {
	n.mu.Lock()
	n.closed = true
	n.mu.Unlock()
	n.closeUnused()
}

// each runs task for every index below count, several at a time.
func each(count int, task func(index int)) {
	var tasks sync.WaitGroup
	turns := make(chan struct{}, maxAsking)
	for i := range count {
		turns <- struct{}{}
		tasks.Go(func() {
			task(i)
			<-turns
		})
	}
	tasks.Wait()
}

// info returns the fields of a server's INFO, which lists them as name:value.
func (n *nodes) info(ctx context.Context, address string) (map[string]string, error) {
	text, err := redis.String(n.ask(ctx, address, "INFO", "replication"))
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			fields[name] = value
		}
	}
	return fields, err
}
