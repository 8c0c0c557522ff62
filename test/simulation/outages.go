package simulation

import (
	"errors"
	"reflect"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/failover"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var outageFaults = []move{
	{weight: 1, play: hangServer},
	{weight: 1, play: stopProxy, optional: true},
}

// outageMoves stand for the goroutines of each proxy's failover agent.
var outageMoves = []move{
	{weight: 8, play: timeOutHung},
	{weight: 1, play: resumeServer},
	{weight: 16, play: probeServer},
	{weight: 24, play: reportOutages},
	{weight: 12, play: takeCleanup},
	{weight: 12, play: performCleanup},
	{weight: 4, play: leaveFleet},
	{weight: 1, play: flushHeld},
}

// A watch is one proxy's part in failover.
type watch struct {
	tracker   *failover.Tracker
	verdicts  map[*server]failover.Verdict
	cleanups  []*cleanup // taken and not yet performed
	stopping  bool
	handedOff bool
}

type cleanup struct {
	failover.Cleanup
	server *server
}

func newWatch(id string) watch {
	return watch{tracker: failover.NewTracker(id, func() {}), verdicts: map[*server]failover.Verdict{}}
}

func (p *proxy) started() bool { return len(p.envs) > 0 }

func (p *proxy) reaches(s *server) bool {
	return !s.hung && !slices.ContainsFunc(p.links, func(l *link) bool { return l.server == s && l.down })
}

// hangServer mostly picks the one that matters most. It keeps its data.
func hangServer(w *world) bool {
	hung := 0
	for _, s := range w.servers {
		if s.hung {
			hung++
		}
	}
	if w.store.newest() == nil || !w.oneIn(5+30*hung+20*len(w.store.newest().Plan.Outages)) {
		return false
	}
	s := w.owner(w.store.newest(), keys[w.keyHabit%len(keys)])
	if w.oneIn(3) {
		s, _ = pick(w, w.servers, nil)
	}
	s.hung = true
	w.seen["fault"]++
	w.logf("%s hangs", s.name)
	return true
}

func resumeServer(w *world) bool {
	s, ok := pick(w, w.servers, func(s *server) bool { return s.hung })
	if !ok || !w.oneIn(3) {
		return false
	}
	s.hung = false
	w.logf("%s resumes", s.name)
	return true
}

func timeOutHung(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool { return l.server.hung && len(l.requests) > 0 })
	if ok {
		w.fail(l, l.down)
	}
	return ok
}

// probeServer brings a verdict up to date, however late.
func probeServer(w *world) bool {
	p, ok := pick(w, w.proxies, (*proxy).started)
	if !ok {
		return false
	}
	truth := func(s *server) failover.Verdict {
		if p.reaches(s) {
			return failover.Healthy
		}
		return failover.Down
	}
	s, ok := pick(w, w.servers, func(s *server) bool { return p.verdicts[s] != truth(s) })
	if ok {
		p.verdicts[s] = truth(s)
		w.logf("%s probes %s (healthy: %v)", p.id, s.name, p.reaches(s))
	}
	return ok
}

func reportOutages(w *world) bool {
	p, ok := pick(w, w.proxies, (*proxy).started)
	if !ok {
		return false
	}
	drained := p.drained()
	at := slices.IndexFunc(p.envs, func(e *env) bool { return e.view.Plan.Generation == drained })
	p.tracker.Drained(p.envs[at].view)
	report := p.tracker.Report(func(t pool.Target) failover.Verdict { return p.verdicts[w.serverOf(t)] })
	if !reflect.DeepEqual(report, w.store.member(p).Failover) {
		w.store.member(p).Failover = report
		w.logf("%s reports %+v", p.id, report)
	}
	return true
}

func takeCleanup(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.started() && !p.handedOff })
	if !ok {
		return false
	}
	for _, target := range p.tracker.Watched() {
		s := w.serverOf(target)
		if p.verdicts[s] != failover.Healthy || slices.ContainsFunc(p.cleanups, func(c *cleanup) bool { return c.server == s }) {
			continue
		}
		p.tracker.Cleared(target)
		if c, found := p.tracker.NextCleanup(target); found {
			p.cleanups = append(p.cleanups, &cleanup{c, s})
		}
	}
	return true
}

func performCleanup(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return len(p.cleanups) > 0 })
	if !ok {
		return false
	}
	c := p.cleanups[0]
	if p.cleanups = p.cleanups[1:]; !p.reaches(c.server) || w.oneIn(4) {
		w.seen["failed cleanup"]++
		w.logf("%s fails to clean %s", p.id, c.server.name)
		p.tracker.Failed(c.Cleanup, errors.New("refused"))
		return true
	}
	w.logf("%s cleans %s of %q (flush: %v)", p.id, c.server.name, c.Keys, c.Flush)
	if !w.skipsCleanups {
		w.clean(c)
	}
	p.tracker.Done(c.Cleanup)
	return true
}

func (w *world) clean(c *cleanup) {
	for _, key := range c.Keys {
		w.seen["cleaned key"]++
		c.server.do(w.deletes(key)[0], protocol.Single)
	}
	if !c.Flush {
		return
	}
	w.seen["flush"]++
	for _, key := range storedKeys {
		if w.stores(c.server, key) {
			w.mayLose(key)
		}
	}
	w.empty(c.server)
}

// stopProxy begins an orderly stop, which leaveFleet ends.
func stopProxy(w *world) bool {
	p, ok := pick(w, w.proxies, (*proxy).started)
	if !ok || len(w.proxies) < 3 || slices.ContainsFunc(w.proxies, func(p *proxy) bool { return p.stopping }) || !w.oneIn(4) {
		return false
	}
	p.stopping = true
	w.logf("%s is told to stop", p.id)
	return true
}

func leaveFleet(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		return p.stopping && p.idle() && !slices.ContainsFunc(w.requests, func(r *request) bool { return r.proxy == p })
	})
	switch {
	case !ok:
	case !p.handedOff:
		p.handedOff, p.cleanups = true, nil
		p.tracker.HandOff()
		w.seen["handoff"] += len(p.tracker.Owes())
		w.logf("%s offers its keys", p.id)
	case len(w.proxies) > 1 && (len(p.tracker.Owes()) == 0 || w.oneIn(20)):
		w.remove(p)
	}
	return ok
}

func flushHeld(w *world) bool {
	view := w.store.newest()
	if view == nil {
		return false
	}
	o, ok := pick(w, view.Plan.Outages, func(o plan.Outage) bool { return o.State == plan.OutageHeld })
	return ok && w.order(plan.Order{Kind: plan.OrderFlush, Pool: o.Pool, Server: o.Server})
}

// forwardTransaction sends each command of an op as a call, and answers with the last.
func (e endpoint) forwardTransaction(op *stage.Op, done stage.Done) {
	for wire := op.Wire; len(wire) > 0; {
		var req protocol.Request
		size, heard := e.env.world.newCodec().Parse(&protocol.ParseState{}, wire, &req), func(stage.Result) {}
		if size == len(wire) {
			heard = done
		}
		e.Send(op.Client, wire[:size], protocol.Single, heard)
		wire = wire[size:]
	}
}

// outageOf returns the outage of a server of the main pool, or nil.
func outageOf(view *plan.View, s *server) *plan.Outage { return view.Plan.Outage(poolName, s.name) }

func (c *cluster) serverOf(t pool.Target) *server { return c.serverAt(unixScheme + t.Address) }
