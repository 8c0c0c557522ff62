package memcachemove

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var (
	errOutOfReach  = errors.New("it is out of reach")
	errReconnected = errors.New("its connection broke")
	errRestless    = errors.New("the key's copy keeps vanishing")
)

// mirror is the stage before the switch: it brings each write to the new owner
// before it is acknowledged.
type mirror struct {
	env     stage.Env
	moves   move.Map
	next    stage.Handler
	doubt   func(cause error)
	creates bool // false while some proxy may not yet be keeping copies fresh
	clocks  map[routing.Place]*clock
}

// Screen implements stage.Stage.
func (m *mirror) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write) || showsToken(access.Command) {
		if _, moving := m.moves.Path(access.Home, access.Key); moving {
			return stage.Claim
		}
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
		w.doubt(move.Blame(w.to, errOutOfReach))
		w.fail(pool.Unavailable, "which is out of reach; the request was not sent")
		return
	}
	m.next.Handle(op, w.heardOwner)
}

// write is one attempt to change a moving key.
//
//	at the old owner ─▶ taking the token ─▶ reading the old owner ─▶ swap ─▶ answer
//	                          ▲──────────── another came first ───────┘
//
// The copy is filled whatever the owner said, since a command that failed or timed
// out may have changed something all the same.
type write struct {
	*mirror
	op     *stage.Op
	done   stage.Done // nil once the client is answered
	to     routing.Place
	copy   stage.Server
	result stage.Result

	round      int
	version    status // of the copy, in this round
	connection uint64 // that gave it
	present    bool   // at the old owner, in this round
}

func (w *write) key() []byte { return w.op.Keys[0] }

// ask passes on the new owner's reply, or else gives up.
func (w *write) ask(wire []byte, then func(status)) {
	w.copy.Send(stage.Client{}, wire, protocol.Meta, func(result stage.Result) {
		if result.Err != nil {
			w.giveUp(silence(result.Err))
		} else if reply, err := parseStatus(result.Reply); err != nil {
			w.giveUp(err)
		} else {
			then(reply)
		}
	})
}

func silence(err *pool.Error) error { return fmt.Errorf("it did not answer (%s)", err.Failure) }

func (w *write) askOwner(wire []byte, then stage.Done) {
	op := w.env.Derive(w.op, wire)
	op.Client = stage.Client{} // the client may have left
	w.next.Handle(op, then)
}

func (w *write) heardOwner(result stage.Result) {
	w.result = result
	w.result.Reply = bytes.Clone(result.Reply)
	if result.Err != nil {
		w.answer()
	}
	if result.Err == nil || result.Err.MayHaveRun() {
		w.takeToken()
	}
}

func (w *write) takeToken() {
	switch w.round++; {
	case w.round > maxRounds:
		w.giveUp(errRestless)
	case !w.creates:
		w.ask(tokenRequest(w.key()), w.heardToken)
	default:
		// A server that was paused gives an old time, and its placeholders are dead on arrival.
		w.clockOf(w.to).read(w.round%4 == 0, func(now int64, err error) {
			if err != nil {
				w.giveUp(err)
				return
			}
			w.ask(claimRequest(w.key(), now), w.heardToken)
		})
	}
}

// The first round's version may be older than the write. The second's is newer, but
// may have been read before it. Any value that follows was read after it.
const freshRound = 3

func (w *write) heardToken(version status) {
	switch {
	case version.code == miss && w.creates:
		w.giveUp(errNoMemory)
	case version.code == miss, w.round >= freshRound && !version.leased:
		w.answer()
	default:
		w.version, w.connection = version, w.copy.Connection()
		w.askOwner(readRequest(w.key()), w.heardValue)
	}
}

func (w *write) heardValue(result stage.Result) {
	if lease := memcache.ReturnLease(w.key(), result.Reply); lease != nil {
		w.askOwner(lease, func(stage.Result) {})
	}
	// A server that restarted may have given the same token to a newer item.
	if w.copy.Connection() != w.connection {
		w.giveUp(errReconnected)
		return
	}
	item, ok := parseItem(result.Reply)
	if result.Err == nil && ok {
		w.present = worthCopying(item)
		w.ask(swapRequest(w.key(), w.version.cas, item), w.heardSwap)
		return
	}
	w.fail(pool.Disconnected, "and could not be read for it; the request may have taken effect")
	if w.version.leased {
		w.ask(releaseRequest(w.key(), w.version.cas), func(status) {})
	}
}

func (w *write) heardSwap(swap status) {
	if swap.code == succeeded || swap.code == vanished && !w.present {
		w.answer()
	} else {
		w.takeToken()
	}
}

func (w *write) giveUp(cause error) {
	w.doubt(move.Blame(w.to, cause))
	w.fail(pool.Disconnected, fmt.Sprintf("but %v; the request may have taken effect", cause))
}

func (w *write) fail(kind pool.Failure, what string) {
	message := fmt.Sprintf("the key is moving to server %q, %s", move.Name(w.to), what)
	w.result = stage.Result{Err: &pool.Error{Failure: kind, Message: message}}
	w.answer()
}

func (w *write) answer() {
	if done := w.done; done != nil {
		w.done = nil
		done(w.result)
	}
}
