package proxy

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxIdlePrivate is how many returned connections a worker keeps to one server.
const maxIdlePrivate = 16

var errNoPrivate = &pool.Error{Failure: pool.Overloaded, Message: "too many connections are open (limits.max_clients)"}

// Borrow implements commands.Session. A private connection takes a descriptor,
// so it counts against the limit on clients.
func (s *session) Borrow(table *routing.Pool, index int, resp3 bool) (*pool.Backend, *pool.Error) {
	w, p := s.worker, s.worker.proxy
	target := pool.TargetOf(table, index)
	shared := w.backends[target]
	if shared == nil { // of the table that a reshard leads to or from
		shared = w.backendFor(target, table.Timeout)
	}
	target.RESP3 = resp3
	if idle := slices.DeleteFunc(w.idlePrivate[target], (*pool.Backend).Closed); len(idle) > 0 {
		backend := idle[len(idle)-1]
		w.idlePrivate[target] = idle[:len(idle)-1]
		backend.Timeout = table.Timeout
		return backend, nil
	}
	delete(w.idlePrivate, target)
	if p.clients.Load()+p.private.Load() >= p.maxClients.Load() {
		return nil, errNoPrivate
	}
	p.private.Add(1)
	return shared.Private(resp3, func() { p.private.Add(-1) }), nil
}

// Return implements commands.Session.
func (s *session) Return(backend *pool.Backend) {
	w, target := s.worker, backend.Target()
	backend.Listen(nil)
	if backend.Closed() || len(w.idlePrivate[target]) >= maxIdlePrivate || !w.connectsTo(target) {
		backend.Close()
		return
	}
	backend.Timeout = s.Home().Timeout
	w.idlePrivate[target] = append(w.idlePrivate[target], backend)
}

func (w *worker) connectsTo(target pool.Target) bool {
	target.RESP3 = false
	return w.backends[target] != nil
}

// closeIdlePrivate closes the idle connections to servers no longer in use.
func (w *worker) closeIdlePrivate() {
	for target, idle := range w.idlePrivate {
		if !w.connectsTo(target) {
			delete(w.idlePrivate, target)
			for _, backend := range idle {
				backend.Close()
			}
		}
	}
}
