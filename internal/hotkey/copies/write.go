package copies

import (
	"bytes"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// reviewInterval is how often the writes that wait for copies are looked at.
	reviewInterval = 5 * time.Millisecond
	// patience is how long a copy's server may be silent before the leader is told,
	// unless that is over a quarter of the timeout.
	patience = 150 * time.Millisecond
	// A copy that is stuck is tried again after pauses that double between these bounds.
	minRetryPause = 25 * time.Millisecond
	maxRetryPause = time.Second
)

// write is one attempt to change keys that have copies.
//
//	at the owner ─▶ a clearing for every copy ─▶ answer
//
// Copies are cleared whatever the owner said, since a command that failed or
// timed out may have changed something all the same.
type write struct {
	*spreader
	keys     []*hotKey
	done     stage.Done
	result   stage.Result
	deadline time.Duration
	left     int  // clearings
	trial    bool // nothing was sent to the owner
}

func (s *spreader) write(op *stage.Op, done stage.Done) {
	keys := s.Written(op)
	if len(keys) == 0 {
		s.next.Handle(op, done)
		return
	}
	w := &write{spreader: s, keys: keys, done: done}
	// A script is not held back: its client's later requests for the other keys that
	// it does not name would pass it.
	if !slices.ContainsFunc(keys, (*hotKey).failsWrites) || op.Command.Is(protocol.Script) {
		s.next.Handle(op, w.heardOwner)
		return
	}
	// A write that is likely to fail had better not take effect, so it has a trial first.
	trial := &write{spreader: s, keys: keys, trial: true, done: func(result stage.Result) {
		if result.Err != nil {
			done(result)
		} else {
			s.next.Handle(op, w.heardOwner)
		}
	}}
	trial.heardOwner(stage.Result{})
}

func (k *hotKey) failsWrites() bool {
	return slices.ContainsFunc(k.copies, func(c *replica) bool { return c.tombstoned && !c.over })
}

func (w *write) heardOwner(result stage.Result) {
	now := w.env.Now()
	w.result, w.deadline = result, now+w.pool.Timeout
	w.result.Reply = bytes.Clone(result.Reply)
	for _, key := range w.keys {
		key.mix.add(0, 1)
		for _, at := range key.copies {
			c := &clearing{write: w, key: key, copy: at, due: now + min(patience, w.pool.Timeout/4)}
			w.left++
			w.clearings = append(w.clearings, c)
			c.send()
		}
	}
	if w.left == 0 {
		w.done(w.result)
	}
	w.watch()
}

// watch keeps one timer for all the stage's clearings, nearly all of which are
// over before it fires.
func (s *spreader) watch() {
	if s.watching || len(s.clearings) == 0 {
		return
	}
	s.watching = true
	s.env.After(reviewInterval, func() {
		for _, c := range s.clearings { // an answer may start other writes, which only append
			c.review()
		}
		s.watching, s.clearings = false, slices.DeleteFunc(s.clearings, func(c *clearing) bool { return c.ended })
		s.watch()
	})
}

// A clearing makes sure that nobody reads from one copy what it held before a write.
// It succeeds once the copy is deleted, has left the plan, or has long had a tombstone.
type clearing struct {
	write *write
	key   *hotKey
	copy  *replica

	due     time.Duration // for the next step
	pause   time.Duration
	late    bool // a review has found the first try overdue
	stuck   bool
	sending bool   // a delete is in flight
	asking  bool   // a question about the tombstone is
	failure string // of the last delete
	ended   bool
}

func (c *clearing) send() {
	c.sending = true
	c.copy.host.Send(stage.Client{}, c.copy.clear.Wire, c.copy.clear.Shape, c.heardCopy)
}

func (c *clearing) heardCopy(result stage.Result) {
	c.sending = false
	c.key.counters.invalidations++
	switch {
	case c.ended:
	case result.Err != nil:
		c.failure = result.Err.Message
		c.stick()
	case result.Failed:
		at := c.copy.host.place
		c.failure = fmt.Sprintf("server %q said %.80q", at.Pool.Servers[at.Server].Name, bytes.TrimSpace(result.Reply))
		c.stick()
	default:
		c.end()
	}
}

func (c *clearing) stick() {
	if !c.stuck {
		c.stuck, c.due = true, c.key.env.Now()
		c.key.counters.failedInvalidations++
		c.key.giveUpOn(c.copy)
	}
}

// giveUpOn asks the leader to end a copy, and keeps reads off its server meanwhile.
func (s *holder) giveUpOn(c *replica) {
	c.host.avoid(s.env.Now() + failurePause)
	if !c.stuck && !c.over {
		c.stuck = true
		s.tracker.noteStuck(c.promotion, c.host.place)
	}
}

func (c *clearing) review() {
	switch now := c.key.env.Now(); {
	case c.ended:
	case c.copy.over:
		c.end()
	case c.failure != "" && now >= c.write.deadline:
		c.fail()
	case now < c.due && (c.stuck || !c.copy.stuck):
	case !c.stuck && !c.late: // the proxy itself may have been paused, with the reply at hand
		c.late = true
	default:
		c.stick()
		c.pause = min(max(2*c.pause, minRetryPause), maxRetryPause)
		c.due = now + c.pause
		c.retry()
	}
}

func (c *clearing) retry() {
	if !c.sending {
		c.send()
	}
	if !c.asking {
		c.asking = c.key.askIfEmpty(c.copy, func(empty bool) {
			if c.asking = false; empty && !c.ended {
				c.end()
			}
		})
	}
}

// fail ends a clearing that the fleet did not come to the aid of. The tombstone lets
// later writes do without that.
func (c *clearing) fail() {
	c.key.putTombstone(c.copy)
	if w := c.write; w.result.Err == nil {
		kind, outcome := pool.Timeout, "may have taken effect"
		if w.trial {
			kind, outcome = pool.Unavailable, "was not sent"
		}
		message := fmt.Sprintf("the request %s: a copy of a hot key could be neither cleared nor retired (%s)", outcome, c.failure)
		w.result = stage.Result{Err: &pool.Error{Failure: kind, Message: message}}
	}
	c.end()
}

func (c *clearing) end() {
	c.ended = true
	w := c.write
	if w.left--; w.left == 0 {
		w.done(w.result)
	}
}
