// Package counter spreads a busy counter's increments over several servers.
// docs/counters.md has the behaviour.
//
// A counter is either whole, an ordinary number, or split. Its key then holds a head, which
// has the number as it was and names the parts that have taken the increments since:
//
//	whole ── split.go: make parts, put the head before the number ──▶ split
//	  ▲───── fold.go: seal the parts, swap the head for the sum ────────┘
//
// Each of those changes is one write to the key, so it happens once or not at all, whoever
// dies. No server counts on a head or a sealed part, so a proxy that is behind the times is
// refused, and tries again (count.go). Any command but an increment or a read runs on the
// whole counter, behind a gate that keeps it whole meanwhile (gate.go).
//
// Parts are ordinary keys to the stages below, which therefore move them.
package counter

import (
	"cmp"
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Feature returns split counters. Its stage must come before any that keeps a record of
// each write, or the owner would hear of each increment after all.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{Blocks: blocks, Advance: advance},
		NewAgent: func(host feature.Host) feature.Agent {
			s := &sweeper{host, feature.NewSweepRunner()}
			return feature.Agent{Stages: func() []stage.Feature { return []stage.Feature{loop{}} }, Follow: s.follow, Run: s.Run}
		},
	}
}

var (
	splitsMetric     = stats.Counter("counter_splits_total", "Counters that this proxy split into parts.", "pool")
	foldsMetric      = stats.Counter("counter_folds_total", "Split counters that a request made whole again.", "pool")
	incrementsMetric = stats.Counter("counter_part_increments_total", "Increments that went to a part of a split counter.", "pool")
	lossesMetric     = stats.Counter("counter_losses_total", "Split counters that a request deleted because a part was gone.", "pool")
)

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	splits, folds, increments, losses uint64

	pace pace
}

type loop map[string]*poolState

// Bind implements stage.Feature.
func (l loop) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	maps.DeleteFunc(l, func(name string, _ *poolState) bool {
		p := view.Table.Pool(name)
		return p == nil || p.Counters == nil
	})
	if pool.Counters == nil {
		return nil
	}
	l[pool.Name] = cmp.Or(l[pool.Name], &poolState{})
	s := newSplitter(env, pool, next, l[pool.Name])
	for _, prefix := range pool.Counters.Prefixes {
		s.maySplit[prefix] = slices.Contains(view.Plan.Counters.Splitting, diff.CounterPrefix{Pool: pool.Name, Prefix: prefix})
	}
	r := view.Plan.Reshard
	s.held = r != nil && r.Phase == plan.PhaseHold && view.Change.MovesIn(pool)
	return s
}

// Report implements stage.Feature.
func (l loop) Report(sheet *stats.Sheet) {
	for name, p := range l {
		sheet.Add(splitsMetric, float64(p.splits), name)
		sheet.Add(foldsMetric, float64(p.folds), name)
		sheet.Add(incrementsMetric, float64(p.increments), name)
		sheet.Add(lossesMetric, float64(p.losses), name)
	}
}
