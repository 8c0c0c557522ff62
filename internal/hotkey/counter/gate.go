package counter

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A command that needs a whole counter must never meet a head: a set would leave its parts
// open, to take increments that nobody reads. Two keys beside the counter keep the two apart.
//
//	the command: enter the gate ─▶ wait until there is no lock ─▶ fold ─▶ run ─▶ leave
//	a split:     take the lock ─▶ give up unless the gate is empty ─▶ split ─▶ unlock
//
// Each writes its own key before it reads the other's, so at least one sees the other. Both
// keys expire in case their proxy has died, so nothing is sent late in their life.

const lockPoll = 2 * time.Millisecond

var errBusy = &pool.Error{Failure: pool.Unavailable, Message: "the counter could not be made whole in time; the request was not sent"}

// gateLife leaves twice the timeout after gateUse, and allows for memcached's whole seconds.
func (s *splitter) gateLife() time.Duration { return s.gateUse() + 2*s.pool.Timeout + 2*time.Second }
func (s *splitter) gateUse() time.Duration  { return s.pool.Timeout + time.Second }

func (s *splitter) gateOf(key []byte) []byte {
	return s.pool.AppendStoredName(nil, key, protocol.CounterGate)
}

func (s *splitter) lockOf(key []byte) []byte {
	return s.pool.AppendStoredName(nil, key, protocol.CounterLock)
}

// A passage is a request's way through the gates of all its keys.
type passage struct {
	*request
	began   time.Duration
	entered [][]byte
	left    int
	failure *store.Reply // the first
}

// runWhole runs the client's request, as it is, on ordinary values.
func (r *request) runWhole() {
	keys := slices.DeleteFunc(slices.Clone(r.op.Keys), func(key []byte) bool { return !r.pool.Counters.Covers(key) })
	slices.SortFunc(keys, bytes.Compare)
	keys = slices.CompactFunc(keys, bytes.Equal)
	p := &passage{request: r, began: r.env.Now(), left: len(keys)}
	for _, key := range keys {
		r.pace.forget(key)
		gate := r.gateOf(key)
		r.counters.Enter(gate, r.gateLife()).Run(r, func(reply store.Reply) {
			if reply.Err != nil {
				p.ready(kept(reply))
				return
			}
			p.entered = append(p.entered, gate)
			p.awaitLock(key)
		})
	}
}

func (p *passage) isLate() bool { return p.env.Now()-p.began >= p.gateUse() }

func (p *passage) awaitLock(key []byte) {
	p.counters.Read(p.lockOf(key)).Run(p, func(lock store.Reply) {
		switch {
		case lock.Err != nil:
			p.ready(kept(lock))
		case lock.Outcome == store.Absent:
			p.makeWhole(key)
		case p.isLate():
			p.ready(nil)
		default:
			p.env.After(lockPoll, func() { p.awaitLock(key) })
		}
	})
}

func (p *passage) makeWhole(key []byte) {
	p.counters.Inspect(key).Run(p, func(reply store.Reply) {
		switch h := parseHead(reply.Value); {
		case reply.Err != nil:
			p.ready(kept(reply))
		case h == nil || p.isLate():
			p.ready(nil)
		default:
			p.fold(key, h, func(failure *store.Reply) {
				if failure != nil {
					p.ready(failure)
				} else {
					p.makeWhole(key)
				}
			})
		}
	})
}

// ready hears of each key, and sends the request after the last, unless it is late.
func (p *passage) ready(failure *store.Reply) {
	if p.left--; p.failure == nil {
		p.failure = failure
	}
	switch {
	case p.left > 0:
	case p.failure != nil:
		p.leave()
		p.done(resultOf(p.failure))
	case p.isLate():
		p.leave()
		p.done(stage.Result{Err: errBusy})
	default:
		p.next.Handle(p.op, func(result stage.Result) {
			if result.Err == nil || !result.Err.MayHaveRun() { // or it may yet run
				defer p.leave()
			}
			p.done(result)
		})
	}
}

// leave does not touch a gate that may have expired, and now be another's.
func (p *passage) leave() {
	if p.env.Now()-p.began < p.gateUse()+p.pool.Timeout {
		for _, gate := range p.entered {
			p.counters.Leave(gate).Run(p, nil)
		}
	}
}
