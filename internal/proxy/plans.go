package proxy

import (
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/proxy/rediscmd"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// routes binds one plan to one worker's backends, and counts the requests
// admitted under it, which is what a barrier waits for.
type routes struct {
	worker     *worker
	view       *plan.View
	pools      []*poolRoutes // as in the table
	byName     map[string]*poolRoutes
	bound      map[*routing.Pool]*poolRoutes // those, and any of other tables that stages use
	replicas   []pool.Target
	inFlight   int
	lookups    int      // in this iteration
	afterOlder []func() // called once no older routes have requests in flight
}

type poolRoutes struct {
	routes   *routes
	table    *routing.Pool
	servers  []serverRoute // as in the table
	stages   []stage.Stage // the last of the chain first
	steerer  stage.Steerer // nil unless that is one
	chain    stage.Handler
	observer stage.WriteObserver // nil unless a stage is one
	watcher  stage.MissWatcher   // likewise
	sampler  stage.Sampler       // nil if the pool is not sampled
	mirror   *poolRoutes         // nil if there is none
	stats    *poolCounters

	combining bool           // the combiner is active
	combiner  stage.Combiner // nil if there is none

	namespaced bool          // some keys that are sent to it are in namespaces
	databases  []*poolRoutes // by number; only the first has them

	impatient waitList
}

type serverRoute struct {
	pool    *poolRoutes
	index   int
	backend *pool.Backend
	resp3   *pool.Backend // nil until a RESP3 client needs it
	readers *readers      // nil unless the pool reads replicas
	part    *part         // while a request is being split, its part for this server
}

// locate finds the server of a key sent to the pool, for what is not admitted there.
func (p *poolRoutes) locate(key []byte) *serverRoute {
	table := p.table.Route(key)
	return &p.routes.pools[table.Index].servers[table.Place(key)]
}

// poolFor returns a listener's pool, or nil if the table has none that suits.
func (r *routes) poolFor(listener *config.Listener) *poolRoutes {
	if home := r.byName[listener.Pool]; home != nil && home.table.Number == 0 && home.table.Protocol == listener.Protocol {
		return home
	}
	return nil
}

// apply switches to a new plan. Connections and counters carry over wherever
// the server or pool stays the same.
func (w *worker) apply(view *plan.View, drained func()) {
	next := &routes{worker: w, view: view, byName: map[string]*poolRoutes{}, bound: map[*routing.Pool]*poolRoutes{}}
	for _, table := range view.Table.Pools {
		bound := next.bindPool(table)
		bound.stats = &poolCounters{}
		if w.routes != nil && w.routes.byName[table.Name] != nil {
			bound.stats = w.routes.byName[table.Name].stats
		}
		next.pools = append(next.pools, bound)
		next.byName[table.Name] = bound
	}
	for _, bound := range next.pools {
		bound.linkDatabases()
		bound.chainStages(view)
		bound.namespaced = bound.table.ReachesNamespaces()
		for i := range bound.servers {
			next.bindReplicas(&bound.servers[i])
		}
		if mirror := bound.table.Mirror; mirror != nil {
			bound.mirror = next.byName[mirror.To]
		}
	}
	next.AfterOlderPlans(drained)
	previous := w.routes
	if w.routes = next; previous != nil {
		w.outgoing = append(w.outgoing, previous)
		previous.inFlight++ // until each session has said whether the barrier must wait for it
		w.tellCommands((*rediscmd.Client).Replan)
		previous.inFlight--
	}
	w.retireRoutes()
	w.admission = admission{} // or it would keep an old plan alive
	w.retryHeld()
}

func (r *routes) bindPool(table *routing.Pool) *poolRoutes {
	bound := r.bound[table]
	if bound == nil {
		bound = &poolRoutes{routes: r, table: table}
		for index := range table.Servers {
			bound.servers = append(bound.servers, serverRoute{pool: bound, index: index, backend: r.worker.backendFor(pool.TargetOf(table, index), r.timeoutFor(table, index))})
		}
		r.bound[table] = bound
	}
	return bound
}

func (p *poolRoutes) chainStages(view *plan.View) {
	p.chain = p
	if sampling := p.routes.worker.sampling; sampling != nil {
		p.sampler = sampling(p.table)
	}
	for _, feature := range slices.Backward(p.routes.worker.features) {
		if combining, ok := feature.(stage.CombiningFeature); ok {
			p.combiner = combining.Combiner(p.routes.worker.loop, p.routes, p.table)
			p.combining = p.combiner != nil && p.combiner.Active()
		}
		if st := feature.Bind(p.routes, view, p.table, p.chain); st != nil {
			p.stages, p.chain = append(p.stages, st), st
			if observer, ok := st.(stage.WriteObserver); ok {
				p.observer = observer
			}
			if watcher, ok := st.(stage.MissWatcher); ok {
				p.watcher = watcher
			}
		}
	}
	if len(p.stages) > 0 {
		p.steerer, _ = p.stages[0].(stage.Steerer)
	}
}

// landed notes that something admitted under these routes has finished.
func (r *routes) landed() {
	if r.inFlight--; r.inFlight == 0 && r != r.worker.routes {
		r.worker.retireRoutes()
	}
}

func (w *worker) backendFor(target pool.Target, timeout time.Duration) *pool.Backend {
	backend := w.backends[target]
	if backend == nil {
		backend = pool.NewBackend(&w.poolOptions, target, w.codecs[target.Protocol], timeout)
		w.backends[target] = backend
	}
	backend.SetTimeout(timeout)
	return backend
}

// retireRoutes drops drained routes, oldest first, and tells those who wait.
func (w *worker) retireRoutes() {
	for len(w.outgoing) > 0 {
		oldest := w.outgoing[0]
		oldest.runAfterOlder()
		if oldest.inFlight > 0 {
			return
		}
		w.outgoing[0] = nil
		w.outgoing = w.outgoing[1:]
	}
	w.routes.runAfterOlder()
	w.closeUnusedBackends()
}

func (r *routes) runAfterOlder() {
	for _, task := range r.afterOlder {
		task()
	}
	r.afterOlder = nil
}

func (w *worker) closeUnusedBackends() {
	used := map[pool.Target]bool{}
	for _, bound := range w.routes.bound {
		for _, server := range bound.servers {
			used[server.backend.Target()] = true
		}
	}
	for _, target := range w.routes.replicas {
		used[target] = true
	}
	for target, backend := range w.backends {
		server := target
		if server.RESP3 = false; !used[server] {
			delete(w.backends, target)
			backend.Close()
		}
	}
	w.closeIdlePrivate()
}
