package simulation

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var faultMoves = []move{
	{weight: 1, play: breakLink, optional: true},
	{weight: 1, play: killProxy, optional: true},
	{weight: 4, play: restoreLink},
	{weight: 2, play: deliverStray},
	{weight: 4, play: expireLease},
}

// breakLink fails a link's calls. Some had run, some never will, and some will
// run later. It may stay down for a while.
func breakLink(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return len(l.requests)+len(l.replies) > 0 })
	if ok {
		w.fail(l, w.oneIn(3))
	}
	return ok
}

func (w *world) fail(l *link, staysDown bool) {
	w.seen["fault"]++
	l.down = staysDown
	l.breaks++
	w.logf("%s breaks (stays down: %v)", l.name, l.down)
	w.abandon(l)
	l.requests, l.replies = nil, append(l.replies, l.requests...)
	failure := []pool.Failure{pool.Timeout, pool.Disconnected}[w.random.IntN(2)]
	for _, c := range l.replies {
		c.result = stage.Result{Err: &pool.Error{Failure: failure, Message: failure.String()}}
	}
}

func restoreLink(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return l.down })
	if ok {
		l.down = false
		w.logf("%s is back", l.name)
	}
	return ok
}

// abandon leaves some of a link's requests on their way, with nobody listening.
func (w *world) abandon(l *link) {
	l.proxy.iteration++
	stray := &link{name: l.name + " (abandoned)", server: l.server}
	whole, open := 0, false
	for i, c := range l.requests[:w.random.IntN(len(l.requests)+1)] {
		stray.requests = append(stray.requests, &call{wire: c.wire, exchange: c.exchange})
		if open = (open || c.is("MULTI")) && !c.is("EXEC"); !open {
			whole = i + 1
		}
	}
	stray.requests = stray.requests[:whole]
	w.strays = append(w.strays, stray)
}

func deliverStray(w *world) bool {
	l, ok := pick(w, w.strays, func(l *link) bool { return len(l.requests) > 0 && !l.server.hung })
	if ok {
		w.seen["late request"]++
		l.deliver(w)
	}
	return ok
}

// killProxy leaves its member record behind, until expireLease.
func killProxy(w *world) bool {
	if len(w.proxies) < 3 || !w.oneIn(3) {
		return false
	}
	p, _ := pick(w, w.proxies, nil)
	w.seen["killed proxy"]++
	w.remove(p)
	return true
}

func (w *world) remove(p *proxy) {
	w.logf("%s is gone", p.id)
	if p.sweep != nil && p.sweep.routine != nil {
		if next := p.sweep.routine.next; next != nil {
			next.wire = w.datePlaceholders(next.wire)
		}
		w.orphans = append(w.orphans, p.sweep.routine)
	}
	p.stopRefill()
	w.proxies = slices.DeleteFunc(w.proxies, func(other *proxy) bool { return other == p })
	for _, l := range p.links {
		w.abandon(l)
	}
	for _, r := range slices.Clone(w.requests) {
		if r.proxy == p {
			r.finish(true)
		}
	}
}

func expireLease(w *world) bool {
	dead, ok := pick(w, w.store.members, func(m plan.Member) bool {
		return !slices.ContainsFunc(w.proxies, func(p *proxy) bool { return p.id == m.ID })
	})
	if ok {
		w.store.members = slices.DeleteFunc(w.store.members, func(m plan.Member) bool { return m.ID == dead.ID })
		// A leader that never heard of it has been deaf for as long as a lease lasts.
		if !w.heardOf[dead.ID] {
			w.now += plan.PlaceholderLife
		}
		w.logf("the lease of %s ends", dead.ID)
	}
	return ok
}
