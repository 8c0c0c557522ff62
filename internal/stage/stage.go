// Package stage is the seam between the request path and the features that turn
// one client request into several steps, such as copying a hot key.
//
// For each plan, each event loop chains the stages that a pool needs, usually
// none. A request whose keys no stage claims goes straight to its server. A
// claimed one becomes an Op and passes down the whole chain, whose last link
// sends it to its owner:
//
//	session ─▶ stage ─▶ stage ─▶ owner
//	             └─ Server.Send, for steps of its own
//
// The proxy keeps each connection's order: a claimed key's request waits for
// that connection's earlier claimed ones, and holds back later ones, unless both
// only read. So a stage that serves a key's reads anywhere but from its owner
// must claim its writes too.
//
// Package store has typed requests for those steps.
//
// Everything here runs on one event loop and must not block.
package stage

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Feature belongs to one event loop, and outlives plans.
type Feature interface {
	// Bind returns the feature's stage for a pool of view.Table, or nil if it has
	// nothing to do there. Stages of older plans go on until their ops finish.
	Bind(env Env, view *plan.View, pool *routing.Pool, next Handler) Stage
	// Report adds the feature's counters to a scrape.
	Report(sheet *stats.Sheet)
}

// A Stage is a feature at work on one pool under one plan.
type Stage interface {
	// Screen is asked about every key routed to the pool, perhaps more than
	// once. It must be quick and allocate nothing.
	Screen(access *Access) Verdict
	// Handle also gets ops that only another stage claimed, and passes them on.
	Handler
}

// A WriteObserver is a Stage that also hears of the writes that it did not claim and
// whose outcome is unknown. A pool has at most one.
type WriteObserver interface {
	// OutcomeUnknown may not keep key. owner is an index in the pool's Servers.
	OutcomeUnknown(owner int, key []byte)
}

// A ScriptScreener is a Stage that cares for keys which a script may write without
// naming them. A script that it claims counts as a write to every claimed key.
type ScriptScreener interface {
	// ScreenScript is asked about a whole protocol.Script, even one with no keys.
	ScreenScript(script *protocol.Command, keys [][]byte) Verdict
}

// A Steerer is the last Stage of a memcached pool, and has most reads answered by one
// server of its choice. If no other stage wants a read's key, the proxy asks that server
// by itself, with no Op, and as an Impatient client.
type Steerer interface {
	// Steer returns an index in the pool's Servers, or false to be asked to Screen.
	Steer(read *protocol.Request, access *Access) (server int, ok bool)
	// Accept takes hits from that server: a meta reply, or one that starts with items
	// of the given sizes. It returns what the client gets in their place, which is
	// valid until the next call, or nil if they will not do.
	Accept(server int, command *protocol.Command, reply []byte, sizes []int) []byte
	// Resume is Handle for a key that got no further: first is the server's miss or
	// failure, or a hit that was not accepted.
	Resume(op *Op, server int, first Result, done Done)
}

// A MissWatcher is a Stage that cares for some reads only if they miss, so that their
// hits need no Op. A pool has at most one.
type MissWatcher interface {
	// Watches is asked about the commands whose keys no stage claims.
	Watches(read *protocol.Command) bool
	// Missed gets such a read with its reply, and calls done exactly once. The keys may
	// have several owners.
	Missed(read *Op, result Result, done Done)
}

// A FlushWatcher is a Stage that keeps something on its pool's servers which a flush
// must not simply erase.
type FlushWatcher interface {
	// BeforeFlush gives then a step to start just after each flush is sent.
	BeforeFlush(then func(after func(Done)))
}

// A Handler runs an op and calls done exactly once, perhaps before it returns.
type Handler interface {
	Handle(op *Op, done Done)
}

// Verdict is what a stage wants done with a key. The strongest wins.
type Verdict uint8

const (
	// Pass leaves the key to the plain path.
	Pass Verdict = iota
	// Claim sends the request down the chain.
	Claim
	// Hold keeps the request waiting for another plan, up to the pool's timeout.
	// It is not in flight meanwhile, so it delays no barrier.
	Hold
)

// Route is where the table in force sends a key.
type Route struct {
	Home  *routing.Pool // the listener's pool
	Pool  *routing.Pool // after following prefixes
	Owner int           // index in Pool.Servers
}

// Access is one key of a request that is about to be dispatched.
type Access struct {
	Route
	Command *protocol.Command
	Key     []byte
}

// Op is a claimed request. It owns its bytes, and nobody changes them. A command
// that is split is narrowed to one key, which a write may repeat. Any other has
// all its keys on one owner, and must stay one command.
type Op struct {
	Route
	Command *protocol.Command
	Args    [][]byte
	Keys    [][]byte
	Wire    []byte
	Prelude int // as in protocol.Request
	Client  Client
}

// Parsed returns the op as its protocol's package takes it.
func (op *Op) Parsed() *protocol.Request {
	return &protocol.Request{Command: op.Command, Args: op.Args, Keys: op.Keys, Wire: op.Wire, Prelude: op.Prelude}
}

// Shareable reports whether a reply that was read for another op may answer this
// one. It may not when the server has to see the request itself, as it does a
// tracked read or a transaction.
func (op *Op) Shareable() bool {
	return op.Client.Private == nil && op.Prelude == 0 && len(op.Keys) == 1
}

// Request tells shareable ops apart: those with the same one draw the same reply.
type Request struct {
	Wire  string
	RESP3 bool
}

// Request copies the op's wire form.
func (op *Op) Request() Request { return Request{string(op.Wire), op.Client.RESP3} }

// Client is what a backend needs to know of the client that a step is for.
type Client struct {
	Account pool.Account // pays for large replies; nil for the proxy's own work
	// RESP3 has forwarded ops answered in RESP3. Server.Send always gets RESP2.
	RESP3 bool
	// Impatient has done told of a timeout early, by a stage that has somewhere else to ask.
	Impatient bool
	// Private, if set, gives the connection on which to forward an op, in place
	// of the shared one.
	Private func(pool *routing.Pool, index int) (*pool.Backend, *pool.Error)
	// Waiter is set for an op that may wait at its owner for longer than a plan
	// lasts. The chain's end gives it done, and sends the op for the Done that it
	// returns, unless that is nil. Such an op is in flight only until done is called.
	Waiter func(done Done) Done
	// Tracked says that Private leads to connections on which the servers track the client's reads.
	Tracked bool
	// Versions is set while the client watches keys. It collects the versions of their
	// namespaces, and an op gives ErrInvalidated if one of those has changed.
	Versions map[string]string
}

// ErrInvalidated is for a client whose watched keys have gone with their namespace.
var ErrInvalidated = &pool.Error{Failure: pool.Unavailable, Message: "a watched key's namespace has been deleted"}

// Done takes the outcome of an op or a step.
type Done func(Result)

// Result is a whole reply, or the reason there is none.
type Result struct {
	Reply  []byte // valid only until Done returns
	Failed bool   // Reply is an error reply
	Err    *pool.Error
}

// Env is one event loop under one plan. Whatever is started through it counts
// as in flight for that plan's barrier, even after the client has its answer.
type Env interface {
	// Now is monotonic, and the same for all loops of the process.
	Now() time.Duration
	// Iteration changes whenever the requests queued so far may have been sent.
	Iteration() uint64
	// After runs task on the loop, to within a millisecond.
	After(delay time.Duration, task func())
	// AfterOlderPlans, called during Bind, runs task once this loop has finished
	// all that it began under earlier plans.
	AfterOlderPlans(task func())
	// Server returns a pool's server. Only during Bind may the pool be of another
	// table than the one in force.
	Server(pool *routing.Pool, index int) Server
	// Derive makes an op for another request on the same route and for the same
	// client. wire, which is copied, must be one that the proxy would forward.
	Derive(from *Op, wire []byte) *Op
	// Screen asks all of a pool's stages about a key that one of them is to use for a client.
	Screen(access *Access) Verdict
	// Sample shows such a key of op to the pool's Sampler, and returns what to call in place of done.
	Sample(op *Op, key []byte, done Done) Done
}

// Server is this loop's connection to one server. Requests arrive in order, but
// those forwarded for a RESP3 or Private client may pass others. done is never called from within a send.
type Server interface {
	// Forward sends an op as it is.
	Forward(op *Op, done Done)
	// Send sends a request that draws one reply, of a shape that needs no keys.
	// It copies wire.
	Send(client Client, wire []byte, shape protocol.Shape, done Done)
	// Load grows with the requests and bytes that this loop recently gave it.
	Load() uint64
	// Connection changes when Send starts to use a new connection.
	Connection() uint64
	// Available is false while the server is known to be out of reach.
	Available() bool
}

// Sampling belongs to one event loop. For each plan it gives each pool's
// Sampler, or nil if the pool is not sampled.
type Sampling func(pool *routing.Pool) Sampler

// A Sampler sees some of the keys that clients ask a pool for. It is on the
// request path, so it takes no shared lock and allocates nothing.
type Sampler interface {
	// Sample notes one use of a key, and says how many to skip before the next.
	Sample(now time.Duration, key []byte, write bool) (ticket uint64, skip int)
	// Weigh adds the size of the reply to the sampled read with that ticket.
	Weigh(ticket uint64, bytes int)
}
