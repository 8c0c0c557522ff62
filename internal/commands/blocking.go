package commands

import (
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// unblockPause is the time between tries to wake a command that has yet to block.
const unblockPause = 2 * time.Millisecond

var (
	askClientID  = redcon.AppendAny(nil, []string{"CLIENT", "ID"})
	errWithdrawn = &pool.Error{Failure: pool.Unavailable, Message: "the request was withdrawn before it was sent"}
)

// blocking runs a command that may wait, such as BLPOP, on a connection of its
// own. It passes through the stages like any other, and so is in flight. Lest it
// hold up a barrier, each new plan wakes it and sends it again.
type blocking struct {
	stateless
	command *blockingCommand // nil unless one is running
	attempt *attempt         // nil unless that is on its way to a server, or there
	gone    bool             // the client has left
}

func (b *blocking) handle(c *Client, req *protocol.Request) Outcome {
	if req.Action != protocol.Special {
		return Pass
	}
	timeoutAt := timeoutPosition(req)
	if timeoutAt == 0 {
		return Pass
	}
	return c.alone(func() {
		b.command, b.gone = newBlockingCommand(req, timeoutAt, c.Env().Now()), false
		b.command.mayBeCached = !req.Command.Is(protocol.Write) && c.tracking.wanted(c)
		b.command.pinStreamEnds(c, func(failure *stage.Result) {
			if failure != nil {
				b.finish(c, *failure)
			} else {
				b.issue(c)
			}
		})
	})
}

// Blocked reports whether the client waits in a blocking command.
func (c *Client) Blocked() bool { return c.blocking.command != nil }

func (b *blocking) issue(c *Client) {
	if b.gone {
		return
	}
	req, blocks := b.command.request(c.Env().Now(), c.Leaving())
	a := &attempt{client: c, blocks: blocks, unwanted: c.Leaving() && !b.command.understood}
	a.ended = func(result stage.Result) {
		b.attempt = nil
		// A null is a timeout, and a read whose connection was closed has lost nothing.
		repeatable := isNull(result.Reply) || result.Err != nil && !req.Command.Is(protocol.Write)
		cutShort := a.interrupted && repeatable && !c.Leaving() && !b.command.overdue(c.Env().Now())
		if result.Err == errWithdrawn || cutShort {
			b.issue(c)
		} else {
			b.finish(c, result)
		}
	}
	b.attempt = a
	client := c.Client()
	client.Private = a.connect
	c.Run(req, client, a.heard)
}

func (b *blocking) finish(c *Client, result stage.Result) {
	command := b.command
	b.command = nil
	c.finish(result)
	if command.mayBeCached {
		c.tracking.disown(c, command.keys)
	}
}

func (b *blocking) replan(*Client) { b.interrupt() }
func (b *blocking) hurry(*Client)  { b.interrupt() }

func (b *blocking) interrupt() {
	if b.attempt != nil {
		b.attempt.interrupt()
	}
}

func (b *blocking) reset(*Client) {
	b.gone = true
	if a := b.attempt; a != nil {
		a.interrupted = true
		if a.backend != nil {
			a.backend.Close()
		}
	}
}

// An attempt is one sending of a blocking command, under one plan.
type attempt struct {
	client *Client
	blocks time.Duration // at most
	ended  stage.Done
	// unwanted means that the client is leaving, and the timeout could not be shortened.
	unwanted bool

	backend *pool.Backend // nil until the stages let the command through
	shared  stage.Server  // the same server
	timeout time.Duration // its pool's
	id      *stage.Result // the reply to CLIENT ID on backend

	interrupted bool
	stopWaiting func()      // cancels the limit on an interruption
	unblocking  bool        // a CLIENT UNBLOCK is in flight
	refusal     *pool.Error // why the server would not unblock
	result      *stage.Result
}

func (a *attempt) connect(table *routing.Pool, index int) (*pool.Backend, *pool.Error) {
	if a.interrupted {
		return nil, errWithdrawn
	}
	c := a.client
	backend, err := c.Borrow(table, index, c.Client().RESP3)
	if err != nil {
		return nil, err
	}
	if a.backend != nil { // a Cluster has redirected the command
		c.Later(0, a.backend.Close)
		a.id = nil
	}
	a.backend, a.shared, a.timeout = backend, c.Env().Server(table, index), table.Timeout
	backend.Timeout = a.blocks + table.Timeout + serverTick
	runErrand(backend, askClientID, func(result stage.Result) {
		a.id = retained(result)
		if a.unwanted && !a.interrupted {
			a.interrupt()
		} else {
			a.unblock()
		}
	})
	return backend, nil
}

// interrupt has the server end the wait as a timeout would, so that an element
// that it has just popped still arrives. Closing the connection is the last resort.
func (a *attempt) interrupt() {
	if a.interrupted {
		return
	}
	a.interrupted = true
	if a.backend != nil && a.result == nil {
		a.stopWaiting = a.client.Later(a.timeout, a.backend.Close)
		a.unblock()
	}
}

func (a *attempt) unblock() {
	if !a.interrupted || a.id == nil || a.id.Err != nil || a.result != nil || a.backend.Closed() {
		return
	}
	if a.id.Failed {
		a.refusal = failureOf(*a.id, "CLIENT ID")
		a.backend.Close()
		return
	}
	a.unblocking = true
	wire := redcon.AppendAny(nil, []string{"CLIENT", "UNBLOCK", string(scalarOf(a.id.Reply))})
	a.shared.Send(stage.Client{}, wire, protocol.Single, a.unblocked)
}

func (a *attempt) unblocked(result stage.Result) {
	if result.Failed {
		a.refusal = failureOf(result, "CLIENT UNBLOCK")
	}
	// One that timed out may yet run, and wake the connection's next user.
	if result.Failed || result.Err != nil && result.Err.MayHaveRun() {
		a.backend.Close()
	}
	a.unblocking = false
	if a.result != nil {
		a.end(*a.result)
	} else if string(result.Reply) != ":1\r\n" {
		a.client.Later(unblockPause, a.unblock)
	}
}

func (a *attempt) heard(result stage.Result) {
	if a.unblocking {
		a.result = retained(result)
		return
	}
	a.result = &stage.Result{}
	a.end(result)
}

func (a *attempt) end(result stage.Result) {
	if a.stopWaiting != nil {
		a.stopWaiting()
	}
	if a.backend != nil {
		if result.Err != nil {
			a.backend.Close()
		}
		a.client.Return(a.backend)
	}
	if result.Err != nil && a.refusal != nil {
		result.Err = &pool.Error{Failure: result.Err.Failure, Message: result.Err.Message + "; " + a.refusal.Message}
	}
	a.ended(result)
}
