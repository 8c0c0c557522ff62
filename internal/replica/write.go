package replica

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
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
	// After so many claims in a row have found their key, the next puts no placeholder
	// unless it must. That saves a command, and costs a round trip for a new key.
	rewriteStreak = 16
	// A loop keeps so many writes for reuse, each with a reply of up to this size.
	maxSpareWrites, maxSpareReply = 2048, 256
)

var errVanishing = errors.New("the key keeps vanishing from it")

// A write takes three round trips:
//
//	claim each follower ─▶ run on the primary, and read it back ─▶ swap on each follower
//
// So a follower that is down fails the write before it has changed anything, and
// followers get what the primary made of the command, whatever that was. A set that
// is stored needs no reading back: it is as if that had come right behind it.
type write struct {
	attempt
	// The rest outlasts a write, so that the next allocates nothing.
	followers []*follower
	reply     []byte
	onChecked func(*pool.Error)
	onResult  stage.Done
}

type attempt struct {
	*group
	op      *stage.Op
	key     []byte
	done    stage.Done
	primary *server
	pending int // steps of the present stage

	// issuer is the follower that gave out the op's token, if one did.
	issuer   *follower
	original store.Reply // on the primary, if it was looked at first
	diverged bool        // the issuer's value is not the primary's

	// source is what the primary held just after the op. If foreseen, it was taken from the op.
	source   store.Reply
	foreseen bool

	result  stage.Result
	failure *pool.Error
}

type follower struct {
	*server
	claim      store.Reply
	claimedOn  uint64 // the connection
	round      int
	cannotHold bool // it refused the value, so it must only lose its old one
	hopeful    bool // its first claim puts no placeholder
	swapping   bool // its first round has reached the last step

	write  *write
	runner *store.Runner // of its first round
}

func (g *group) write(op *stage.Op, holders []int, primary *server, done stage.Done) {
	if refusal := refusalOf(op); refusal != "" {
		done(stage.Result{Reply: store.For(protocol.Memcached).AppendError(nil, protocol.ClientError, refusal), Failed: true})
		return
	}
	w := g.newWrite()
	w.group, w.op, w.key, w.done, w.primary = g, op, op.Keys[0], done, primary
	var issuer *server
	if token := memcache.Token(op.Parsed()); token != 0 {
		issuer = g.tagged[tagOf(token)]
	}
	for _, i := range holders {
		if s := g.servers[i]; s != primary && s.state.Written() {
			if f := w.addFollower(s); s == issuer && s.state == plan.InService {
				w.issuer = f
			}
		}
	}
	w.pending = len(w.followers) + 1
	for _, f := range w.followers {
		f.await(w.onChecked)
	}
	primary.await(w.onChecked)
}

func (g *group) newWrite() (w *write) {
	if last := len(g.spareWrites) - 1; last >= 0 {
		w, g.spareWrites = g.spareWrites[last], g.spareWrites[:last]
		return w
	}
	w = &write{}
	w.onChecked, w.onResult = func(failure *pool.Error) { w.step(failure, w.claim) }, w.heard
	return w
}

func (w *write) addFollower(s *server) *follower {
	n := len(w.followers)
	if w.followers = slices.Grow(w.followers, 1)[:n+1]; w.followers[n] == nil {
		f := &follower{write: w}
		w.followers[n], f.runner = f, store.NewRunner(f.heard)
	}
	w.followers[n].server = s
	return w.followers[n]
}

// finish is the last use of a write: each of its steps has ended.
func (w *write) finish(result stage.Result) {
	w.done(result)
	state := w.poolState
	if len(state.spareWrites) < maxSpareWrites && cap(w.reply) <= maxSpareReply {
		for _, f := range w.followers {
			*f = follower{write: w, runner: f.runner}
		}
		w.attempt, w.followers = attempt{}, w.followers[:0]
		state.spareWrites = append(state.spareWrites, w)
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
	w.pending = len(w.followers) + 1
	for _, f := range w.followers {
		f.hopeful = w.rewrites >= rewriteStreak
		f.sendClaim()
	}
	// A server that was a follower a moment ago may have a placeholder.
	if w.issuer == nil && w.env.Now()-w.changedAt > plan.PlaceholderLife {
		w.step(nil, w.run)
		return
	}
	store.Replicas{WithValue: w.issuer != nil}.Inspect(store.Slot{Key: w.key}).Run(w.primary, func(original store.Reply) {
		w.original = kept(original)
		w.step(w.primary.failureOf(original), w.run)
	})
}

func (f *follower) sendClaim() {
	layout := f.layout()
	layout.WithValue, layout.NoPlaceholder = f == f.write.issuer, f.hopeful
	f.runner.Run(layout.Claim(store.Slot{Key: f.write.key}), f.Server)
}

// heard takes the replies of the first round.
func (f *follower) heard(reply store.Reply) {
	w := f.write
	switch {
	case f.swapping:
		f.noteFill(reply)
		f.filled(reply)
	case f.hopeful && reply.Outcome == store.Absent:
		f.hopeful = false
		f.sendClaim()
	default:
		f.noteFill(reply)
		if w.rewrites++; reply.Outcome != store.Found {
			w.rewrites = 0
		}
		f.claim, f.claimedOn = kept(reply), f.Connection()
		w.step(f.failureOf(reply), w.run)
	}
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
	op := w.op
	if wire := memcache.MapToken(op.Parsed(), w.primaryToken); wire != nil {
		op = new(*op)
		op.Wire = wire
	}
	w.primary.traffic.writeBytes += uint64(len(op.Wire))
	w.pending = 1
	w.primary.Forward(op, w.onResult)
	if item, ok := memcache.WholeItem(w.op.Parsed()); ok {
		w.source, w.foreseen = store.Replicas{}.Written(&item), true
	} else {
		w.readBack()
	}
}

// heard takes the primary's reply.
func (w *write) heard(result stage.Result) {
	if w.op.Command.Is(protocol.ShowsTokens) {
		w.reply = memcache.AppendMappedTokens(w.reply[:0], result.Reply, w.primary.clientToken)
	} else {
		w.reply = append(w.reply[:0], result.Reply...)
	}
	w.result = stage.Result{Reply: w.reply, Failed: result.Failed, Err: result.Err}
	switch {
	case !w.foreseen:
	case result.Err != nil && result.Err.Failure != pool.TooLarge:
		w.source = w.primary.vouchFor(store.Reply{Outcome: store.Unanswered, Err: result.Err})
	case memcache.Stored(result.Reply):
		w.source = w.primary.vouchFor(w.source)
	default: // a refusal may have removed the old item, and a client that has left gets no reply
		w.readBack()
	}
	w.step(nil, w.replicate)
}

func (w *write) readBack() {
	w.pending++
	w.primary.readSource(w.key, func(source store.Reply) {
		if w.source = source; w.pending > 1 { // the op was not sent, and has yet to say so
			w.source = kept(source)
		}
		w.step(nil, w.replicate)
	})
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

func (w *write) replicate() {
	source := &w.source
	if source.Err != nil {
		w.failure = w.primary.blame(source.Err)
		w.fail(pool.Disconnected, "may have taken effect")
		return
	}
	// A follower's token must outlive a write that changed nothing, or failed attempts
	// at a cas would keep each other from ever succeeding.
	unchanged := w.result.Err == nil && source.Outcome == store.Found && !memcache.Changed(w.op.Parsed(), w.result.Reply)
	w.pending = len(w.followers) + 1
	for _, f := range w.followers {
		switch {
		case unchanged && f.claim.Outcome == store.Found && (f != w.issuer || !w.diverged):
			w.step(nil, w.answer)
		case f.claim.Outcome == store.Absent || f.claimedOn != f.Connection():
			f.nextRound()
		default:
			f.swap(source)
		}
	}
	w.step(nil, w.answer)
}

// swap is the last step of a store.Fill whose claim came before the op.
func (f *follower) swap(source *store.Reply) {
	f.swapping = true
	f.traffic.writeBytes += uint64(len(source.Value))
	if layout, slot := f.layout(), (store.Slot{Key: f.write.key}); source.Outcome == store.Found {
		f.runner.Run(layout.Swap(slot, f.claim.Token, source.Item), f.Server)
	} else {
		f.runner.Run(layout.Release(slot, f.claim.Token), f.Server)
	}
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
	w.finish(w.result)
}

// fail ends a write that has made no swap.
func (w *write) fail(kind pool.Failure, outcome string) {
	for _, f := range w.followers {
		if f.claim.Outcome == store.Pending && f.claimedOn == f.Connection() {
			store.Replicas{}.Release(store.Slot{Key: w.key}, f.claim.Token).Run(f.Server, f.noteFill)
		}
	}
	w.finish(failed(kind, outcome, w.failure))
}

func failed(kind pool.Failure, outcome string, cause *pool.Error) stage.Result {
	what, _, _ := strings.Cut(cause.Message, ";") // the rest is about one step, not the write
	return stage.Result{Err: &pool.Error{Failure: kind, Message: fmt.Sprintf("the write %s: it cannot reach every replica (%s)", outcome, what)}}
}
