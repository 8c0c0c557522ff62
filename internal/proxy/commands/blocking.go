package commands

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// heldPause is how often the oldest command on a held key looks again.
const heldPause = 10 * time.Millisecond

// blocking runs a command that may wait, such as BLPOP, on a connection of its
// own. It stays there through any plan that leaves its keys where they are. Any
// other wakes it, and it waits in line to be sent again.
type blocking struct {
	stateless
	command *blockingCommand // nil unless one is running
	attempt *attempt         // nil unless that is on its way to a server, or there
	gone    bool             // the client has left

	turn      *turn  // nil unless the command is in line
	stopTimer func() // set while it is, and waits for its turn or for its server's word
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
		b.command.ticket = c.shared.line.tickets.Add(1)
		b.command.mayBeCached = !req.Command.Is(protocol.Write) && c.tracking.wanted(c)
		b.command.pinStreamEnds(c, func(failure *stage.Result) {
			if failure != nil {
				b.finish(c, *failure)
				return
			}
			if held := b.held(c); held || c.shared.line.hasOlder(b.command.keys) {
				b.joinLine(c, !held)
			}
			b.proceed(c)
		})
	})
}

// Blocked reports whether the client waits in a blocking command.
func (c *Client) Blocked() bool { return c.blocking.command != nil }

func (b *blocking) held(c *Client) bool {
	return c.Holds(&protocol.Request{Command: b.command.command, Keys: b.command.keys})
}

func (b *blocking) joinLine(c *Client, follows bool) {
	b.cancelTimer()
	if b.turn == nil && !b.gone {
		wake := func() { b.wake(c) }
		b.turn = c.shared.line.join(b.command.ticket, b.command.keys, follows, func() { c.Post(wake) })
	}
}

func (b *blocking) leaveLine(c *Client) {
	b.cancelTimer()
	if b.turn != nil {
		c.shared.line.leave(b.turn)
		b.turn = nil
	}
}

func (b *blocking) cancelTimer() {
	if b.stopTimer != nil {
		b.stopTimer()
		b.stopTimer = nil
	}
}

func (b *blocking) wake(c *Client) {
	if b.turn != nil && b.attempt == nil {
		b.proceed(c)
	}
}

// proceed sends the command, unless it is in line and has time to wait there.
func (b *blocking) proceed(c *Client) {
	b.cancelTimer()
	left := b.command.left(c.Env().Now())
	switch {
	case b.gone:
	case b.turn == nil || left <= 0 || c.Leaving() || c.Detached():
		b.leaveLine(c)
		b.issue(c)
	case !c.shared.line.hasCome(b.turn):
		b.stopTimer = c.Later(left, func() { b.wake(c) })
	case b.held(c):
		b.stopTimer = c.Later(min(left, heldPause), func() { b.wake(c) })
	default:
		b.stopTimer = c.Later(c.Home().Timeout, func() { b.leaveLine(c) }) // a silent server must not stop the line
		b.issue(c)
	}
}

func (b *blocking) issue(c *Client) {
	req, blocks := b.command.request(c.Env().Now(), c.Leaving())
	a := &attempt{client: c, request: req, blocks: blocks, unwanted: c.Leaving() && !b.command.understood}
	a.placed = func() { b.leaveLine(c) }
	a.ended = func(result stage.Result) {
		b.attempt = nil
		// A null is a timeout, and a read whose connection was closed has lost nothing.
		repeatable := isNull(result.Reply) || result.Err != nil && !req.Command.Is(protocol.Write)
		cutShort := a.interrupted && repeatable && !c.Leaving() && b.command.left(c.Env().Now()) > 0
		// The proxy follows no redirect for a pool that has since changed its name.
		redirected := a.parked && a.at.pool.IsCluster() && bytes.HasPrefix(result.Reply, []byte("-MOVED "))
		if result.Err == errWithdrawn || cutShort || redirected {
			b.proceed(c)
		} else {
			b.finish(c, result)
		}
	}
	b.attempt = a
	a.start()
}

func (b *blocking) finish(c *Client, result stage.Result) {
	command := b.command
	b.command = nil
	b.leaveLine(c)
	c.finish(result)
	if command.mayBeCached {
		c.tracking.disown(c, command.keys)
	}
}

func (b *blocking) replan(c *Client) {
	a := b.attempt
	if a == nil || a.answered {
		return
	}
	if at, stays := a.placeUnderNewPlan(); stays && !b.held(c) {
		a.park(at)
		return
	}
	b.joinLine(c, false)
	a.displace()
}

// detach takes the command off a server that the others may have left.
func (b *blocking) detach(c *Client) {
	if b.attempt != nil {
		b.joinLine(c, false)
	}
	b.hurry(c)
}

func (b *blocking) hurry(c *Client) {
	if b.attempt != nil {
		b.attempt.interrupt()
	} else {
		b.wake(c)
	}
}

func (b *blocking) reset(c *Client) {
	b.gone = true
	b.leaveLine(c)
	if a := b.attempt; a != nil {
		a.interrupted = true
		if a.backend != nil {
			a.backend.Close()
		}
	}
}
