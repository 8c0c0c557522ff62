// Package blocking runs a command that may wait, such as BLPOP, on a connection of its
// own. It stays there through any plan that leaves its keys where they are. Any other
// wakes it, and it waits in line to be sent again.
package blocking

import (
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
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

// Block is the body of a slow command. mayPoll lets it pop lists that are on several servers.
func (b *Blocker) Block(t *command.Task, req *protocol.Request, mayPoll bool) stage.Result {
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
		switch result := a.run(); {
		case mayPoll && b.request.canPoll(result):
			b.leaveLine()
			return b.poll()
		case b.request.canPoll(result):
			return command.Error(refusalApart)
		case !a.worthRepeating(result):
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
	cutShort := (a.interrupted && lostNothing || a.sliced && resp.Value(result.Reply).IsNull()) && !a.Leaving() && a.left() > 0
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

const (
	// forever leaves a time.Duration room for sums.
	forever = 50 * 365 * 24 * time.Hour
	// shortestBlock stays clear of 1 ms, which Redis 7.0 rounds down to no limit.
	shortestBlock = 2 * time.Millisecond
)

// request is a client's request, which may be sent many times.
type request struct {
	*protocol.Request
	timeoutAt  int           // in Args
	limit      time.Duration // as asked
	understood bool          // if not, the timeout is the server's to judge
	began      time.Duration
	ticket     uint64 // its place in the order of the process's blocking commands
}

func newRequest(req *protocol.Request, now time.Duration, ticket uint64) *request {
	r := &request{ticket: ticket, Request: req, timeoutAt: resp.TimeoutAt(req), limit: forever, began: now}
	word := string(r.Args[r.timeoutAt])
	seconds, err := strconv.ParseFloat(word, 64)
	if r.readsStreams() {
		var milliseconds int64
		milliseconds, err = strconv.ParseInt(word, 10, 64)
		seconds = float64(milliseconds) / 1000
	}
	if r.understood = err == nil && seconds >= 0 && seconds < forever.Seconds(); r.understood && seconds > 0 {
		r.limit = time.Duration(seconds * float64(time.Second))
	}
	return r
}

func (r *request) readsStreams() bool { return r.Command.Verb == verb.ReadStreams }

func (r *request) left(now time.Duration) time.Duration { return r.limit - (now - r.began) }

// longestBlock is how long one attempt may wait. A key in a namespace changes its stored
// name when that is deleted, and its server would go on waiting for the old one.
func (r *request) longestBlock(routes command.Routes) time.Duration {
	if r.understood && slices.ContainsFunc(r.Keys, func(key []byte) bool { return routes.Home.NamespaceOf(key) != nil }) {
		return time.Second
	}
	return forever
}

// shortened returns the request with the time that it has left, up to longest, and that time.
func (r *request) shortened(now, longest time.Duration, leaving bool) (*protocol.Request, time.Duration) {
	left := max(min(r.left(now), longest), shortestBlock)
	if leaving {
		left = shortestBlock
	}
	args := r.Args
	if r.understood && (leaving || longest < r.limit || r.limit < forever && (now > r.began || r.limit < shortestBlock)) {
		args = slices.Clone(args)
		if r.readsStreams() {
			args[r.timeoutAt] = strconv.AppendInt(nil, (left + time.Millisecond - 1).Milliseconds(), 10)
		} else {
			args[r.timeoutAt] = strconv.AppendFloat(nil, left.Seconds(), 'f', -1, 64)
		}
	}
	return &protocol.Request{Command: r.Command, Args: args, Keys: r.Keys, Wire: command.Array(args...)}, left
}

var xrevrange = &protocol.Command{Name: "xrevrange"}

// pinStreamEnds replaces each $ of an XREAD by the ID that it stands for now. Sent
// again later, $ would skip what was added in between.
func (b *Blocker) pinStreamEnds() (failure *stage.Result) {
	r := b.request
	if !r.readsStreams() || r.Command.Is(protocol.Write) {
		return nil
	}
	ids := r.Args[len(r.Args)-len(r.Keys):]
	newest, failure := command.Values(b.task.All(len(ids), func(i int, done stage.Done) {
		if string(ids[i]) != "$" {
			done(stage.Result{})
			return
		}
		wire := command.Array("XREVRANGE", string(r.Keys[i]), "+", "-", "COUNT", "1")
		b.Run(&protocol.Request{Command: xrevrange, Keys: r.Keys[i : i+1], Wire: wire}, b.Client(), done)
	}))
	for i, entries := range newest {
		if entries != nil {
			ids[i] = firstID(entries)
		}
	}
	return failure
}

func firstID(entries resp.Value) []byte {
	for _, entry := range entries.Items() {
		if fields := entry.Items(); len(fields) > 0 {
			return fields[0].Bytes()
		}
	}
	return []byte("0-0")
}
