package fence

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A record is where a key's ledger is kept.
type record struct {
	*fence
	server  store.Sender
	name    string
	host    *host // nil on a stand-in
	cell    uint8
	version uint64 // a hash of that of the key's namespace
	// lost is until when loads may be under way that were noted on another server.
	lost instant
}

// An edit changes a ledger. It may be applied several times, to newer ledgers, and only
// the last counts.
type edit struct {
	apply func(l *ledger, now instant)
	done  func(*pool.Error)
	// sets is for an edit that must know whether a flush has erased the record.
	sets bool
}

// A line has one loop's edits of a record. They go together, so that a loop competes
// with other loops only.
type line struct {
	record
	waiting []edit
}

// edit applies a change atomically, to the ledger as it is at some time after the call.
// It never calls done before it returns.
func (r record) edit(e edit) {
	if q := r.lines[r.name]; q != nil {
		q.waiting = append(q.waiting, e)
		return
	}
	q := &line{record: r}
	r.lines[r.name] = q
	q.try([]edit{e}, r.env.Now()+r.pool.Timeout)
}

var errContended = errors.New("too many proxies are changing it at once")

func (q *line) try(edits []edit, deadline time.Duration) {
	q.fetch(slices.ContainsFunc(edits, func(e edit) bool { return e.sets }), func(old store.Reply, flushed instant) {
		if old.Err != nil {
			q.finish(edits, failure(old))
			return
		}
		now := q.now()
		l := q.read(old, flushed, now)
		before := l.encode()
		for _, e := range edits {
			e.apply(&l, now)
		}
		after := l.encode()
		if bytes.Equal(before, after) {
			q.finish(edits, nil)
			return
		}
		q.dialect.PutIf([]byte(q.name), old.Item, after, q.keepUntil(l.life(), now)).Run(q.server, func(put store.Reply) {
			switch {
			case put.Outcome != store.Conflict:
				q.finish(edits, failure(put))
			case q.env.Now() >= deadline:
				q.finish(edits, failure(store.Reply{Err: errContended}))
			default:
				edits, q.waiting = append(edits, q.waiting...), nil
				q.try(edits, deadline)
			}
		})
	})
}

// fetch reads the record and then, in the same round trip, any word of a flush.
func (r record) fetch(withFlush bool, then func(stored store.Reply, flushed instant)) {
	var stored store.Reply
	var flushed instant
	var failed *store.Reply
	pending := 1
	if withFlush = withFlush && r.host != nil; withFlush {
		pending++
	}
	step := func(reply store.Reply) {
		if reply.Err != nil {
			failed = &reply
		}
		if pending--; pending == 0 {
			then(*cmp.Or(failed, &stored), flushed)
		}
	}
	r.dialect.Fetch([]byte(r.name)).Run(r.server, func(reply store.Reply) {
		stored = reply
		stored.Value = bytes.Clone(reply.Value)
		step(reply)
	})
	if withFlush {
		r.dialect.Fetch(r.host.flushed).Run(r.server, func(reply store.Reply) {
			flushed = flushedUntil(reply.Value, r.cell)
			step(reply)
		})
	}
}

func (r record) read(stored store.Reply, flushed, now instant) ledger {
	l, readable := decode(stored.Value)
	l.expire(now)
	if stored.Outcome == store.Found && !readable { // a later release wrote it
		l.lose(now.add(r.length))
	}
	if now < r.lost {
		l.lose(r.lost)
	}
	if now < flushed {
		l.doubt(flushed)
	}
	return l
}

// keepUntil returns a TTL. memcached's is rounded down, and its clock may be about to tick.
func (f *fence) keepUntil(end, now instant) time.Duration {
	return time.Duration(max(end-now, 1))*time.Millisecond + f.slack
}

func (q *line) finish(edits []edit, err *pool.Error) {
	if next := q.waiting; len(next) == 0 {
		delete(q.lines, q.name)
	} else if q.waiting = nil; err != nil && err.Failure == pool.Timeout { // they have waited long enough
		delete(q.lines, q.name)
		edits = append(edits, next...)
	} else {
		q.try(next, q.env.Now()+q.pool.Timeout)
	}
	for _, e := range edits {
		e.done(err)
	}
}

// failure returns nil for a reply that is none.
func failure(reply store.Reply) *pool.Error {
	if reply.Err == nil {
		return nil
	}
	if silence, ok := errors.AsType[*pool.Error](reply.Err); ok {
		return silence
	}
	return &pool.Error{Failure: pool.Unavailable, Message: fmt.Sprintf("the key's server cannot keep its record for stampede.fence: %v", reply.Err)}
}
