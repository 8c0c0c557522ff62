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

// Blocker is one connection's blocking command, if it has one.
type Blocker struct {
	session Session
	line    *Line
	wait    *wait // nil unless one is running
}

// NewBlocker returns one that joins the process's line when it has to.
func NewBlocker(session Session, line *Line) Blocker { return Blocker{session: session, line: line} }

// A wait is a blocking command from its start to its answer.
type wait struct {
	Session
	task    *command.Task
	request request
	line    *Line
	ticket  uint64   // its place in the order of the process's blocking commands
	turn    *turn    // nil unless it is in line
	attempt *attempt // nil unless it is on its way to a server, or there
}

// Block is a command.Slow.
func (b *Blocker) Block(t *command.Task, req *protocol.Request) stage.Result {
	w := &wait{Session: b.session, task: t, request: newRequest(req, b.session.Routes().Env.Now()), line: b.line, ticket: b.line.tickets.Add(1)}
	b.wait = w
	defer func() {
		w.leaveLine()
		b.wait = nil
	}()
	if failure := w.pinStreamEnds(); failure != nil {
		return *failure
	}
	if held := w.held(); held || w.line.hasOlder(req.Keys) {
		w.joinLine(!held)
	}
	for w.awaitTurn(); !t.Cancelled(); w.awaitTurn() {
		a := &attempt{wait: w}
		if result := a.run(); !a.worthRepeating(result) {
			return result
		}
	}
	return stage.Result{}
}

// awaitTurn returns when the command may be sent, or has no more time to wait in line.
func (w *wait) awaitTurn() {
	for w.turn != nil {
		switch left := w.left(); {
		case left <= 0 || w.Leaving() || w.Routes().Detached:
			w.leaveLine()
		case !w.line.hasCome(w.turn):
			w.task.Wait(left)
		case w.held():
			w.task.Wait(min(left, heldPause))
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

func (w *wait) left() time.Duration { return w.request.left(w.Routes().Env.Now()) }

func (w *wait) held() bool { return w.Holds(w.request.Request) }

func (w *wait) joinLine(follows bool) {
	if w.turn == nil {
		w.turn = w.line.join(w.ticket, w.request.Keys, follows, w.task.PostWake)
	}
}

func (w *wait) leaveLine() {
	if w.turn != nil {
		w.line.leave(w.turn)
		w.turn = nil
	}
}

// Blocked reports whether the client waits in a blocking command.
func (b *Blocker) Blocked() bool { return b.wait != nil }

func (b *Blocker) attempt() *attempt {
	if b.wait == nil {
		return nil
	}
	return b.wait.attempt
}

// Replan parks the command if its keys stay. If not, it takes it off its server before
// the new plan's barrier passes.
func (b *Blocker) Replan() {
	a := b.attempt()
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
	if a := b.attempt(); a != nil {
		a.joinLine(false)
	}
	b.Hurry()
}

// Hurry ends the wait on a server or, for a client that is leaving, in line.
func (b *Blocker) Hurry() {
	if a := b.attempt(); a != nil {
		a.interrupted = true
	}
	if b.wait != nil {
		b.wait.task.Wake()
	}
}

// Reset follows the client's leaving, after which the server must give it nothing.
func (b *Blocker) Reset() {
	if a := b.attempt(); a != nil {
		a.leaveLine()
		if a.interrupted = true; a.backend != nil {
			a.backend.Close()
		}
	}
}
