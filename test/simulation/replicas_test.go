package simulation

import (
	"maps"
	"regexp"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

func TestReplicas(t *testing.T) {
	t.Parallel()
	c := startCluster(t, memcachedDialect)
	for _, run := range []struct {
		name string
		*scenario
		events []string
	}{
		{"evictions", replicaScenario(evictions, false), []string{"replica_repairs_total", "cas that stored", "compared key"}},
		{"zone", replicaScenario(oneZone, false), []string{"plan with a replica joining", "refilled key", "compared key"}},
		{"edits", replicaScenario(oneZone, true), []string{"switch of tables"}},
		{"anything", replicaScenario(anything, false), []string{"late request"}},
		{"everything", replicaScenario(anything, true), []string{"absence during a reshard"}},
	} {
		t.Run(run.name, func(t *testing.T) { explore(t, c, run.scenario, *seeds/12, run.events...) })
	}
}

func TestBrokenReplicationIsCaught(t *testing.T) {
	t.Parallel()
	c := startCluster(t, memcachedDialect)
	for name, sabotage := range map[string]func(s *scenario){
		"no barrier after leaving": func(s *scenario) { s.onLead = append(s.onLead, skipBarrierAfter(plan.Leaving)) },
		"no barrier after joining": func(s *scenario) { s.onLead = append(s.onLead, skipBarrierAfter(plan.Joining)) },
		"no flush before a refill": func(s *scenario) { s.skipsCleanups = true },
		"no restart check":         func(s *scenario) { s.replicas.hidesRestarts = true },
		"no wait for a probe":      trustUnprobed,
		"one round of a flush":     flushOnce,
		"a replica with no token":  func(s *scenario) { s.onSend = append(s.onSend, swapBlindly) },
		"a replica with no TTL":    func(s *scenario) { s.onSend = append(s.onSend, swapForever) },
		"untagged tokens":          func(s *scenario) { s.onSend = append(s.onSend, dropTag) },
		"no hold while one joins":  takeFor(plan.Joining, plan.Refilled),
		"no hold while one leaves": takeFor(plan.Leaving, plan.Out),
	} {
		t.Run(name, func(t *testing.T) {
			s := replicaScenario(oneZone, false)
			sabotage(s)
			mustBreak(t, c, name, s)
		})
	}
}

// flushOnce shows only if an old value is filled in during the flush, so it draws each flush out.
func flushOnce(s *scenario) {
	*s = *replicaScenario(evictions, false)
	s.replicas.flushesOnce = true
	s.setUp = func(w *world) {
		w.setUpReplicas(evictions)
		w.replication.mayFlush = true
	}
	s.moves = append(s.moves, move{weight: 300, play: delayFlush}, move{weight: 10, play: startRead})
}

// delayFlush holds one back on its way to the primary of the busiest key.
func delayFlush(w *world) bool {
	l, ok := pick(w, w.links(), func(l *link) bool {
		return !l.stalled && len(l.requests) > 0 && string(l.requests[0].wire) == w.wipe && l.server == w.owner(w.store.newest(), keys[w.keyHabit%len(keys)])
	})
	if ok {
		l.stalled = true
	}
	return ok
}

func skipBarrierAfter(state plan.ReplicaState) func(*world, *leader.Input) {
	return func(w *world, in *leader.Input) {
		if in.Plan != nil && slices.ContainsFunc(in.Plan.Replication.Absences, func(a plan.Absence) bool { return a.State == state }) {
			claimDrained(w, in)
		}
	}
}

var ttlOfSwap = regexp.MustCompile(`^(ms \w+ \d+ C\d+ F\d+) T\d+`)

func swapForever(_ *world, c *call) { c.wire = ttlOfSwap.ReplaceAll(c.wire, []byte("$1")) }

func dropTag(_ *world, c *call) {
	c.wire = mapToken(tokenSent, c.wire, func(token uint64) uint64 { return token & (1<<16 - 1) })
}

// takeFor has the stages see one state as another.
func takeFor(state, other plan.ReplicaState) func(*scenario) {
	return mislead(func(_ *world, _ *routing.Pool, r *plan.Replication) {
		for i := range r.Absences {
			if a := &r.Absences[i]; a.State == state {
				a.State = other
			}
		}
	})
}

// trustUnprobed has the stages take whichever process they find for the fleet's. That
// shows only at the start of a run, so it makes probes rare and restarts frequent.
func trustUnprobed(s *scenario) {
	s.moves[0].weight = 1
	s.moves = append(s.moves, move{weight: 4, play: restartServer})
	mislead(func(w *world, pool *routing.Pool, r *plan.Replication) {
		for i := range pool.Servers {
			if id := pool.ServerID(i); r.Unprobed(id) {
				r.Processes[id] = w.processOf(w.listed(pool, i))
			}
		}
	})(s)
}

// mislead edits the plans that the stages see.
func mislead(edit func(*world, *routing.Pool, *plan.Replication)) func(*scenario) {
	return func(s *scenario) {
		features := s.features
		s.features = func(p *proxy) []stage.Feature {
			list := features(p)
			list[1] = misled{list[1], p.world, edit}
			return list
		}
	}
}

type misled struct {
	stage.Feature
	world *world
	edit  func(*world, *routing.Pool, *plan.Replication)
}

func (m misled) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	seen, p := *view, *view.Plan
	r := &p.Replication
	seen.Plan, r.Absences, r.Processes = &p, slices.Clone(r.Absences), map[routing.ServerID]plan.Process{}
	maps.Copy(r.Processes, view.Plan.Replication.Processes)
	m.edit(m.world, pool, r)
	return m.Feature.Bind(env, &seen, pool, next)
}
