package redismove

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// fetcher is the stage: it brings a request's keys over, then lets it run.
type fetcher struct {
	env   stage.Env
	moves move.Map
	next  stage.Handler

	// underway has one entry at most for each key of a request in flight.
	underway map[transferID]*transfer
}

type transferID struct {
	path move.Path
	key  string
}

// Screen implements stage.Stage.
func (f *fetcher) Screen(access *stage.Access) stage.Verdict {
	if _, moves := f.moves.Path(access.Home, access.Key); moves {
		return stage.Claim
	}
	return stage.Pass
}

// request is an op that waits for its keys.
type request struct {
	op      *stage.Op
	done    stage.Done
	missing int
	err     *pool.Error
}

// Handle implements stage.Handler. An op may join a transfer at any step, since
// what that establishes stays true.
func (f *fetcher) Handle(op *stage.Op, done stage.Done) {
	r := &request{op: op, done: done}
	for _, key := range op.Keys {
		path, moves := f.moves.Path(op.Home, key)
		if !moves {
			continue
		}
		id := transferID{path, string(key)}
		t := f.underway[id]
		if t == nil {
			t = &transfer{fetcher: f, id: id, key: key}
			f.underway[id] = t
			t.look()
		}
		t.waiting = append(t.waiting, r)
		t.mustClose = t.mustClose || op.Command.Is(protocol.Write)
		r.missing++
	}
	if r.missing == 0 {
		f.next.Handle(op, done)
	}
}

// transfer makes sure that one key has left its old owner.
//
//	looking ─▶ opening ─▶ dumping ─▶ restoring ─▶ removing ─▶ closing ─▶ run
//	   └─▶ already gone: a read runs at once, and a write after closing
type transfer struct {
	*fetcher
	id      transferID
	key     []byte
	waiting []*request

	state     transferState
	attempts  int
	mustClose bool
	token     []byte
	pttl      int64
	lookedAt  time.Duration
}

type transferState uint8

const (
	looking   transferState = iota // the old owner is asked for the key's TTL
	opening                        // the new owner is asked for the gate's token
	dumping                        // the old owner is asked for the value
	restoring                      // the new owner is offered it
	removing                       // the old owner is told to delete it
	closing                        // the new owner is told to delete the gate
)

// place is the server that the current step is for.
func (t *transfer) place() routing.Place {
	if t.state == looking || t.state == dumping || t.state == removing {
		return t.id.path.From
	}
	return t.id.path.To
}

func (t *transfer) send(state transferState, name string, args ...[]byte) {
	wire := resp.AppendCommand(nil, append([][]byte{[]byte(name)}, args...)...)
	t.state = state
	t.moves.Server(t.place()).Send(stage.Client{}, wire, protocol.Single, t.advance)
}

func (t *transfer) runScript(state transferState, source string, args ...[]byte) {
	t.send(state, "EVAL", append([][]byte{[]byte(source), []byte("2"), t.key, gateOf(t.key), t.token}, args...)...)
}

func (t *transfer) look() {
	t.attempts++
	t.send(looking, "PTTL", t.key)
}

func (t *transfer) advance(result stage.Result) {
	switch {
	case result.Err != nil && result.Err.Failure == pool.TooLarge:
		t.fail("it is too large to move on access, and must wait for the sweep")
		return
	case result.Err != nil:
		t.fail(fmt.Sprintf("server %q did not answer (%s)", move.Name(t.place()), result.Err.Failure))
		return
	}
	_, reply := redcon.ReadNextRESP(result.Reply) // already checked by the codec
	switch {
	case result.Failed:
		t.fail(fmt.Sprintf("server %q said: %s", move.Name(t.place()), reply.Data))
	case t.state == looking:
		t.heardTTL(reply.Int())
	case t.state == opening:
		_, token := redcon.ReadNextRESP(reply.Data)
		t.token = bytes.Clone(token.Data)
		t.send(dumping, "DUMP", t.key)
	case t.state == dumping && reply.Data != nil:
		ttl := ttlLeft(t.pttl, t.env.Now()-t.lookedAt)
		t.runScript(restoring, restoreScript, strconv.AppendInt(nil, ttl, 10), reply.Data)
	case t.state == restoring:
		t.heardRestore(reply.Int())
	case t.state == closing:
		t.finish(nil)
	default:
		t.gone()
	}
}

func (t *transfer) heardTTL(pttl int64) {
	if pttl == absent {
		t.gone()
		return
	}
	t.pttl, t.lookedAt, t.mustClose = pttl, t.env.Now(), true
	t.send(opening, "EVAL", []byte(openScript), []byte("1"), gateOf(t.key), []byte(rand.Text()))
}

func (t *transfer) heardRestore(outcome int64) {
	switch {
	case outcome != gateClosed:
		t.runScript(removing, removeScript)
	case t.attempts < maxAttempts:
		t.look()
	default:
		t.fail(fmt.Sprintf("server %q keeps evicting new keys", move.Name(t.place())))
	}
}

// gone follows the news that the old owner lacks the key.
func (t *transfer) gone() {
	if t.mustClose {
		t.send(closing, "DEL", gateOf(t.key))
	} else {
		t.finish(nil)
	}
}

func (t *transfer) fail(cause string) {
	t.finish(&pool.Error{Failure: pool.Unavailable, Message: "the request was not sent, as its key could not change servers: " + cause})
}

func (t *transfer) finish(err *pool.Error) {
	delete(t.underway, t.id)
	for _, r := range t.waiting {
		if err != nil {
			r.err = err
		}
		switch r.missing--; {
		case r.missing > 0:
		case r.err != nil:
			r.done(stage.Result{Err: r.err})
		default:
			t.next.Handle(r.op, r.done)
		}
	}
}
