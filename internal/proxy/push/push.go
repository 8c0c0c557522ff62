// Package push serves the commands after which servers speak unasked: subscriptions,
// and the invalidations of client-side caching.
package push

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Session is what pushes need of a client's connection.
type Session interface {
	command.Session
	command.Lender
	// Push queues a message that nothing asked for, behind the earlier replies. A
	// client whose buffer is full is closed instead.
	Push(message []byte)
	// Overflow closes a client that has no room for a message.
	Overflow()
	// Disconnect closes the client once it has what is queued for it.
	Disconnect(cause string)
	// DelayBarrier, called during Replan, keeps the new plan's barrier from passing
	// until release.
	DelayBarrier() (release func())
}

// A Conn is a connection, and which keys it may learn of.
type Conn struct {
	Session
	MaySee func(key []byte) bool
}

// openFeed borrows a connection on which a server pushes. A feed speaks RESP3
// whatever the client does, so that no push can be taken for a reply.
func (c *Conn) openFeed(at routing.Place, pushed func(message []byte), lost func()) (*pool.Backend, *pool.Error) {
	backend, err := c.Borrow(at, true)
	if err == nil {
		backend.Listen(&pool.Listener{Pushed: pushed, Lost: lost})
	}
	return backend, err
}

func errOutOfService(at routing.Place) *pool.Error {
	return &pool.Error{Failure: pool.Unavailable, Message: fmt.Sprintf("server %q is out of service", at.Pool.Servers[at.Server].Name)}
}
