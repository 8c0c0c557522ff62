package stampede

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	maxWaiting = 16384
	// maxHandedOut bounds the bytes that one reply turns into for its waiters,
	// since those do not pass the accounts that pace a client's large replies.
	// The waiters past it read for themselves.
	maxHandedOut = 4 << 20

	minPause = time.Millisecond
	maxPause = 25 * time.Millisecond
)

func (g *guard) read(op *stage.Op, done stage.Done) {
	g.next.Handle(op, func(result stage.Result) {
		if store.IsMiss(op, result) {
			g.missed(op, result, done)
		} else {
			done(result)
		}
	})
}

func (g *guard) missed(op *stage.Op, miss stage.Result, done stage.Done) {
	if g.loop.waiting >= maxWaiting || g.hurried() {
		g.counters.misses[unguarded]++
		done(miss)
		return
	}
	g.wait(op, done, miss.Reply)
}

// write removes the records only once the write is over, so that whoever takes
// the next lease is sure to read what was written.
func (g *guard) write(op *stage.Op, done stage.Done) {
	g.next.Handle(op, func(result stage.Result) {
		if result.Err == nil && !result.Failed {
			for _, key := range op.Keys {
				g.record(op, key).remove()
			}
		}
		done(result)
	})
}

// Release ends a key's lease, for a stage in front that has refused the holder's write.
func (g *guard) Release(op *stage.Op, key []byte) {
	if g.Lease > 0 {
		g.record(op, key).remove()
	}
}

// A queue is one loop's identical reads of a missing key. It runs rounds until it
// is empty: try for the lease, read the key, answer those who need wait no more.
//
// Each round tries for the lease, because the key may have been set and deleted
// since the last. The winner reads too, because it may have been set just now.
type queue struct {
	*guard
	request stage.Request
	lease   record
	miss    stage.Result
	began   time.Duration
	waiters []waiter // less those that a read in flight is for
}

type waiter struct {
	op       *stage.Op
	done     stage.Done
	deadline time.Duration
}

func (g *guard) wait(op *stage.Op, done stage.Done, miss []byte) {
	now := g.env.Now()
	q := g.queues[op.Request()]
	if q == nil {
		q = &queue{guard: g, request: op.Request(), lease: g.record(op, op.Keys[0]), began: now}
		q.miss.Reply = bytes.Clone(miss)
		g.queues[q.request] = q
		q.startRound()
	}
	q.waiters = append(q.waiters, waiter{op, done, now + g.Lease})
	g.loop.waiting++
	g.counters.waiting++
}

func (q *queue) startRound() {
	q.lease.take(q.Lease, func(lease store.Reply, ends leaseEnd) {
		// Those who come after the read is sent must not have its reply.
		batch := q.waiters
		q.waiters = nil
		if lease.Err != nil {
			for _, w := range batch {
				q.answer(w, unguarded, q.miss)
			}
			q.endRound(nil, 0)
			return
		}
		// Judged before the read, so that it sees all that was set within the lease.
		sent, over := q.env.Now(), lease.Outcome == store.Found && ends.left(time.Now()) <= 0
		q.next.Handle(batch[0].op, func(result stage.Result) {
			if !store.IsMiss(batch[0].op, result) {
				if lease.Outcome == store.Stored {
					q.lease.remove()
				}
				q.share(batch, result)
				q.endRound(nil, 0)
				return
			}
			if lease.Outcome == store.Stored {
				q.loop.holders.add(grant{batch[0].op.Client.Account, q.lease.name, ends})
			}
			staying := batch[:0]
			for _, w := range batch {
				switch {
				case !over && q.loop.holders.has(grant{w.op.Client.Account, q.lease.name, ends}):
					q.answer(w, granted, q.miss)
				case over || sent >= w.deadline:
					q.answer(w, expired, q.miss)
				case q.hurried():
					q.answer(w, unguarded, q.miss)
				default:
					staying = append(staying, w)
				}
			}
			q.endRound(staying, ends)
		})
	})
}

// share hands out a reply that is not a miss.
func (q *queue) share(batch []waiter, result stage.Result) {
	for i, w := range batch {
		switch {
		case result.Err != nil && i == 0:
			q.answer(w, unguarded, q.miss)
		case result.Err != nil: // perhaps only the first one's client had no room
			q.leave(unguarded)
			q.next.Handle(w.op, w.done)
		case i*len(result.Reply) > maxHandedOut:
			q.leave(filled)
			q.next.Handle(w.op, w.done)
		default:
			q.answer(w, filled, result)
		}
	}
}

// endRound pauses for longer the longer the key has been missing. If all who are
// left came during this round, the next starts at once.
func (q *queue) endRound(staying []waiter, ends leaseEnd) {
	q.waiters = append(staying, q.waiters...)
	now := q.env.Now()
	switch {
	case len(q.waiters) == 0:
		delete(q.queues, q.request)
	case len(staying) == 0:
		q.began = now
		q.startRound()
	default:
		pause := min((now-q.began)/4, maxPause, staying[0].deadline-now, ends.left(time.Now()))
		q.env.After(max(pause, minPause), q.startRound)
	}
}

func (q *queue) answer(w waiter, o outcome, result stage.Result) {
	q.leave(o)
	w.done(result)
}

func (q *queue) leave(o outcome) {
	q.loop.waiting--
	q.counters.waiting--
	q.counters.misses[o]++
}

// isMultiGet reports whether op is an MGET of several keys that a lease covers.
func isMultiGet(op *stage.Op) bool {
	return op.Command.Is(protocol.Get) && op.Command.Shape == protocol.Items && len(op.Keys) > 1 && op.Client.Private == nil && op.Prelude == 0
}

// readMany waits for each missing key as a GET would. If any has been set by then
// it reads them all again, so the client always gets the reply to one MGET.
func (g *guard) readMany(op *stage.Op, done stage.Done) {
	g.next.Handle(op, func(first stage.Result) {
		misses := store.Misses(g.env, op, first)
		if len(misses) == 0 {
			done(first)
			return
		}
		first.Reply = bytes.Clone(first.Reply)
		pending, outdated := len(misses), false
		for _, miss := range misses {
			g.missed(miss.Op, miss.Result, func(result stage.Result) {
				outdated = outdated || !store.IsMiss(miss.Op, result)
				switch pending--; {
				case pending > 0:
				case outdated:
					g.next.Handle(op, done)
				default:
					done(first)
				}
			})
		}
	})
}
