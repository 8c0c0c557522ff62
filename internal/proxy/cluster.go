package proxy

import (
	"net"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

// These are all the ways in which a Redis Cluster differs on the request path: it takes
// several keys at once only if they share a slot, and it redirects.

// takesTogether reports whether the server takes its keys in one command.
func (s *serverRoute) takesTogether(keys [][]byte) bool {
	return !s.pool.table.IsCluster() || allAlike(keys, placement.Slot)
}

// slotParts has, while a request is being split, its part for each slot.
type slotParts [placement.SlotCount]*part

// slotPart stands in for server.part: it is where the part that a key may join is noted.
func (w *worker) slotPart(server *serverRoute, key []byte) **part {
	if w.slotParts == nil {
		w.slotParts = new(slotParts)
	}
	open := &w.slotParts[placement.Slot(key)]
	if *open != nil && (*open).server != server { // of another pool
		*open = nil
	}
	return open
}

// mayTryAgain reports whether a command on so many keys can draw TRYAGAIN. It is
// then sent again out of line, so later requests on its keys must wait for it.
func (s *serverRoute) mayTryAgain(keys int) bool { return keys > 1 && s.pool.table.IsCluster() }

const (
	// After freeHops, a call that is still being sent to and fro waits redirectRetry
	// before each further hop, until its pool's timeout.
	freeHops      = 4
	redirectRetry = 10 * time.Millisecond
)

var errRedirectedTooLong = &pool.Error{Failure: pool.Unavailable, Message: "the cluster is down or kept redirecting the request, which did not run"}

// A redirect is a call that a Cluster server sent elsewhere.
type redirect struct {
	call     *pool.Call
	from     pool.Target
	address  string
	ask      bool
	deadline time.Duration
	passable bool // the server may have run the client's later commands
}

// A redirector follows a worker's redirects. Those of a pool wait in one line, so that
// a client's commands on a key stay in order however long the first must wait.
// TRYAGAIN needs no line: it is for several keys, and those are guarded.
type redirector struct {
	worker  *worker
	suspect func(pool string)
	waiting map[string][]redirect // by pool; bounded by the requests in flight
	timer   netloop.Timer
}

// Suspect implements pool.Follower.
func (d *redirector) Suspect(pool string) { d.suspect(pool) }

// Redirect implements pool.Follower.
func (d *redirector) Redirect(from *pool.Backend, call *pool.Call, reply []byte) bool {
	words := strings.Fields(string(reply[:min(len(reply), 512)]))
	table := d.worker.routes.byName[from.Target().Pool]
	if table == nil || len(words) < 3 {
		return false
	}
	switch call.To.(type) {
	case *part, *step:
	default: // it concerns the connection that it was sent on
		d.suspect(table.table.Name)
		return false
	}
	next := redirect{call: call, from: from.Target(), deadline: call.Detour.Since + table.table.Timeout}
	switch words[0] {
	case "-MOVED", "-ASK":
		table.stats.redirects++
		next.address, next.ask = redirectAddress(words[2], from.Target()), words[0] == "-ASK"
		if !next.ask {
			d.suspect(table.table.Name)
		}
		if len(d.waiting[next.from.Pool]) > 0 || call.Detour.Hops >= freeHops || !d.send(next) {
			d.park(next)
		}
	case "-CLUSTERDOWN": // every node says so while one shard fails over
		d.suspect(table.table.Name)
		next.address, next.ask, next.passable = from.Target().Address, call.Detour.Asking, true
		d.park(next)
	case "-TRYAGAIN":
		table.stats.redirects++
		next.address, next.ask = from.Target().Address, call.Detour.Asking
		d.worker.loop.Schedule(&netloop.Timer{Fire: func() {
			if d.worker.loop.Now() >= next.deadline || !d.send(next) {
				call.Abort(errRedirectedTooLong)
			}
		}}, d.worker.loop.Now()+redirectRetry)
	default:
		return false
	}
	return true
}

// park makes a call wait, and its client with it.
func (d *redirector) park(next redirect) {
	if p, ok := next.call.To.(*part); ok {
		p.request.session.flow.parked++
	}
	d.waiting[next.from.Pool] = append(d.waiting[next.from.Pool], next)
	d.worker.loop.ScheduleBy(&d.timer, d.worker.loop.Now()+redirectRetry)
}

// overtaken reports whether a server has run a later command of the same client,
// after which this one must not.
func (next redirect) overtaken() bool {
	if st, ok := next.call.To.(*step); ok && st.shared != nil {
		return next.passable && st.shared.Overtaken
	}
	p, ok := next.call.To.(*part)
	if !ok || !next.passable {
		return false // a stage's steps are kept in order by guards
	}
	for r := p.request.next; r != nil; r = r.next {
		ran := r.finished && r.failure == nil && !r.failed && r.command != nil
		if ran && (r.command.Is(protocol.Write) || p.request.command.Is(protocol.Write)) && (r.whole.server == nil || r.whole.server == p.server) {
			return true
		}
	}
	return false
}

// redirectAddress spells an address as the table does. Redis puts no brackets
// round an IPv6 address, and leaves out a host that it does not know.
func redirectAddress(text string, from pool.Target) string {
	colon := strings.LastIndexByte(text, ':')
	host := text[:max(colon, 0)]
	if host == "" {
		host, _, _ = net.SplitHostPort(from.Address)
	}
	return net.JoinHostPort(host, text[colon+1:])
}

// send reports false if the table does not have the address yet. Only the
// cluster's own map is trusted with where to connect, as a script can make up
// any error reply.
func (d *redirector) send(next redirect) bool {
	bound := d.worker.routes.byName[next.from.Pool]
	if bound == nil {
		return false
	}
	index := slices.IndexFunc(bound.table.Servers, func(s routing.Server) bool { return s.Address == next.address })
	if backend := d.worker.backends[next.from]; index < 0 && backend != nil && next.address == next.from.Address {
		backend.Resend(next.call, next.ask) // a replica, or a primary that has become one
		return true
	}
	if index < 0 {
		d.suspect(next.from.Pool)
		return false
	}
	if st, ok := next.call.To.(*step); ok && st.private != nil {
		backend, err := st.private(bound.table, index)
		if err != nil {
			d.worker.routes.After(0, func() { next.call.Abort(err) })
			return true
		}
		backend.Resend(next.call, next.ask)
		return true
	}
	bound.servers[index].connection(next.from.RESP3).Resend(next.call, next.ask)
	return true
}

func (d *redirector) retry() {
	for name := range d.waiting {
		d.retryLine(name)
	}
}

func (d *redirector) retryLine(name string) {
	for len(d.waiting[name]) > 0 {
		next := d.waiting[name][0]
		hopeless := d.worker.loop.Now() >= next.deadline || next.overtaken()
		if !hopeless && !d.send(next) {
			d.worker.loop.Schedule(&d.timer, d.worker.loop.Now()+redirectRetry)
			return
		}
		d.waiting[name] = d.waiting[name][1:]
		if p, ok := next.call.To.(*part); ok {
			p.request.session.flow.parked--
		}
		if hopeless {
			next.call.Abort(errRedirectedTooLong)
		}
	}
	delete(d.waiting, name)
}
