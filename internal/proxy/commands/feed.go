package commands

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	minRedial = 10 * time.Millisecond
	maxRedial = 250 * time.Millisecond
)

// A feed is a borrowed connection on which a server pushes. It speaks RESP3
// whatever the client does, so that no push can be taken for a reply.
type feed struct {
	*pool.Backend
	pushed func(message []byte)
	lost   func()
}

func (c *Client) openFeed(at place, pushed func(message []byte), lost func()) (*feed, *pool.Error) {
	backend, err := c.Borrow(at.pool, at.index, true)
	if err != nil {
		return nil, err
	}
	f := &feed{backend, pushed, lost}
	backend.Listen(f)
	return f, nil
}

// Pushed implements pool.Listener.
func (f *feed) Pushed(message []byte) { f.pushed(message) }

// Lost implements pool.Listener.
func (f *feed) Lost() { f.lost() }

// inForce reports whether a server is one of the table in force.
func (c *Client) inForce(at place) bool { return c.View().Table.Pool(at.pool.Name) == at.pool }

// worthDialing spares a server that is down an attempt from each of its
// listeners: the shared connection is already trying.
func (c *Client) worthDialing(at place) bool {
	return !c.inForce(at) || c.Env().Server(at.pool, at.index).Available()
}

// outOfService reports whether the fleet keeps requests from a server.
func (c *Client) outOfService(at place) bool {
	return c.View().Plan.Outage(at.pool.Name, at.pool.Servers[at.index].Name) != nil
}

func errOutOfService(at place) *pool.Error {
	return &pool.Error{Failure: pool.Unavailable, Message: fmt.Sprintf("server %q is out of service", at.pool.Servers[at.index].Name)}
}

// redial paces the attempts to get lost feeds back.
type redial struct {
	delay  time.Duration
	cancel func() // nil unless an attempt is due
}

func (r *redial) schedule(c *Client, attempt func()) {
	if r.cancel != nil {
		return
	}
	r.delay = min(max(2*r.delay, minRedial), maxRedial)
	r.cancel = c.Later(r.delay/2+rand.N(r.delay/2), func() {
		r.cancel = nil
		attempt()
	})
}

func (r *redial) succeeded() { r.delay = 0 }

func (r *redial) stop() {
	if r.cancel != nil {
		r.cancel()
		r.cancel = nil
	}
}

// errand is a request of the proxy's own on a borrowed connection.
type errand struct {
	call pool.Call
	done stage.Done
}

func runErrand(backend *pool.Backend, wire []byte, done stage.Done) {
	e := &errand{done: done}
	e.call.To = e
	backend.Send(&e.call, wire)
}

// Receive implements pool.Receiver.
func (e *errand) Receive(reply pool.Reply) {
	e.done(stage.Result{Reply: reply.Bytes(), Failed: reply.Err == nil && e.call.Exchange.Failed, Err: reply.Err})
}

// failureOf puts an error reply to one of the proxy's own requests in words for
// the client. It returns nil for any other reply.
func failureOf(result stage.Result, what string) *pool.Error {
	if !result.Failed {
		return result.Err
	}
	return &pool.Error{Failure: pool.Unavailable, Message: "a server refused " + what + ": " + string(scalarOf(result.Reply))}
}
