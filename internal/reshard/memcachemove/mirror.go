package memcachemove

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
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
	w := &write{mirror: m, op: op, done: done}
	for _, to := range m.moves.Recipients(op.Home, op.Keys[0]) {
		u := &update{write: w, to: to, copy: m.moves.Server(to)}
		if w.updates = append(w.updates, u); !u.copy.Available() {
			w.noteFailure(bulk.Blame(to, errOutOfReach))
			u.fail(pool.Unavailable, "which is out of reach; the request was not sent")
			return
		}
	}
	m.next.Handle(op, w.heardOwner)
}

// write is one attempt to change a moving key.
//
//	at the old owner ─▶ a fill of each copy ─▶ answer
//	                    ▲──┘ another came first
//
// The copies are filled whatever the owner said, since a command that failed or timed
// out may have changed something all the same.
type write struct {
	*mirror
	op      *stage.Op
	done    stage.Done // nil once the client is answered
	result  stage.Result
	updates []*update // one, unless a pool is replicated
	updated int
}

// An update brings a write to one copy.
type update struct {
	*write
	to    routing.Place
	copy  stage.Server
	round int
}

func (w *write) heardOwner(result stage.Result) {
	w.result = result
	w.result.Reply = bytes.Clone(result.Reply)
	if result.Err != nil || len(w.updates) == 0 {
		w.answer()
	}
	if result.Err == nil || result.Err.MayHaveRun() {
		for _, u := range w.updates {
			u.nextRound()
		}
	}
}

func (u *update) nextRound() {
	switch u.round++; {
	case u.round > maxRounds:
		u.giveUp(errVanishing)
	case !u.creates:
		u.fill(store.Items{})
	default:
		// A server that was paused gives an old time, and its placeholders are dead on arrival.
		u.clockOf(u.to).read(u.round%4 == 0, func(now int64, err error) {
			if err != nil {
				u.giveUp(err)
				return
			}
			u.fill(store.ItemsAt(now))
		})
	}
}

// The first round's version may be older than the write. The second's is newer, but
// may have been read before it. Any value that follows was read after it.
const freshRound = 3

func (u *update) fill(items store.Items) {
	key := u.op.Keys[0]
	fill := &store.Fill{Target: u.copy, Layout: items, Slot: store.Slot{Key: key}, Over: store.Found, Done: u.heardFill}
	if u.round >= freshRound {
		fill.Over = store.Pending
	}
	fill.Read = func(put func(store.Reply)) {
		items.Get(key).Run(store.Chain{Env: u.env, Next: u.next, Op: u.op}, func(item store.Reply) {
			if item.Err != nil {
				u.fail(pool.Disconnected, "and could not be read for it; the request may have taken effect")
			}
			put(item)
		})
	}
	fill.Start()
}

func (u *update) heardFill(reply store.Reply) {
	switch {
	case reply.Err != nil:
		u.giveUp(reply.Err)
	case reply.Outcome == store.Conflict:
		u.nextRound()
	default:
		if u.updated++; u.updated == len(u.updates) {
			u.answer()
		}
	}
}

func (u *update) giveUp(cause error) {
	if silence, ok := errors.AsType[*pool.Error](cause); ok {
		cause = fmt.Errorf("it did not answer (%s)", silence.Failure)
	}
	u.noteFailure(bulk.Blame(u.to, cause))
	u.fail(pool.Disconnected, fmt.Sprintf("but %v; the request may have taken effect", cause))
}

func (u *update) fail(kind pool.Failure, what string) {
	message := fmt.Sprintf("the key is moving to server %q, %s", bulk.Name(u.to), what)
	u.result = stage.Result{Err: &pool.Error{Failure: kind, Message: message}}
	u.answer()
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
		store.ReadStats().Run(c.server, c.heard)
	}
}

func (c *clock) heard(reply store.Reply) {
	now, err := store.ParseStats(reply.Value).Time()
	if err = cmp.Or(reply.Err, err); err == nil {
		c.reading, c.until = now, c.env.Now()+readingLife
	}
	waiting := c.waiting
	c.waiting = nil
	for _, then := range waiting {
		then(now, err)
	}
}
