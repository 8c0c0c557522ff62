// Package store is a cache server as features see it: typed requests and replies,
// which each protocol words once.
//
// A Request does no I/O. It runs on any Sender: a loop's stage.Server, the Chain of
// stages below, or a Batch on a blocking connection. Fill is the one way to make a
// copy of something that may change meanwhile.
package store

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Forever is the TTL of an item with no expiry.
const Forever = time.Duration(math.MaxInt64)

// A Token tells one version of an item, or one placeholder, from all others.
type Token uint64

// An Item is what a server holds under a key, as far as it was asked.
type Item struct {
	Value []byte // in a reply, valid only until the callback returns
	Flags uint32
	TTL   time.Duration
	Token Token
}

// An Outcome is what became of a request.
type Outcome uint8

const (
	// Claimed means that the request put a placeholder.
	Claimed Outcome = iota + 1
	// Pending means that it found someone else's.
	Pending
	// Found means that it found an item.
	Found
	// Absent means that it found nothing.
	Absent
	// Stored means that the item is in place.
	Stored
	// Deleted means that the item is gone, if it was ever there.
	Deleted
	// Conflict means that the request's condition did not hold, so it did nothing.
	Conflict
	// Abandoned means that a Fill had nothing that it could safely store.
	Abandoned
	// Unexpected is a reply that makes no sense, or is of no use.
	Unexpected
	// Refused is an error reply. Value has its words.
	Refused
	// Unanswered is no reply. On an event loop, Err is a *pool.Error.
	Unanswered
)

// A Reply is an Outcome, and what came with it.
type Reply struct {
	Outcome Outcome
	Item
	Err error // set from Unexpected on; it holds no value

	tick time.Duration // in which the server counted TTL
}

// Why a server may be unfit to hold copies.
var (
	ErrNoMemory = errors.New("it has no memory for another item; give it more, or run it without -M")
	ErrTooLarge = errors.New("an item is too large for it; raise its -I")
	ErrNoTokens = errors.New("it gives no CAS tokens, as when run with -C")
)

// MinLife is how long what was read is sure to stay true unless it is written.
func (r Reply) MinLife() time.Duration {
	switch {
	case r.Err != nil:
		return 0
	case r.Outcome == Absent || r.TTL == Forever:
		return Forever
	}
	return max(r.TTL-r.tick, 0) // the server's clock may be about to tick
}

// MaxLife is the longest that the item may last, or Forever if none was Found.
func (r Reply) MaxLife() time.Duration {
	if r.Outcome != Found || r.TTL == Forever {
		return Forever
	}
	return r.TTL + r.tick // the clock may have ticked just after it was stored
}

// withTTL takes a count of ticks, in which -1 is for ever.
func (r Reply) withTTL(count int64, tick time.Duration) Reply {
	if r.TTL, r.tick = Forever, tick; count != -1 {
		r.TTL = time.Duration(min(count, int64(Forever/tick)-1)) * tick
	}
	return r
}

// A Request draws one reply from a server, and knows how to read it.
type Request struct {
	Wire  []byte
	Shape protocol.Shape

	keys   [][]byte // for a shape that needs them
	first  []byte   // a meta command to send ahead, whose reply does not matter
	decode decoder
	// clientKey is set for a read that memcached may answer with a client's lease.
	clientKey []byte
}

// A decoder reads a reply that is no error.
type decoder func(reply []byte) Reply

// oneOf is the decoder for a request that has only a few possible replies.
func oneOf(outcomes map[string]Outcome) decoder {
	return func(reply []byte) Reply {
		if outcome, known := outcomes[string(reply)]; known {
			return Reply{Outcome: outcome}
		}
		return unexpected(reply)
	}
}

func deleted([]byte) Reply { return Reply{Outcome: Deleted} }

// unexpected quotes only a reply's first line, which holds no value.
func unexpected(reply []byte) Reply {
	line, _, _ := bytes.Cut(reply, []byte("\r\n"))
	return Reply{Outcome: Unexpected, Err: fmt.Errorf("it answered %.100q", line)}
}

func (r *Request) refused(reply []byte) Reply {
	refusal := unexpected(reply)
	switch refusal.Outcome, refusal.Value = Refused, bytes.TrimSpace(reply); {
	case r.clientKey != nil: // a read needs no room for an item
	case bytes.HasPrefix(reply, []byte("SERVER_ERROR out of memory")):
		refusal.Err = ErrNoMemory
	case bytes.HasPrefix(reply, []byte("SERVER_ERROR object too large")):
		refusal.Err = ErrTooLarge
	}
	return refusal
}

// Decode is for a caller that sends the request itself, so as to allocate nothing.
func (r *Request) Decode(result stage.Result) Reply {
	switch {
	case result.Err != nil:
		return Reply{Outcome: Unanswered, Err: result.Err}
	case result.Failed:
		return r.refused(result.Reply)
	}
	return r.decode(result.Reply)
}

// Run sends the request as the proxy's own work. then may be nil.
func (r Request) Run(on Sender, then func(Reply)) {
	if then == nil {
		r.send(stage.Client{}, on, func(stage.Result) {})
		return
	}
	r.send(stage.Client{}, on, func(result stage.Result) { then(r.Decode(result)) })
}

// A Runner runs one request at a time, and unlike Request.Run allocates nothing.
type Runner struct {
	request Request
	then    func(Reply)
	done    stage.Done
}

// NewRunner returns one whose replies go to then.
func NewRunner(then func(Reply)) *Runner {
	r := &Runner{then: then}
	r.done = func(result stage.Result) { r.then(r.request.Decode(result)) }
	return r
}

// Run is as Request.Run.
func (r *Runner) Run(request Request, on Sender) {
	r.request.decode, r.request.clientKey = request.decode, request.clientKey
	request.send(stage.Client{}, on, r.done)
}

// send gives back a lease that was meant for a client before it calls done.
func (r Request) send(client stage.Client, on Sender, done stage.Done) {
	if r.first != nil {
		on.Send(client, r.first, protocol.Meta, func(stage.Result) {})
	}
	key := r.clientKey
	if key == nil {
		on.Send(client, r.Wire, r.Shape, done)
		return
	}
	on.Send(client, r.Wire, r.Shape, func(result stage.Result) {
		lease := memcache.ReturnLease(key, result.Reply)
		if lease == nil {
			done(result)
			return
		}
		result.Reply = bytes.Clone(result.Reply)
		on.Send(stage.Client{}, lease, protocol.Meta, func(stage.Result) { done(result) }) // the client may have left
	})
}
