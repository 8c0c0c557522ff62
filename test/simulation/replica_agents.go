package simulation

import (
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/replica"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	storage "github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// replicaAgents stand for the goroutines of each proxy's replica agent.
var replicaAgents = []move{
	{weight: 12, play: probeReplicas},
	{weight: 16, play: reportReplicas},
	{weight: 40, play: stepRefill},
}

// alerts drops suspicions, since probes come at any time.
type alerts struct{ *proxy }

func (alerts) Suspect(string) {}
func (a alerts) FillFailed()  { a.noteFailedFill(nil) }

func probeReplicas(w *world) bool {
	p, ok := pick(w, w.proxies, (*proxy).started)
	if !ok {
		return false
	}
	view := p.current().view
	r := &view.Plan.Replication
	found := plan.ReplicaReport{Ended: map[routing.ServerID]plan.Process{}, Running: map[routing.ServerID]plan.Process{}}
	for _, pool := range view.Table.ReplicatedPools() {
		for i := range pool.Servers {
			s, id := w.listed(pool, i), pool.ServerID(i)
			if !p.reaches(s) {
				found.Down = append(found.Down, id)
				continue
			}
			absent := r.Absence(id) != nil
			if absent {
				found.Reached = append(found.Reached, id)
			}
			if known := r.Processes[id]; known != 0 && known != w.processOf(s) {
				found.Ended[id] = known
			} else if known == 0 && r.Monitor == p.id && !absent {
				found.Running[id] = w.processOf(s)
			}
		}
	}
	if replica.Checker(view.Plan) == p.id {
		for _, pool := range view.Change.New.ReplicatedPools() {
			for i := range pool.Servers {
				if s := w.listed(pool, i); p.reaches(s) {
					found.Running[pool.ServerID(i)] = w.processOf(s)
				}
			}
		}
	}
	w.replication.reports[p] = found
	w.logf("%s probes: %d down, %d reached, %d restarted", p.id, len(found.Down), len(found.Reached), len(found.Ended))
	return true
}

func reportReplicas(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		_, waiting := w.replication.reports[p]
		return waiting
	})
	if ok {
		report, member := w.replication.reports[p], w.store.member(p)
		report.Refill = member.Replicas.Refill
		member.Replicas = report
		delete(w.replication.reports, p)
		w.logf("%s reports its probes", p.id)
	}
	return ok
}

// A refill is the monitor's sweep. Its decisions and its copies are real. The scan,
// the flush and the report are modelled.
type refill struct {
	report  plan.RefillReport
	clean   []routing.Place
	tasks   []refillTask
	routine *routine // of the first task
}

type refillTask struct {
	*replica.Source
	key string
}

func (p *proxy) followRefill(view *plan.View) {
	w, r := p.world, &view.Plan.Replication
	if p.refill != nil && p.refill.report.Sweep != r.Sweep {
		p.stopRefill()
	}
	if p.refill != nil || r.Sweep == "" || r.Monitor != p.id {
		return
	}
	work := replica.NewSweep(view)
	f := &refill{report: plan.RefillReport{Sweep: r.Sweep, Done: true, Cleaned: map[routing.ServerID]plan.Process{}}, clean: work.Clean}
	for _, source := range work.Sources {
		for _, key := range slices.Concat(storedKeys, w.extraKeys) {
			f.tasks = append(f.tasks, refillTask{source, key})
		}
	}
	w.random.Shuffle(len(f.tasks), func(i, j int) { f.tasks[i], f.tasks[j] = f.tasks[j], f.tasks[i] })
	p.refill = f
}

// stopRefill leaves its last request on the way.
func (p *proxy) stopRefill() {
	if w, f := p.world, p.refill; f != nil && f.routine != nil && f.routine.next != nil {
		f.routine.next.wire = w.datePlaceholders(f.routine.next.wire)
		w.orphans = append(w.orphans, f.routine)
		p.noteFailedFill(nil)
	}
	p.refill = nil
}

func stepRefill(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.refill != nil })
	if !ok {
		return false
	}
	switch f := p.refill; {
	case len(f.clean) > 0:
		if s := w.serverAt(f.clean[0].Address()); p.reaches(s) {
			if !w.skipsCleanups {
				w.empty(s)
			}
			f.report.Cleaned[f.clean[0].ID()], f.clean = w.processOf(s), f.clean[1:]
			w.logf("the sweep of %s empties %s", p.id, s.name)
		}
	case len(f.tasks) == 0:
		w.store.member(p).Replicas.Refill = f.report
	case f.routine == nil:
		p.beginRefillTask()
	case f.routine.next != nil:
		p.sendNext(f.routine)
	default:
		if f.routine.err == nil {
			f.tasks = f.tasks[1:]
		} else {
			p.noteFailedFill(nil)
		}
		f.routine = nil
	}
	return true
}

func (p *proxy) beginRefillTask() {
	w, f := p.world, p.refill
	t := f.tasks[0]
	from, key := t.Place, [][]byte{[]byte(t.key)}
	if !p.reaches(w.serverAt(from.Address())) {
		return
	}
	var targets []routing.Place
	for i, batch := range t.Sort(key) {
		if len(batch) > 0 {
			targets = append(targets, w.relayed(routing.Place{Pool: t.Pool, Server: i}))
		}
	}
	if len(targets) == 0 || !w.stores(w.serverAt(from.Address()), t.key) {
		f.tasks = f.tasks[1:]
		return
	}
	w.seen["refilled key"]++
	f.routine = w.startRoutine(func(ctx context.Context) error {
		client := bulk.NewClient()
		defer client.Close()
		c := bulk.Copy{Layout: func(now int64) bulk.ItemLayout { return storage.ReplicasAt(now) }, Over: t.Over}
		for _, target := range targets {
			if err := bulk.UseBoth(ctx, client, w.relayed(from), target, func(from, to bulk.Server) error { return c.Run(ctx, from, to, key) }); err != nil {
				return err
			}
		}
		return nil
	})
}
