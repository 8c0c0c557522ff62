package simulation

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard"
	"github.com/cacheproxy/cacheproxy/internal/reshard/memcachemove"
	moving "github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
)

func movers(p *proxy) reshard.Movers {
	return reshard.Movers{protocol.Redis: redismove.New(), protocol.Memcached: memcachemove.New(p.noteFailedFill)}
}

var reshardEdits = []move{
	{weight: 1, play: editServers},
	{weight: 1, play: abandonReshard, optional: true},
}

var sweepMoves = []move{
	{weight: 30, play: stepSweep},
	{weight: 2, play: endOrphan},
	{weight: 2, play: answerPoll},
}

// editServers adds, removes or reweights one or two servers. Some edits queue.
func editServers(w *world) bool {
	view := w.store.newest()
	if view == nil || !w.oneIn(2) || view.Plan.Routing != w.store.document.Document && !w.oneIn(15) {
		return false
	}
	weights := slices.Clone(w.store.weights)
	for range 1 + w.random.IntN(2) {
		at := w.random.IntN(len(weights))
		if w.oneIn(3) {
			at = slices.Index(w.servers, w.owner(view, keys[w.keyHabit%len(keys)]))
		}
		weights[at] = []int{0, 0, 1, 8}[w.random.IntN(4)]
	}
	if len(slices.DeleteFunc(slices.Clone(weights), func(weight int) bool { return weight == 0 })) < 2 {
		return false
	}
	w.store.weights = weights
	w.edit(w.store.pool)
	return true
}

// reweigh edits a document's main pool. A weight of 0 leaves the server out.
func (w *world) reweigh(text string) string {
	for i, weight := range w.store.weights {
		line := fmt.Sprintf("      - {name: s%d, address: %q}\n", i, w.servers[i].addr)
		weighted := strings.Replace(line, "}", fmt.Sprintf(", weight: %d}", weight), 1)
		if w.store.zones != nil {
			weighted = strings.Replace(weighted, "}", ", zone: "+w.store.zones[i]+"}", 1)
		}
		if weight == 0 {
			weighted = ""
		}
		text = strings.Replace(text, line, weighted, 1)
	}
	return text
}

func abandonReshard(w *world) bool {
	view := w.store.newest()
	return view != nil && view.Change != nil && w.oneIn(15) && w.order(plan.Order{Kind: plan.OrderAbandon})
}

// A sweep is one proxy's assignment. The jobs, what becomes of each key and the
// steps that move it are real. The scan and the report are modelled.
type sweep struct {
	*reshard.Sweep
	id      string
	tasks   []task
	routine *routine // of the first task
	dead    []string
	// follows is set if a Follow job comes after the tasks.
	follows bool
}

// A task is one key on one server.
type task struct {
	*reshard.Job
	key string
}

func (w *world) newSweep(view *plan.View) *sweep {
	s := &sweep{Sweep: reshard.NewSweep(view), id: view.Plan.Reshard.Sweep.ID}
	for _, job := range s.Pending() {
		if job.Task == reshard.Follow {
			s.follows = true
			continue
		}
		for _, key := range slices.Concat(storedKeys, w.extraKeys) {
			s.tasks = append(s.tasks, task{job, key})
		}
	}
	w.random.Shuffle(len(s.tasks), func(i, j int) { s.tasks[i], s.tasks[j] = s.tasks[j], s.tasks[i] })
	return s
}

// followSweep starts and stops a proxy's sweep as a plan says.
func (p *proxy) followSweep(view *plan.View) {
	r := view.Plan.Reshard
	if p.sweep != nil && (r == nil || r.Sweep.ID != p.sweep.id) {
		p.world.cutOff(p.sweep.routine)
		p.sweep = nil
	}
	if p.sweep == nil && r != nil && r.Sweep.Member == p.id {
		p.sweep = p.world.newSweep(view)
	}
}

func stepSweep(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.sweep != nil })
	if !ok {
		return false
	}
	s, view := p.sweep, p.current().view
	switch {
	case s.follows:
		p.stepFollower()
	case len(s.tasks) == 0:
		w.store.member(p).Reshard = plan.ReshardReport{Sweep: s.id, Done: true, Dead: s.dead, FinishedHold: view.Plan.Reshard.HoldID}
	case s.routine == nil:
		p.beginTask(view)
	case s.routine.next != nil:
		p.sendNext(s.routine)
	default:
		if s.routine.err == nil {
			s.tasks = s.tasks[1:]
		}
		s.routine = nil
	}
	return true
}

// sendNext takes one round trip of a sweep, which fails if the server is out of reach.
func (p *proxy) sendNext(e *routine) {
	w, passes := p.world, p.reaches(e.next.server)
	w.logf("the sweep of %s sends %s %s (arrives: %v)", p.id, e.next.server.name, brief(e.next.wire), passes)
	if passes {
		e.next.wire = w.arrive(e.next.server, w.datePlaceholders(e.next.wire))
	}
	w.advance(e, passes)
}

func (p *proxy) beginTask(view *plan.View) {
	w, s, r := p.world, p.sweep, view.Plan.Reshard
	t, mover := s.tasks[0], movers(p)[w.protocol]
	server, batch := w.serverAt(t.Node.Address), [][]byte{[]byte(t.key)}
	asSource := t.Task != reshard.Check && t.Task != reshard.Tidy && t.Task != reshard.Retract
	if asSource && r.Skips(t.Node.Address) {
		s.tasks = s.tasks[1:]
		return
	}
	if !p.reaches(server) {
		if asSource && !slices.Contains(s.dead, t.Node.Address) && w.oneIn(10) {
			s.dead = append(s.dead, t.Node.Address)
			w.store.member(p).Reshard = plan.ReshardReport{Sweep: s.id, Dead: slices.Clone(s.dead)}
			w.logf("the sweep of %s gives up on %s", p.id, server.name)
		}
		return
	}
	if w.protocol == protocol.Redis && t.Task == reshard.Retract {
		must(0, redismove.Tidy(context.Background(), t.Place))
	}
	use := func(work func(context.Context, moving.Source) error) {
		s.routine = w.startRoutine(func(ctx context.Context) error {
			source := mover.Open(w.relayed(t.Place))
			defer source.Close()
			return work(ctx, source)
		})
	}
	switch sorted := s.Sort(t.Job, batch, &reshard.Pass{}); {
	case t.Task == reshard.Tidy:
		must(0, redismove.Tidy(context.Background(), t.Place))
	case t.Task == reshard.Probe, len(sorted) == 0, !w.stores(server, t.key):
	case sorted[0].Delete:
		w.seen["key deleted by a sweep"]++
		use(func(ctx context.Context, source moving.Source) error { return source.Delete(ctx, batch) })
	default:
		w.seen["swept key"]++
		use(func(ctx context.Context, source moving.Source) error {
			for _, recipient := range sorted {
				if _, err := source.(moving.Filler).Move(ctx, w.relayed(recipient.To), batch); err != nil {
					return err
				}
			}
			return nil
		})
	}
	if s.routine == nil {
		s.tasks = s.tasks[1:]
	}
}

// answerPoll has a proxy say which of the polled sources it reaches.
func answerPoll(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		if !p.started() || p.sweep != nil {
			return false
		}
		r := p.current().view.Plan.Reshard
		return r != nil && r.Poll.ID != "" && r.Poll.ID != w.store.member(p).Reshard.Poll
	})
	if ok {
		poll := p.current().view.Plan.Reshard.Poll
		reached := slices.DeleteFunc(slices.Clone(poll.Addresses), func(address string) bool { return !p.reaches(w.serverAt(address)) })
		w.store.member(p).Reshard = plan.ReshardReport{Poll: poll.ID, Reached: reached}
		w.logf("%s reaches %d of %d polled sources", p.id, len(reached), len(poll.Addresses))
	}
	return ok
}

// endOrphan delivers the last request of a sweeper that has died.
func endOrphan(w *world) bool {
	e, ok := pick(w, w.orphans, func(e *routine) bool {
		// A batch does most harm after the switch.
		return e.next != nil && !e.next.server.hung && (!e.next.isBatch() || w.store.newest().Change == nil || w.oneIn(20))
	})
	if ok {
		w.logf("a dead sweep's request reaches %s: %s", e.next.server.name, brief(e.next.wire))
		e.next.wire = w.arrive(e.next.server, e.next.wire)
		w.advance(e, true)
		w.cutOff(e)
	}
	return ok
}
