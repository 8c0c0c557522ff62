// Package rediscmd serves Redis's special commands, with the help of packages push and
// blocking, and checks logins and permissions. So on a listener with no users, a
// connection that sends no such command never reaches it.
package rediscmd

import (
	"cmp"
	"net"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/blocking"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/proxy/push"
	"github.com/cacheproxy/cacheproxy/internal/proxy/unlisted"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Session is what this package's own handlers need of a client's connection.
type Session interface {
	command.PoolSession
	command.Lender
	unlisted.Session
	Peer() net.Addr
	// SetRESP3 switches an idle session's backend connections.
	SetRESP3(on bool)
	// Database is the one that the client has selected.
	Database() int
	// SetDatabase switches an idle session.
	SetDatabase(number int)
	// SendsAway reports that the listener has cluster_mode, and the proxy is about to stop.
	SendsAway() bool
	// SetAnonymous limits the session to a few KiB, or lifts that.
	SetAnonymous(on bool)
	// Run sends a slow command's request through the stages of the newest plan, whole.
	// req must stay unchanged until done. A refusal, such as for keys on different
	// servers, comes as a failed reply.
	Run(req *protocol.Request, client stage.Client, done stage.Done)
	// Go starts a task for a request that is in flight, beside the session's others.
	Go(body func(*command.Task))
}

// Shared is what all connections of a process have in common.
type Shared struct {
	Line    blocking.Line
	server  serverInfo
	scripts scriptCache
	Logins  credentials.Throttle // memcached's too
}

// Client is one connection's state.
type Client struct {
	Session
	push.PubSub
	push.Tracking
	blocking.Blocker

	shared      *Shared
	access      access
	identity    identity
	transaction transaction
	resolver    unlisted.Resolver
}

// NewClient returns the state of a connection that has sent nothing yet.
func NewClient(session interface {
	Session
	push.Session
	blocking.Session
}, shared *Shared,
) *Client {
	c := &Client{Session: session, shared: shared, Blocker: blocking.NewBlocker(session, &shared.Line)}
	conn := &push.Conn{Session: session, MaySee: c.access.maySee}
	c.PubSub, c.Tracking = push.NewPubSub(conn), push.NewTracking(conn)
	c.logOut()
	return c
}

// Handle sees every request that the table marks as special, and all others too
// while the client Intercepts. req is borrowed.
func (c *Client) Handle(req *protocol.Request) command.Outcome {
	outcome := c.serve(req)
	if outcome != command.Wait && !c.transaction.open && !resp.IsClientCommand(req.Command) {
		c.EndCaching()
	}
	return outcome
}

func (c *Client) serve(req *protocol.Request) command.Outcome {
	if req.Unlisted && !c.access.anonymous {
		return c.resolver.Serve(c.Session, req, c.serve)
	}
	if req.Command == nil || req.Action == protocol.Close { // the parser has answered, and nothing will run
		if req.Rejected {
			c.transaction.spoil()
		}
		return command.Pass
	}
	h := &handlers[req.Command.Verb]
	switch refusal := cmp.Or(c.access.objection(req, h, c.transaction.open), c.databaseObjection(req, h), c.redirection(req), c.scriptObjection(req)); {
	case refusal != "":
		c.transaction.spoil()
		return c.refuse(refusal)
	case req.Rejected:
		return c.noteRejection(req)
	case c.onlyListens() && h.when&whileSubscribed == 0:
		return c.Answer(answerSubscriber(req))
	case c.transaction.open && h.when&insideMulti == 0:
		return c.Answer(c.enqueue(req))
	case req.Action == protocol.Forward:
		return c.ForwardTracked(req, nil)
	case req.Action == protocol.Special && h.serve != nil:
		return h.serve(c, req)
	}
	return command.Pass
}

func (c *Client) refuse(message string) command.Outcome { return c.Answer(command.Error(message)) }

// onlyListens reports RESP2's subscribed mode, in which any array could be taken
// for a message.
func (c *Client) onlyListens() bool { return c.Subscribed() && !c.Client().RESP3 }

func answerSubscriber(req *protocol.Request) stage.Result {
	if req.Command.Verb != verb.Ping {
		return command.Error("ERR Can't execute '" + req.Command.Name + "': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context")
	}
	var payload []byte
	if len(req.Args) > 1 {
		payload = req.Args[1]
	}
	return command.Reply(command.Array([]byte("pong"), payload))
}

// Intercepts reports whether Handle must see plain requests too. It may change in
// Handle, and during a slow command. A user with no restrictions costs nothing.
func (c *Client) Intercepts() bool {
	return c.access.anonymous || c.access.restricted() || c.Subscribed() || c.transaction.open || c.MayCache()
}

// Footprint is roughly the bytes of the client's transaction, watched keys and
// subscriptions. It may change whenever Intercepts may.
func (c *Client) Footprint() int { return c.transaction.footprint() + c.PubSub.Footprint() }

// Reset drops all state, and gives up any server connections.
func (c *Client) Reset() {
	c.logOut()
	c.PubSub.Reset()
	c.endTransaction()
	c.Tracking.Reset()
	c.Blocker.Reset()
	c.identity.name = ""
}

// Replan follows a change of plan.
func (c *Client) Replan() {
	c.PubSub.Replan()
	if w := c.transaction.watch; w != nil {
		w.check()
	}
	c.Tracking.Replan()
	c.Blocker.Replan()
}

// Detach follows the loss of the fleet, which may move keys and channels unseen.
func (c *Client) Detach() {
	c.Blocker.Detach()
	c.PubSub.Detach()
	c.Tracking.Detach()
}
