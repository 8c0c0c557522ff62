package replica

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// A follower's first claim comes before the write. The version that the second finds
	// may be older than the write, and the third's may have been read before it. Any value
	// that follows was read after it, so a writer never has to win.
	freshRound = 3
	// maxRounds bounds the tries at a key whose placeholder keeps vanishing.
	maxRounds = 32
)

var errVanishing = errors.New("the key keeps vanishing from it")

// A write takes three round trips:
//
//	claim each follower ─▶ run on the primary, and read it back ─▶ swap on each follower
//
// So a follower that is down fails the write before it has changed anything, and
// followers get what the primary made of the command, whatever that was.
type write struct {
	*group
	op        *stage.Op
	key       []byte
	done      stage.Done
	primary   *server
	followers []follower
	pending   int // steps of the present stage

	// issuer is the follower that gave out the op's token, if one did.
	issuer   *follower
	original store.Reply // on the primary, if it was looked at first
	diverged bool        // the issuer's value is not the primary's

	result  stage.Result
	failure *pool.Error
}

type follower struct {
	*server
	write      *write
	claim      store.Reply
	claimedOn  uint64 // the connection
	round      int
	cannotHold bool // it refused the value, so it must only lose its old one
}

func (g *group) write(op *stage.Op, holders []int, primary *server, done stage.Done) {
	if refusal := refusalOf(op); refusal != "" {
		done(stage.Result{Reply: store.For(protocol.Memcached).AppendError(nil, protocol.ClientError, refusal), Failed: true})
		return
	}
	w := &write{group: g, op: op, key: op.Keys[0], done: done, primary: primary, followers: make([]follower, 0, len(holders)-1)}
	issuer := g.tagged[tagOf(memcache.Token(op.Parsed()))]
	for _, i := range holders {
		if s := g.servers[i]; s != primary && s.state.Written() {
			if w.followers = append(w.followers, follower{server: s, write: w}); s == issuer && s.state == plan.InService {
				w.issuer = &w.followers[len(w.followers)-1]
			}
		}
	}
	w.pending = len(w.followers) + 1
	checked := func(failure *pool.Error) { w.step(failure, w.claim) }
	primary.await(checked)
	for i := range w.followers {
		w.followers[i].await(checked)
	}
}

func refusalOf(op *stage.Op) string {
	switch flags, setsToken := memcache.Stores(op.Parsed()); {
	case setsToken:
		return "a replicated pool does not take the flag E, since each server has tokens of its own"
	case flags == store.PlaceholderFlags:
		return fmt.Sprintf("a replicated pool reserves the client flags %d", flags)
	}
	return ""
}

// step notes that one step of a stage is over, and after the last goes on to next.
func (w *write) step(failure *pool.Error, next func()) {
	w.failure = cmp.Or(w.failure, failure)
	if w.pending--; w.pending == 0 {
		next()
	}
}

func (w *write) claim() {
	if w.failure != nil {
		w.fail(pool.Unavailable, "was not sent")
		return
	}
	slot := store.Slot{Key: w.key}
	w.pending = len(w.followers) + 1
	for i := range w.followers {
		f := &w.followers[i]
		layout := f.layout()
		layout.WithValue = f == w.issuer
		layout.Claim(slot).Run(f, func(claim store.Reply) {
			f.noteFill(claim)
			f.claim, f.claimedOn = kept(claim), f.Connection()
			w.step(f.failureOf(claim), w.run)
		})
	}
	// A server that was a follower a moment ago may have a placeholder.
	if w.issuer == nil && w.env.Now()-w.changedAt > plan.PlaceholderLife {
		w.step(nil, w.run)
		return
	}
	store.Replicas{WithValue: w.issuer != nil}.Inspect(slot).Run(w.primary, func(original store.Reply) {
		w.original = kept(original)
		w.step(w.primary.failureOf(original), w.run)
	})
}

func kept(reply store.Reply) store.Reply {
	reply.Value = bytes.Clone(reply.Value)
	return reply
}

func (s *server) failureOf(reply store.Reply) *pool.Error {
	if reply.Err == nil {
		return nil
	}
	return s.blame(reply.Err)
}

func (w *write) run() {
	if w.failure == nil && !w.primary.trusted() {
		w.failure = w.primary.untrusted()
	}
	if w.failure != nil {
		w.fail(pool.Unavailable, "was not sent")
		return
	}
	if w.original.Outcome == store.Pending {
		store.Replicas{}.Release(store.Slot{Key: w.key}, w.original.Token).Run(w.primary, nil)
	}
	op := *w.op
	if wire := memcache.MapToken(op.Parsed(), w.primaryToken); wire != nil {
		op.Wire = wire
	}
	w.primary.traffic.writeBytes += uint64(len(op.Wire))
	w.primary.Forward(&op, func(result stage.Result) {
		if w.result = result; op.Command.Is(protocol.ShowsTokens) {
			w.result.Reply = memcache.AppendMappedTokens(nil, result.Reply, w.primary.clientToken)
		} else {
			w.result.Reply = bytes.Clone(result.Reply)
		}
	})
	w.primary.readSource(w.key, w.replicate)
}

// primaryToken turns a client's token into the primary's. One from a follower stands
// for the primary's if the follower still has that version, and the primary its value.
func (w *write) primaryToken(token uint64) uint64 {
	if f := w.issuer; f != nil && f.claim.Outcome == store.Found && w.original.Outcome == store.Found {
		w.diverged = f.claim.Flags != w.original.Flags || !bytes.Equal(f.claim.Value, w.original.Value)
		if !w.diverged && f.trusted() && uint64(f.claim.Token) == f.ownToken(token) {
			return uint64(w.original.Token)
		}
	}
	return w.primary.ownToken(token)
}

// replicate has the primary's reply, and what it held just after.
func (w *write) replicate(source store.Reply) {
	if source.Err != nil {
		w.failure = w.primary.blame(source.Err)
		w.fail(pool.Disconnected, "may have taken effect")
		return
	}
	// A follower's token must outlive a write that changed nothing, or failed attempts
	// at a cas would keep each other from ever succeeding.
	unchanged := w.result.Err == nil && source.Outcome == store.Found && !memcache.Changed(w.op.Parsed(), w.result.Reply)
	w.pending = len(w.followers) + 1
	for i := range w.followers {
		switch f := &w.followers[i]; {
		case unchanged && f.claim.Outcome == store.Found && (f != w.issuer || !w.diverged):
			w.step(nil, w.answer)
		case f.claim.Outcome == store.Absent || f.claimedOn != f.Connection():
			f.nextRound()
		default:
			f.newFill(w.key, store.Found, func(put func(store.Reply)) { put(source) }, f.filled).Resume(f.claim)
		}
	}
	w.step(nil, w.answer)
}

func (f *follower) filled(reply store.Reply) {
	w := f.write
	switch {
	case reply.Outcome == store.Refused && !f.cannotHold:
		f.cannotHold, f.round = true, 0 // only a round that another fill won proves anything
		f.nextRound()
	case reply.Outcome == store.Conflict, reply.Outcome == store.Absent && f.round < freshRound:
		f.nextRound()
	default:
		w.step(f.failureOf(reply), w.answer)
	}
}

func (f *follower) nextRound() {
	w, over := f.write, store.Found
	if f.round++; f.round > maxRounds {
		w.step(f.blame(errVanishing), w.answer)
		return
	} else if f.round >= freshRound {
		over = store.Pending
	}
	f.await(func(failure *pool.Error) {
		if failure != nil {
			w.step(failure, w.answer)
			return
		}
		f.newFill(w.key, over, f.readAgain, f.filled).Start()
	})
}

func (f *follower) readAgain(put func(store.Reply)) {
	if f.cannotHold {
		put(store.Reply{Outcome: store.Absent})
		return
	}
	w := f.write
	w.primary.readSource(w.key, func(source store.Reply) {
		w.failure = cmp.Or(w.failure, w.primary.failureOf(source))
		put(source)
	})
}

func (w *write) answer() {
	if w.failure != nil {
		w.result = failed(pool.Disconnected, "may have taken effect", w.failure)
	}
	w.done(w.result)
}

// fail ends a write that has made no swap.
func (w *write) fail(kind pool.Failure, outcome string) {
	for i := range w.followers {
		if f := &w.followers[i]; f.claim.Outcome == store.Pending && f.claimedOn == f.Connection() {
			store.Replicas{}.Release(store.Slot{Key: w.key}, f.claim.Token).Run(f, f.noteFill)
		}
	}
	w.done(failed(kind, outcome, w.failure))
}

func failed(kind pool.Failure, outcome string, cause *pool.Error) stage.Result {
	what, _, _ := strings.Cut(cause.Message, ";") // the rest is about one step, not the write
	return stage.Result{Err: &pool.Error{Failure: kind, Message: fmt.Sprintf("the write %s: it cannot reach every replica (%s)", outcome, what)}}
}
