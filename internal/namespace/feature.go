// Package namespace lets the delete of one key invalidate all that start with it.
// docs/namespaces.md has the behaviour.
//
// A namespace has a version, which is kept under a key of its own and is part of the
// stored name of each of its keys. Deleting the version orphans them all. The next
// request makes a new one at random, so a version that is lost never comes back.
//
//	session ─▶ rename (stage.go) ─▶ the other stages ─▶ cap (cap.go) ─▶ owner
//	              └─ version (version.go) ─▶ the other stages ─▶ its owner
//
// A stored name is placed as the client's name is, and both kinds of key are ordinary
// ones to the other stages. So those copy, divert, replicate and move them, and whatever
// the proxy decides by a key's name holds for its stored name too.
//
// An edit that adds or removes a pattern changes keys' names: see step.go.
package namespace

import (
	"cmp"
	"maps"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/stats"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// Feature returns namespaces. Its stage must come before all that work on stored keys.
func Feature() feature.Feature {
	return feature.Feature{
		Step: feature.Step{Blocks: blocks, Prepare: prepare, Advance: advance},
		NewAgent: func(host feature.Host) feature.Agent {
			s := &sweeper{host, feature.NewSweepRunner()}
			return feature.Agent{Stages: func() []stage.Feature { return []stage.Feature{newLoop()} }, Follow: s.follow, Run: s.Run}
		},
	}
}

// Caps returns the part that sees to max_ttl on Redis. It must be the last, since it
// makes a transaction of a write, in which no other stage would know that.
func Caps() feature.Feature {
	return feature.Feature{NewAgent: func(feature.Host) feature.Agent {
		return feature.Agent{Stages: func() []stage.Feature { return []stage.Feature{caps{}} }}
	}}
}

var (
	invalidationsMetric = stats.Counter("namespace_invalidations_total", "Deletes of a namespace's own key.", "pool")
	lookupsMetric       = stats.Counter("namespace_lookups_total", "Reads of a namespace's version, each of which may serve many requests.", "pool")
	versionsMetric      = stats.Counter("namespace_versions_total", "Versions made for a namespace that was new, invalidated, expired or evicted.", "pool")
	refusalsMetric      = stats.Counter("namespace_refusals_total", "Requests that could not run safely in a namespace.", "pool")
)

// poolState is what a pool keeps from plan to plan.
type poolState struct {
	invalidations, lookups, versions, refusals uint64

	document plan.Document // under which renewals holds
	renewals *renewals
}

type loop struct{ pools map[string]*poolState }

func newLoop() *loop { return &loop{pools: map[string]*poolState{}} }

// Bind implements stage.Feature.
func (l *loop) Bind(env stage.Env, view *plan.View, pool *routing.Pool, next stage.Handler) stage.Stage {
	maps.DeleteFunc(l.pools, func(name string, _ *poolState) bool {
		p := view.Table.Pool(name)
		return p == nil || len(p.Namespaces) == 0
	})
	s := &renamer{env: env, pool: pool, next: next, dialect: store.For(pool.Protocol), syntax: redisSyntax{}, pending: map[lookupID]*lookup{}}
	if pool.Protocol == protocol.Memcached {
		s.syntax = memcachedSyntax{}
	}
	if r := view.Plan.Renaming; r.Holds(pool.Name) {
		for _, changed := range r.Patterns {
			if changed.Pool == pool.Name {
				s.held = append(s.held, changed.Pattern)
			}
		}
	}
	switch {
	case len(pool.Namespaces) > 0:
		s.poolState = cmp.Or(l.pools[pool.Name], &poolState{})
		if l.pools[pool.Name] = s.poolState; s.renewals == nil || s.document != view.Plan.Routing { // max_ttl may have grown
			s.document, s.renewals = view.Plan.Routing, new(renewals)
		}
		s.renewed = s.renewals
	case len(s.held) == 0:
		return nil
	}
	return s
}

// Report implements stage.Feature.
func (l *loop) Report(sheet *stats.Sheet) {
	for name, p := range l.pools {
		sheet.Add(invalidationsMetric, float64(p.invalidations), name)
		sheet.Add(lookupsMetric, float64(p.lookups), name)
		sheet.Add(versionsMetric, float64(p.versions), name)
		sheet.Add(refusalsMetric, float64(p.refusals), name)
	}
}
