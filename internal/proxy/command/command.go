// Package command has what the handlers of special commands share: those that keep
// state on a connection, wait, or concern a whole pool. Everything here and in them
// runs on an event loop.
package command

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Session is what every handler needs of a client's connection. A command takes one
// of three ways: Answer, Forward or Alone.
type Session interface {
	// Routes has the newest plan.
	Routes() Routes
	// Client goes with whatever is sent for this session.
	Client() stage.Client
	// Idle reports that nothing is in flight.
	Idle() bool
	// Later runs task after a delay, unless cancelled. It delays no barrier.
	Later(delay time.Duration, task func()) (cancel func())

	// Answer queues a reply behind the earlier ones, and counts it.
	Answer(result stage.Result) Outcome
	// Forward routes req like a plain request, so it pipelines. With via, it runs as a
	// claimed request does, through via and then the stages; one that splits, key by key.
	Forward(req *protocol.Request, via Via) Outcome
	// Alone runs a slow command once the session is idle, and starts no other request
	// until that has answered.
	Alone(req *protocol.Request, run Slow) Outcome
}

// Outcome says what became of a request.
type Outcome uint8

const (
	// Pass leaves the request to the plain path.
	Pass Outcome = iota
	// Done means that it has been, or will be, answered.
	Done
	// Wait has it offered again later, so the handler must have changed nothing.
	Wait
)

// Via is a step of a command's own in front of the stages.
type Via func(op *stage.Op, next stage.Handler, done stage.Done)

// Handle runs op through v, which may be nil, and next.
func (v Via) Handle(op *stage.Op, next stage.Handler, done stage.Done) {
	if v == nil {
		next.Handle(op, done)
	} else {
		v(op, next, done)
	}
}

// Slow is the body of a slow command, and returns its answer. It owns req.
type Slow func(t *Task, req *protocol.Request) stage.Result

// A Lender has connections for commands that block or leave state on a server.
type Lender interface {
	// Borrow returns a connection that nothing else uses, or an error if there are
	// too many. It goes back by Return or by its own Close.
	Borrow(at routing.Place, resp3 bool) (*pool.Backend, *pool.Error)
	// Return takes back a connection that has no calls and no state, for reuse.
	Return(backend *pool.Backend)
}

// Send makes a request of the proxy's own on a borrowed connection.
func Send(backend *pool.Backend, wire []byte, done stage.Done) {
	c := &ownCall{done: done}
	c.call.To = c
	backend.Send(&c.call, wire)
}

type ownCall struct {
	call pool.Call
	done stage.Done
}

// Receive implements pool.Receiver.
func (c *ownCall) Receive(reply pool.Reply) {
	c.done(stage.Result{Reply: reply.Bytes(), Failed: reply.Err == nil && c.call.Exchange.Failed, Err: reply.Err})
}

// Succeeded reports whether there is a reply, and it is no error.
func Succeeded(result stage.Result) bool { return result.Err == nil && !result.Failed }

// Worst returns the first failure, or else the first result.
func Worst(results []stage.Result) stage.Result {
	return results[max(0, slices.IndexFunc(results, func(r stage.Result) bool { return !Succeeded(r) }))]
}

// BookkeepingBytes is what each queued command, watched key or subscription counts
// beyond its own bytes, for the memory that lists it.
const BookkeepingBytes = 48
