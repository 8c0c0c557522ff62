package memcachemove

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

var (
	errOutOfReach = errors.New("it is out of reach")
	errVanishing  = errors.New("the key's copy keeps vanishing")
)

// mirror is the stage before the switch: it brings each write to the new owner
// before it is acknowledged.
type mirror struct {
	env         stage.Env
	moves       move.Map
	next        stage.Handler
	noteFailure func(cause error)
	creates     bool // false while some proxy may not yet be keeping copies fresh
	clocks      map[routing.Place]*clock
}

// Screen implements stage.Stage.
func (m *mirror) Screen(access *stage.Access) stage.Verdict {
	if access.Command.Is(protocol.Write | protocol.ShowsTokens) {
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
	if op.Command.Is(protocol.ShowsTokens) {
		done = markOf(path.From).onReplies(done)
	}
	if wire := memcache.MapToken(op.Parsed(), markOf(path.From).strip); wire != nil {
		op = m.env.Derive(op, wire)
	}
	if !op.Command.Is(protocol.Write) {
		m.next.Handle(op, done)
		return
	}
	w := &write{mirror: m, op: op, done: done, to: path.To, copy: m.moves.Server(path.To)}
	if !w.copy.Available() {
		w.noteFailure(move.Blame(w.to, errOutOfReach))
		w.fail(pool.Unavailable, "which is out of reach; the request was not sent")
		return
	}
	m.next.Handle(op, w.heardOwner)
}

// write is one attempt to change a moving key.
//
//	at the old owner ─▶ fill ─▶ answer
//	                    ▲──┘ another came first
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
	round  int
}

func (w *write) heardOwner(result stage.Result) {
	w.result = result
	w.result.Reply = bytes.Clone(result.Reply)
	if result.Err != nil {
		w.answer()
	}
	if result.Err == nil || result.Err.MayHaveRun() {
		w.nextRound()
	}
}

func (w *write) nextRound() {
	switch w.round++; {
	case w.round > maxRounds:
		w.giveUp(errVanishing)
	case !w.creates:
		w.fill(store.Items{})
	default:
		// A server that was paused gives an old time, and its placeholders are dead on arrival.
		w.clockOf(w.to).read(w.round%4 == 0, func(now int64, err error) {
			if err != nil {
				w.giveUp(err)
				return
			}
			w.fill(store.Items{Deadline: now + placeholderTicks})
		})
	}
}

// The first round's version may be older than the write. The second's is newer, but
// may have been read before it. Any value that follows was read after it.
const freshRound = 3

func (w *write) fill(items store.Items) {
	key := w.op.Keys[0]
	fill := &store.Fill{Target: w.copy, Layout: items, Slot: store.Slot{Key: key}, Over: store.Found, Done: w.heardFill}
	if w.round >= freshRound {
		fill.Over = store.Pending
	}
	fill.Read = func(put func(store.Reply)) {
		items.Get(key).Run(store.Chain{Env: w.env, Next: w.next, Op: w.op}, func(item store.Reply) {
			if item.Err != nil {
				w.fail(pool.Disconnected, "and could not be read for it; the request may have taken effect")
			}
			put(item)
		})
	}
	fill.Start()
}

func (w *write) heardFill(reply store.Reply) {
	switch {
	case reply.Err != nil:
		w.giveUp(reply.Err)
	case reply.Outcome == store.Conflict:
		w.nextRound()
	default:
		w.answer()
	}
}

func (w *write) giveUp(cause error) {
	if silence, ok := errors.AsType[*pool.Error](cause); ok {
		cause = fmt.Errorf("it did not answer (%s)", silence.Failure)
	}
	w.noteFailure(move.Blame(w.to, cause))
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

// readingLife is how long one reading is used. An old one only shortens the life of
// a placeholder.
const readingLife = 500 * time.Millisecond

// A clock is one loop's last reading of a server's time.
type clock struct {
	env    stage.Env
	server stage.Server

	reading int64
	until   time.Duration
	waiting []func(now int64, err error) // one for each write in flight, at most
}

func (m *mirror) clockOf(place routing.Place) *clock {
	if m.clocks[place] == nil {
		m.clocks[place] = &clock{env: m.env, server: m.moves.Server(place)}
	}
	return m.clocks[place]
}

func (c *clock) read(anew bool, then func(now int64, err error)) {
	if !anew && c.env.Now() < c.until {
		then(c.reading, nil)
		return
	}
	if c.waiting = append(c.waiting, then); len(c.waiting) == 1 {
		c.server.Send(stage.Client{}, statsRequest(""), protocol.Statistics, c.heard)
	}
}

func (c *clock) heard(result stage.Result) {
	s := stats{}
	for line := range bytes.Lines(result.Reply) {
		s.add(line)
	}
	now, err := s.time()
	if result.Err != nil {
		err = result.Err
	}
	if err == nil {
		c.reading, c.until = now, c.env.Now()+readingLife
	}
	waiting := c.waiting
	c.waiting = nil
	for _, then := range waiting {
		then(now, err)
	}
}
