package memcachemove

import (
	"bytes"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// mirror is the stage before the switch: it keeps the new owner from holding
// anything older than an acknowledged write.
type mirror struct {
	env     stage.Env
	moves   move.Map
	next    stage.Handler
	refills bool // false while some proxy may not yet be clearing copies
}

// Screen implements stage.Stage.
func (m *mirror) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write) || showsToken(access.Command) {
		return claimIfMoving(m.moves, access)
	}
	return stage.Pass
}

func claimIfMoving(moves move.Map, access *stage.Access) stage.Verdict {
	if _, moving := moves.Path(access.Home, access.Key); moving {
		return stage.Claim
	}
	return stage.Pass
}

// Handle implements stage.Handler. A memcached op has one key.
func (m *mirror) Handle(op *stage.Op, done stage.Done) {
	path, moving := m.moves.Path(op.Home, op.Keys[0])
	if !moving {
		m.next.Handle(op, done)
		return
	}
	if showsToken(op.Command) {
		done = markOf(path.From).onReplies(done)
	}
	if wire := markOf(path.From).strip(op); wire != nil {
		op = m.env.Derive(op, wire)
	}
	if !op.Command.Is(protocol.Write) {
		m.next.Handle(op, done)
		return
	}
	w := &write{mirror: m, op: op, done: done, to: path.To, copy: m.moves.Server(path.To)}
	if !w.copy.Available() {
		w.fail(pool.Unavailable, "is out of reach; the request was not sent")
		return
	}
	m.next.Handle(op, w.heardOwner)
}

// write is one attempt to change a moving key.
//
//	at the old owner ─▶ clearing the copy ─▶ answer ─▶ reading the old owner ─▶ swap
//
// The copy is cleared whatever the owner said, since a command that failed or timed
// out may have changed something all the same.
type write struct {
	*mirror
	op     *stage.Op
	done   stage.Done
	to     routing.Place
	copy   stage.Server
	result stage.Result

	token      uint64
	connection uint64 // on which the placeholder was put
}

func (w *write) key() []byte { return w.op.Keys[0] }

func (w *write) send(wire []byte, then stage.Done) {
	w.copy.Send(stage.Client{}, wire, protocol.Meta, then)
}

func (w *write) askOwner(wire []byte, then stage.Done) {
	op := w.env.Derive(w.op, wire)
	op.Client = stage.Client{} // the client may leave once it is answered
	w.next.Handle(op, then)
}

func (w *write) heardOwner(result stage.Result) {
	if result.Err != nil && !result.Err.MayHaveRun() {
		w.done(result)
		return
	}
	w.result = result
	w.result.Reply = bytes.Clone(result.Reply)
	if w.refills {
		w.send(claimRequest(w.key(), byWriter, ""), w.heardClaim)
	} else {
		w.send(deleteRequest(w.key()), w.heardDelete)
	}
}

func (w *write) heardClaim(result stage.Result) {
	claim, err := parseStatus(result.Reply)
	switch {
	case result.Err != nil:
		w.heardDelete(result)
	case err != nil || claim.code != succeeded || claim.cas == 0: // such as a server with no room
		w.send(deleteRequest(w.key()), w.heardDelete)
	default:
		w.token, w.connection = claim.cas, w.copy.Connection()
		w.askOwner(readRequest(w.key()), w.heardValue)
		w.done(w.result)
	}
}

func (w *write) heardDelete(result stage.Result) {
	switch {
	case result.Err != nil:
		w.fail(pool.Disconnected, fmt.Sprintf("did not answer (%s); the request may have taken effect", result.Err.Failure))
	case result.Failed:
		w.fail(pool.Disconnected, "answered with an error; the request may have taken effect")
	default:
		w.done(w.result)
	}
}

func (w *write) fail(kind pool.Failure, what string) {
	message := fmt.Sprintf("the key is moving to server %q, which %s", move.Name(w.to), what)
	w.done(stage.Result{Err: &pool.Error{Failure: kind, Message: message}})
}

// heardValue ends the fill. One that fails leaves a miss, or a placeholder that
// will read as one.
func (w *write) heardValue(result stage.Result) {
	if lease := memcache.ReturnLease(w.key(), result.Reply); lease != nil {
		w.askOwner(lease, func(stage.Result) {})
	}
	// A server that restarted may have given the same token to a newer item.
	if w.copy.Connection() != w.connection {
		return
	}
	item, ok := memcache.ParseMetaItem(result.Reply)
	item.Found = item.Found && ok && result.Err == nil
	w.send(swapRequest(w.key(), w.token, item), func(stage.Result) {})
}
