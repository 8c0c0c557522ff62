package proxy

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A worker keeps so many returned connections to one server, for so long. Each
// takes a client's place under the limit.
const (
	maxIdlePrivate  = 16
	idlePrivateLife = 5 * time.Second
)

type idleBackend struct {
	*pool.Backend
	expires time.Duration
}

var errNoPrivate = &pool.Error{Failure: pool.Overloaded, Message: "too many connections are open (limits.max_clients)"}

// Borrow implements command.Lender. A private connection takes a descriptor,
// so it counts against the limit on clients.
func (s *session) Borrow(at routing.Place, resp3 bool) (*pool.Backend, *pool.Error) {
	w, p, target := s.worker, s.worker.proxy, pool.TargetAt(at)
	shared := w.backends[target]
	if shared == nil { // of the table that a reshard leads to or from
		shared = w.backendFor(target, at.Pool.Timeout)
	}
	target.RESP3 = resp3
	if idle := slices.DeleteFunc(w.idlePrivate[target], idleBackend.Closed); len(idle) > 0 {
		backend := idle[len(idle)-1].Backend
		w.idlePrivate[target] = idle[:len(idle)-1]
		backend.Timeout = at.Pool.Timeout
		backend.ChangeHands()
		return backend, nil
	}
	delete(w.idlePrivate, target)
	if p.clients.Load()+p.private.Load() >= p.maxClients.Load() {
		return nil, errNoPrivate
	}
	p.private.Add(1)
	return shared.Private(resp3, func() { p.private.Add(-1) }), nil
}

// Return implements command.Lender.
func (s *session) Return(backend *pool.Backend) {
	w, target := s.worker, backend.Target()
	backend.Listen(nil)
	if backend.Closed() || len(w.idlePrivate[target]) >= maxIdlePrivate || !w.connectsTo(target) {
		backend.Close()
		return
	}
	backend.Timeout = s.newestHome().table.Timeout
	expires := w.loop.Now() + idlePrivateLife
	w.idlePrivate[target] = append(w.idlePrivate[target], idleBackend{backend, expires})
	w.loop.ScheduleBy(&w.idleExpiry, expires)
}

func (w *worker) connectsTo(target pool.Target) bool {
	target.RESP3 = false
	return w.backends[target] != nil
}

// closeIdlePrivate closes the idle connections that have expired, or whose server
// is no longer in use.
func (w *worker) closeIdlePrivate() {
	for target, idle := range w.idlePrivate {
		for len(idle) > 0 && (idle[0].expires <= w.loop.Now() || !w.connectsTo(target)) {
			idle[0].Close()
			idle = slices.Delete(idle, 0, 1)
		}
		if w.idlePrivate[target] = idle; len(idle) == 0 {
			delete(w.idlePrivate, target)
		} else {
			w.loop.ScheduleBy(&w.idleExpiry, idle[0].expires)
		}
	}
}
