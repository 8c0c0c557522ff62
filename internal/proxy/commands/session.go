package commands

import (
	"net"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Session is a client connection as commands see it. A command takes one of
// three ways: it is answered at once; it is forwarded, and pipelines like any
// other; or it waits until the session is Idle, suspends it, and takes its time.
type Session interface {
	Listener() *config.Listener
	Peer() net.Addr
	// Codec may make replies, but must not parse.
	Codec() protocol.Codec

	// View, Home, Locate and Env give the plan that the next request runs under.
	// Home is the listener's pool. While suspended, they follow the newest plan.
	View() *plan.View
	Home() *routing.Pool
	Locate(key []byte) stage.Route
	Env() stage.Env
	// Client goes with whatever is sent for this session.
	Client() stage.Client

	// Idle reports that nothing is in flight.
	Idle() bool
	// Leaving reports that no command should start to wait: the client has sent
	// its last request, or the proxy is stopping.
	Leaving() bool
	// Detached reports that the proxy refuses requests, having lost its fleet.
	Detached() bool
	// SetRESP3 switches an idle session's backend connections.
	SetRESP3(on bool)
	// SetStranger limits the session to a few KiB, or lifts that.
	SetStranger(on bool)

	// Answer queues a request's reply behind the earlier ones, and counts it.
	Answer(reply []byte)
	// Refuse is Answer for an error reply.
	Refuse(reply []byte)
	// Push queues a message that nothing asked for, likewise. A client whose
	// buffer is full is closed instead.
	Push(message []byte)
	// Overflow closes a client that has no room for a message.
	Overflow()
	// Disconnect closes the client once it has what is queued for it.
	Disconnect(cause string)

	// Forward routes req like a plain request. With via, it runs as a claimed
	// request does, through via and then the stages; one that splits, key by key.
	// After false nothing has happened, and the handler must return Wait having
	// changed nothing.
	Forward(req *protocol.Request, via Via) bool

	// Suspend keeps an idle session from starting requests until Resume.
	Suspend()
	Resume()
	// Run sends a suspended session's request through the stages of the newest
	// plan, whole. req must stay unchanged until done. A refusal, such as for
	// keys on different servers, comes as a failed reply.
	Run(req *protocol.Request, client stage.Client, done stage.Done)
	// Holds reports whether Run would have to wait for another plan.
	Holds(req *protocol.Request) bool
	// Settle passes a suspended session's request, which its server has already
	// answered, through the stages of the newest plan.
	Settle(req *protocol.Request, answer stage.Result, done stage.Done)
	// DelayBarrier, called during Replan, keeps the new plan's barrier from passing
	// until release.
	DelayBarrier() (release func())

	// RunAt sends a request of the proxy's own through the stages of the newest
	// plan, on a route that the listener may not reach.
	RunAt(route stage.Route, wire []byte, done stage.Done)

	// Later runs task after a delay, unless cancelled. It delays no barrier.
	Later(delay time.Duration, task func()) (cancel func())
	// Post runs task on the session's loop. It alone may be called from another.
	Post(task func())

	// Borrow returns a connection to a server that nothing else uses, or an
	// error if there are too many. It goes back by Return or by its own Close.
	Borrow(pool *routing.Pool, index int, resp3 bool) (*pool.Backend, *pool.Error)
	// Return takes back a connection that has no calls and no state, for reuse.
	Return(backend *pool.Backend)
}

// Via is a step of a command's own in front of the stages.
type Via func(op *stage.Op, next stage.Handler, done stage.Done)
