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
// itself, in that connection's Line.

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
	// NewLine returns a Line that suits every combiner of the loop, under any plan.
	NewLine() Line
	// Offer reports whether the combiner would take a request with one key.
	Offer(line Line, req *protocol.Request, offer Offer) bool
	// Take takes the request that Offer has just accepted, and copies what it needs.
	Take(req *protocol.Request, rider Rider)
}

// An Offer is what the proxy knows of a request.
type Offer struct {
	Owner   int
	Claimed bool // by a stage
	RESP3   bool
	Hidden  bool // its client sees no reply to a write that succeeds
}

// A Line is one connection's requests that combiners have taken.
type Line interface {
	// MakeWay comes before any other request, and sends those that it must follow. One with
	// no keys follows all. After false, it must wait until some Rider has ended.
	MakeWay(keys [][]byte) bool
}

// A Rider is a request that a combiner has taken. It ends with one Answer or Release.
type Rider interface {
	Answer(result Result)
	// Release sends the request by itself, as if it had never been taken.
	Release(wire []byte)
	// Carry sends a request for the same key, the way that the rider's would go.
	// The errand may end at once, if the key is claimed.
	Carry(wire, key []byte, shape protocol.Shape, errand *Errand)
}

// An Errand hears how a carried request ended.
type Errand struct {
	Done Done
	// Overtaken is set once a later one has run, after which this must not be sent again.
	Overtaken bool
}
