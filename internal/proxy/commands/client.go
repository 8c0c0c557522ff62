// Package commands serves the commands that need more than a route: those that
// keep state on a connection, wait, or concern a whole pool. It also checks
// logins and permissions. So on a listener with no users, a connection that sends
// no such command never reaches it. Everything here runs on an event loop.
package commands

import (
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Outcome says what became of a request.
type Outcome uint8

const (
	// Pass leaves the request to the next part, and in the end to the proxy.
	Pass Outcome = iota
	// Done means that it has been, or will be, answered.
	Done
	// Wait has it offered again: once the session is idle, or when Forward can go on.
	Wait
)

// A part is one family of commands, with its state on one connection.
type part interface {
	// handle sees every request that the command table marks as special, and all
	// others too while any part intercepts. req is borrowed.
	handle(c *Client, req *protocol.Request) Outcome
	intercepts() bool
	// reset returns to the state of a new connection, on RESET and at the end.
	reset(c *Client)
	// replan follows a change of plan, for a part that holds server connections.
	replan(c *Client)
	// hurry asks a command that waits to end now: the client has sent its last
	// request, or the proxy is stopping.
	hurry(c *Client)
}

// stateless gives a part the methods that it has no use for.
type stateless struct{}

func (stateless) intercepts() bool { return false }
func (stateless) reset(*Client)    {}
func (stateless) replan(*Client)   {}
func (stateless) hurry(*Client)    {}

// Shared is what all connections of a process have in common.
type Shared struct {
	server  serverInfo
	scripts scriptCache
	line    line
	logins  credentials.Throttle
}

// Client is one connection's state.
type Client struct {
	Session
	shared *Shared

	access      access
	subscriber  subscriber
	transaction transaction
	tracking    tracking
	blocking    blocking
	scripting   scripting
	wholePool   wholePool
	identity    identity
}

// NewClient returns the state of a connection that has sent nothing yet.
func NewClient(session Session, shared *Shared) *Client {
	c := &Client{Session: session, shared: shared}
	c.access.reset(c)
	return c
}

// parts are in the order in which they see a request.
func (c *Client) parts() [8]part {
	return [...]part{&c.access, &c.subscriber, &c.transaction, &c.tracking, &c.blocking, &c.scripting, &c.wholePool, &c.identity}
}

// Handle offers a request to each part in turn.
func (c *Client) Handle(req *protocol.Request) Outcome {
	outcome := c.offer(req)
	if outcome != Wait {
		c.tracking.served(c, req, outcome)
	}
	return outcome
}

func (c *Client) offer(req *protocol.Request) Outcome {
	for _, p := range c.parts() {
		if outcome := p.handle(c, req); outcome != Pass {
			return outcome
		}
	}
	return Pass
}

// Intercepts reports whether Handle must see plain requests too. It may change
// in Handle, and while the session is suspended.
func (c *Client) Intercepts() bool {
	for _, p := range c.parts() {
		if p.intercepts() {
			return true
		}
	}
	return false
}

// Footprint is roughly the bytes of the client's transaction, watched keys and
// subscriptions. It may change whenever Intercepts may.
func (c *Client) Footprint() int { return c.transaction.footprint() + c.subscriber.footprint() }

// Reset drops all state, and gives up any server connections.
func (c *Client) Reset() { c.each(part.reset) }

// Replan follows a change of plan.
func (c *Client) Replan() { c.each(part.replan) }

// Detach follows the loss of the fleet, which may move keys and channels unseen.
func (c *Client) Detach() {
	c.blocking.detach(c)
	if c.subscriber.intercepts() {
		c.subscriber.abandon("this proxy has lost contact with its fleet")
	}
	if c.tracking.intercepts() {
		c.tracking.flush()
	}
}

// Hurry ends a command that waits.
func (c *Client) Hurry() { c.each(part.hurry) }

func (c *Client) each(method func(part, *Client)) {
	for _, p := range c.parts() {
		method(p, c)
	}
}
