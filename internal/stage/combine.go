package stage

import (
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Combining comes before the chain, and needs no Op:
//
//	session ─▶ combiner ─▶ the chain, if a stage claims the key ─▶ owner
//
// A combiner takes several requests of one connection at once, so it keeps their order
// itself, in that connection's Sequencer.

// A CombiningFeature is a Feature that makes one backend command of several requests.
// A loop has at most one.
type CombiningFeature interface {
	// Combiner returns the pool's under a plan, or nil.
	Combiner(loop *netloop.Loop, env Env, pool *routing.Pool) Combiner
}

// A Combiner is on the request path, so it allocates nothing once it is warm.
type Combiner interface {
	// Notice sees the keys that the pool's Sampler does, each standing for weight.
	Notice(key []byte, write bool, weight int)
	// Active reports whether it wants to be offered requests. Only Notice changes that.
	Active() bool
	// NewSequencer returns a Sequencer that suits every combiner of the loop, under any plan.
	NewSequencer() Sequencer
	// Offer reports whether the combiner would take a request with one key.
	Offer(order Sequencer, req *protocol.Request, offer Offer) bool
	// Take takes the request that Offer has just accepted, and copies what it needs.
	Take(req *protocol.Request, pending Pending)
}

// An Offer is what the proxy knows of a request.
type Offer struct {
	Owner   int
	Claimed bool // by a stage
	RESP3   bool
	Hidden  bool // its client sees no reply to a write that succeeds
}

// A Sequencer keeps one connection's order while combiners have some of its requests.
type Sequencer interface {
	// SendEarlier comes before any other request, and sends those that it must follow. One with
	// no keys follows all. After false, it must wait until some Pending has ended.
	SendEarlier(keys [][]byte) bool
}

// A Pending is a request that a combiner has taken. It ends with one Answer or Release.
type Pending interface {
	Answer(result Result)
	// Release sends the request by itself, as if it had never been taken.
	Release(wire []byte)
	// SendShared sends a request for the same key, the way that this one would go.
	// The call may end at once, if the key is claimed.
	SendShared(wire, key []byte, shape protocol.Shape, call *SharedCall)
}

// A SharedCall hears the end of a request that was sent for several.
type SharedCall struct {
	Done Done
	// Overtaken is set once a later one has run, after which this must not be sent again.
	Overtaken bool
}
