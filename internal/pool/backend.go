// Package pool keeps the connections to backend servers. Each event loop has
// one pipelined connection to each server, which all its clients share; that
// is also what keeps one client's commands in order. A Backend dials, matches
// replies to calls in order, and times calls out. It never sends a request twice.
//
// Work off the loops, such as probes and sweeps, uses a Client, whose calls block.
package pool

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// maxQueuedCalls bounds the calls waiting on one connection.
const maxQueuedCalls = 1 << 18

// Options are what the backends of one loop have in common.
type Options struct {
	Scope        context.Context // see NewScope; may be nil
	Loop         *netloop.Loop
	Log          *zap.Logger
	Resolver     Resolver
	Follower     Follower             // may be nil
	Breakers     func(Target) Breaker // may be nil
	MaxUnsent    int                  // bytes of requests waiting to be written to one server
	MaxReplySize int                  // bytes in a reply that no client's account pays for
	RoleFinder   *RoleFinder          // set by RoleFinder.Serve, which a Redis backend needs
	AllDown      bool                 // trips every server but replicas and a Cluster's; it may change at any time

	groups map[string]*addressGroup // by address
}

// Backend is one loop's connection to one server.
type Backend struct {
	// Timeout is how long a call may wait. It may change at any time.
	Timeout time.Duration

	options *Options
	loop    *netloop.Loop
	target  Target
	codec   protocol.Codec
	log     *zap.Logger
	breaker Breaker // may be nil
	tripped *Error
	stats   *counters
	load    load

	release  func() // set for a private backend
	listener *Listener

	link         *link        // nil while there is no connection
	waiting      callQueue    // calls that wait for a link
	unsent       buffer.Queue // their requests
	refused      []refusal    // calls to fail as soon as Send has returned
	lent         buffer.Queue // lends a receiver the earlier pieces of its reply
	markWire     []byte       // scratch space
	down         *Error       // set while calls fail at once, after a failed attempt
	fatalCause   string       // why no call can ever succeed, if that is known
	attempts     int          // failed since a connection last proved good
	linksEnded   uint64
	closed       bool
	deadlines    netloop.Timer
	redial       netloop.Timer
	keepAliveDue netloop.Timer

	resting      bool
	requestsSeen uint64 // the count when restDue was set
	restDue      netloop.Timer

	group   *addressGroup
	role    roleCheck
	roleDue netloop.Timer
}

type refusal struct {
	call *Call
	err  *Error
}

// NewBackend returns a backend that has started to connect, unless it may rest.
func NewBackend(options *Options, target Target, codec protocol.Codec, timeout time.Duration) *Backend {
	b := newBackend(options, target, codec, timeout)
	b.stats = &counters{}
	if b.resting = b.mayRest(); !b.resting {
		b.dial()
	}
	return b
}

func newBackend(options *Options, target Target, codec protocol.Codec, timeout time.Duration) *Backend {
	b := &Backend{
		Timeout: timeout,
		options: options,
		loop:    options.Loop,
		target:  target,
		codec:   codec,
		log:     options.Log.WithLazy(zap.String("pool", target.Pool), zap.String("server", target.Server), zap.String("address", target.Address)),
		unsent:  options.Loop.Arena.NewQueue(),
	}
	if target.unresolved() {
		b.fatalCause = noPrimary
	}
	b.tripped = b.failure(Unavailable, "is down")
	if options.Breakers != nil {
		target.RESP3 = false
		b.breaker = options.Breakers(target.First())
	}
	b.deadlines.Fire = b.checkDeadlines
	b.redial.Fire = b.dial
	b.restDue.Fire = b.restIfUnused
	b.keepAliveDue.Fire = b.keepAlive
	b.role.backend, b.roleDue.Fire = b, b.role.round
	b.joinGroup()
	return b
}

// Send queues a request, to be written when the loop's iteration ends.
func (b *Backend) Send(call *Call, wire []byte) {
	b.stats.requests++
	b.load.amount++
	if b.target.Cluster && call.To != nil {
		b.keepForRedirect(call, wire)
	}
	b.send(call, wire)
}

func (b *Backend) send(call *Call, wire []byte) {
	if b.resting {
		b.wake()
	}
	call.queuedAt = b.loop.Now()
	calls, out := &b.waiting, &b.unsent
	if link := b.link; link != nil && !link.retiring {
		calls, out = &link.calls, &link.conn.Out
		link.conn.Flush()
	}
	switch {
	case b.down != nil:
		b.refuse(call, b.down)
	case b.isTripped():
		b.refuse(call, b.tripped)
	case calls.length >= maxQueuedCalls || out.Len() >= b.options.MaxUnsent:
		b.refuse(call, b.failure(Overloaded, "has too many requests waiting"))
	default:
		b.enqueue(calls, out, call, wire)
		b.loop.ScheduleBy(&b.deadlines, call.queuedAt+b.Timeout)
	}
}

// SetTimeout changes Timeout, for the calls that already wait too.
func (b *Backend) SetTimeout(timeout time.Duration) {
	if timeout < b.Timeout {
		b.loop.ScheduleBy(&b.deadlines, b.loop.Now())
	}
	b.Timeout = timeout
}

// Close drops the connection for good, failing any calls that remain.
func (b *Backend) Close() {
	if b.closed {
		return
	}
	b.closed, b.resting = true, false
	b.down = b.failure(Unavailable, "is not connected")
	if b.isPrivate() {
		b.release()
	}
	if b.link != nil {
		b.link.end(b.failure(Disconnected, "was disconnected; the request may have taken effect"))
	}
	b.failWaiting(b.down)
	b.loop.Cancel(&b.redial)
	b.loop.Cancel(&b.keepAliveDue)
	b.loop.Cancel(&b.roleDue)
	b.loop.Cancel(&b.restDue)
	b.leaveGroup()
	if len(b.refused) == 0 {
		b.loop.Cancel(&b.deadlines) // it would keep the backend, and its client, for a timeout
	}
}

func (b *Backend) refuse(call *Call, err *Error) {
	b.refused = append(b.refused, refusal{call, err})
	b.loop.ScheduleBy(&b.deadlines, b.loop.Now())
}

func (b *Backend) failWaiting(err *Error) {
	b.unsent.Reset()
	b.failAll(&b.waiting, err)
}

// failAll empties the queue first, since a receiver may send again.
func (b *Backend) failAll(queue *callQueue, err *Error) {
	calls := *queue
	*queue = callQueue{}
	for calls.head != nil {
		b.fail(calls.pop(), err)
	}
}

func (b *Backend) fail(call *Call, err *Error) {
	call.forget()
	if call.To != nil {
		b.stats.countFailure(call, err)
		call.To.Receive(Reply{Err: err})
	}
}

func (b *Backend) isPrivate() bool { return b.release != nil }

// Target is the server that the backend connects to.
func (b *Backend) Target() Target { return b.target }

// Closed reports whether the backend has closed for good.
func (b *Backend) Closed() bool { return b.closed }

// Connection changes when a connection ends.
func (b *Backend) Connection() uint64 { return b.linksEnded }

// Available is false while calls fail at once because the server is down.
func (b *Backend) Available() bool { return b.down == nil && !b.isTripped() }

func (b *Backend) isTripped() bool {
	return b.breaker != nil && b.breaker.Open() || b.options.AllDown && !b.target.Replica && !b.target.Cluster
}
