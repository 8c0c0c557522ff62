// Package blocking runs a command that may wait, such as BLPOP, on a connection of its
// own. It stays there through any plan that leaves its keys where they are. Any other
// wakes it, and it waits in line to be sent again.
package blocking

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Session is what a blocking command needs of its client's connection.
type Session interface {
	command.Session
	command.Lender
	// Leaving reports that no command should start to wait: the client has sent its
	// last request, or the proxy is stopping.
	Leaving() bool
	// Run sends a slow command's request through the stages of the newest plan, whole.
	Run(req *protocol.Request, client stage.Client, done stage.Done)
	// Holds reports whether Run would have to wait for another plan.
	Holds(req *protocol.Request) bool
	// Settle passes a request that its server has already answered through those stages.
	Settle(req *protocol.Request, answer stage.Result, done stage.Done)
	// DelayBarrier, called during Replan, keeps the new plan's barrier from passing
	// until release.
	DelayBarrier() (release func())
}

// heldPause is how often the oldest command on a held key looks again, since a hold
// can also lapse with no new plan.
const heldPause = 10 * time.Millisecond

// Blocker runs one connection's blocking commands.
type Blocker struct {
	Session
	line    *Line
	task    *command.Task
	request *request // nil unless a command is running
	turn    *turn    // nil unless that is in line
	attempt *attempt // nil unless it is on its way to a server, or there
}

// NewBlocker returns one that joins the process's line when it has to.
func NewBlocker(session Session, line *Line) Blocker { return Blocker{Session: session, line: line} }

// Block is a command.Slow.
func (b *Blocker) Block(t *command.Task, req *protocol.Request) stage.Result {
	b.task, b.request = t, newRequest(req, b.Routes().Env.Now(), b.line.tickets.Add(1))
	defer func() {
		b.leaveLine()
		b.task, b.request = nil, nil
	}()
	if failure := b.pinStreamEnds(); failure != nil {
		return *failure
	}
	if held := b.held(); held || b.line.hasOlder(req.Keys) {
		b.joinLine(!held)
	}
	for b.awaitTurn(); !t.Cancelled(); b.awaitTurn() {
		a := &attempt{Blocker: b}
		if result := a.run(); !a.worthRepeating(result) {
			return result
		}
	}
	return stage.Result{}
}

// awaitTurn returns when the command may be sent, or has no more time to wait in line.
func (b *Blocker) awaitTurn() {
	for b.turn != nil {
		switch left := b.left(); {
		case left <= 0 || b.Leaving() || b.Routes().Detached:
			b.leaveLine()
		case !b.line.hasCome(b.turn):
			b.task.Wait(left)
		case b.held():
			b.task.Wait(min(left, heldPause))
		default:
			return
		}
	}
}

// worthRepeating reports whether the command did nothing, and has not had its time.
func (a *attempt) worthRepeating(result stage.Result) bool {
	// A null is a timeout, and a read whose connection was closed has lost nothing.
	lostNothing := resp.Value(result.Reply).IsNull() || result.Err != nil && !a.sent.Command.Is(protocol.Write)
	cutShort := a.interrupted && lostNothing && !a.Leaving() && a.left() > 0
	// The proxy follows no redirect for a pool that has since changed its name.
	return result.Err == errWithdrawn || cutShort || a.parked && command.Moved(a.at, result.Reply)
}

func (b *Blocker) left() time.Duration { return b.request.left(b.Routes().Env.Now()) }

func (b *Blocker) held() bool { return b.Holds(b.request.Request) }

func (b *Blocker) joinLine(follows bool) {
	if b.turn == nil {
		b.turn = b.line.join(b.request.ticket, b.request.Keys, follows, b.task.PostWake)
	}
}

func (b *Blocker) leaveLine() {
	if b.turn != nil {
		b.line.leave(b.turn)
		b.turn = nil
	}
}

// Blocked reports whether the client waits in a blocking command.
func (b *Blocker) Blocked() bool { return b.request != nil }

// Replan parks the command if its keys stay. If not, it takes it off its server before
// the new plan's barrier passes.
func (b *Blocker) Replan() {
	a := b.attempt
	if a == nil || a.answered || a.park() {
		return
	}
	a.joinLine(false)
	if a.parked && a.releaseBarrier == nil {
		a.releaseBarrier = a.DelayBarrier()
	}
	b.Hurry()
}

// Detach takes the command off a server that the other proxies may have left.
func (b *Blocker) Detach() {
	if b.attempt != nil {
		b.joinLine(false)
	}
	b.Hurry()
}

// Hurry ends the wait on a server or, for a client that is leaving, in line.
func (b *Blocker) Hurry() {
	if b.attempt != nil {
		b.attempt.interrupted = true
	}
	if b.request != nil {
		b.task.Wake()
	}
}

// Reset follows the client's leaving, after which the server must give it nothing.
func (b *Blocker) Reset() {
	if a := b.attempt; a != nil {
		a.leaveLine()
		if a.interrupted = true; a.backend != nil {
			a.backend.Close()
		}
	}
}
