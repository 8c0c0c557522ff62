package proxy

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// patienceShare is the part of its pool's timeout that an impatient step waits.
const patienceShare = 16

// timeoutFor is short for a replica that is leaving service. Writes are held until all
// that was sent to it has ended, and it may be hung.
func (r *routes) timeoutFor(table *routing.Pool, index int) time.Duration {
	if table.Replication != nil {
		if absence := r.view.Plan.Replication.Absence(table.ServerID(index)); absence != nil && absence.State == plan.Leaving {
			return table.Timeout / patienceShare
		}
	}
	return table.Timeout
}

// A waitList has one pool's impatient steps, the oldest first. One timer serves them
// all, since nearly all are answered long before it fires.
type waitList struct {
	first, last *step
	timer       netloop.Timer
}

// waiting is a step's place in a waitList.
type waiting struct {
	server     *serverRoute // nil while it has none
	prev, next *step
	due        time.Duration
}

func (s *serverRoute) limitWait(st *step) {
	l, loop := &s.pool.impatient, s.pool.routes.worker.loop
	st.waiting = waiting{server: s, prev: l.last, due: loop.Now() + s.pool.table.Timeout/patienceShare}
	if l.last == nil {
		l.first = st
	} else {
		l.last.next = st
	}
	if l.last = st; l.timer.Fire == nil {
		l.timer.Fire = s.pool.endOverdueWaits
	}
	loop.ScheduleBy(&l.timer, l.first.due)
}

func (st *step) stopWaiting() {
	l := &st.server.pool.impatient
	if st.prev == nil {
		l.first = st.next
	} else {
		st.prev.next = st.next
	}
	if st.next == nil {
		l.last = st.prev
	} else {
		st.next.prev = st.prev
	}
	st.waiting = waiting{}
}

// endOverdueWaits leaves the steps in flight, to drop their replies.
func (p *poolRoutes) endOverdueWaits() {
	l, loop := &p.impatient, p.routes.worker.loop
	for st := l.first; st != nil && st.due <= loop.Now(); st = l.first {
		done, name := st.done, p.table.Servers[st.server.index].Name
		st.stopWaiting()
		st.done = func(stage.Result) {}
		done(stage.Result{Err: &pool.Error{Failure: pool.Timeout, Message: fmt.Sprintf("server %q is slow to answer", name)}})
	}
	if l.first != nil {
		loop.ScheduleBy(&l.timer, l.first.due)
	}
}
