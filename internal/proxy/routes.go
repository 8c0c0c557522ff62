package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// routes binds one plan to one worker's backends, and counts the requests
// admitted under it, which is what a barrier waits for.
type routes struct {
	pools    []*poolRoutes // as in the table
	byName   map[string]*poolRoutes
	inFlight int
	onAlone  func() // called once no older routes have requests in flight
}

type poolRoutes struct {
	table   *routing.Pool
	servers []serverRoute // as in the table
	stats   *poolCounters
}

type serverRoute struct {
	pool    *poolRoutes
	backend *pool.Backend
	part    *part // while a request is being split, its part for this server
}

// locate finds the server for a key sent to the pool home.
func (r *routes) locate(home *poolRoutes, key []byte) *serverRoute {
	if table := home.table.Route(key); table != home.table {
		home = r.pools[table.Index]
	}
	return &home.servers[home.table.Place(key)]
}

// apply switches to a new plan. Connections and counters carry over wherever
// the server or pool stays the same.
func (w *worker) apply(view *plan.View, drained func()) {
	next := &routes{byName: map[string]*poolRoutes{}, onAlone: drained}
	for _, table := range view.Table.Pools {
		bound := &poolRoutes{table: table, stats: &poolCounters{}}
		if w.routes != nil && w.routes.byName[table.Name] != nil {
			bound.stats = w.routes.byName[table.Name].stats
		}
		for _, server := range table.Servers {
			bound.servers = append(bound.servers, serverRoute{pool: bound, backend: w.backendFor(table, server)})
		}
		next.pools = append(next.pools, bound)
		next.byName[table.Name] = bound
	}
	if w.routes != nil {
		w.outgoing = append(w.outgoing, w.routes)
	}
	w.routes = next
	w.retireRoutes()
}

func (w *worker) backendFor(table *routing.Pool, server routing.Server) *pool.Backend {
	target := pool.Target{Pool: table.Name, Server: server.Name, Protocol: table.Protocol}
	target.Network, target.Address = routing.SplitAddress(server.Address)
	backend := w.backends[target]
	if backend == nil {
		backend = pool.NewBackend(&w.poolOptions, target, w.codecs[table.Protocol], table.Timeout)
		w.backends[target] = backend
	}
	backend.Timeout = table.Timeout
	return backend
}

// retireRoutes drops drained routes, oldest first, and tells those who wait.
func (w *worker) retireRoutes() {
	for len(w.outgoing) > 0 {
		oldest := w.outgoing[0]
		oldest.announceAlone()
		if oldest.inFlight > 0 {
			return
		}
		w.outgoing[0] = nil
		w.outgoing = w.outgoing[1:]
	}
	w.routes.announceAlone()
	w.closeUnusedBackends()
}

func (r *routes) announceAlone() {
	if r.onAlone != nil {
		r.onAlone()
		r.onAlone = nil
	}
}

func (w *worker) closeUnusedBackends() {
	used := map[*pool.Backend]bool{}
	for _, bound := range w.routes.pools {
		for _, server := range bound.servers {
			used[server.backend] = true
		}
	}
	for target, backend := range w.backends {
		if !used[backend] {
			delete(w.backends, target)
			backend.Close()
		}
	}
}
