package namespace

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const maxServersAtOnce = 8

// A sweeper is one proxy's part in a plan.Renaming.
type sweeper struct {
	feature.Host
	*feature.SweepRunner
}

func (s *sweeper) follow(view *plan.View, _ <-chan struct{}) <-chan struct{} {
	r := view.Plan.Renaming
	if r == nil {
		s.Assign(feature.Sweep{Work: func(context.Context) { s.report(plan.RenamingReport{}) }})
		return nil
	}
	s.Assign(feature.Sweep{ID: r.Sweep, Table: view.Table, Work: func(ctx context.Context) {
		if s.report(plan.RenamingReport{Sweep: r.Sweep}); r.Sweeper == s.ID {
			s.persist(ctx, view.Table, r)
		}
	}})
	return nil
}

func (s *sweeper) report(report plan.RenamingReport) {
	s.Report(func(m *plan.Member) { m.Renaming = report })
}

// persist sweeps every server, until all are done or ctx ends.
func (s *sweeper) persist(ctx context.Context, table *routing.Table, renaming *plan.Renaming) {
	var mu sync.Mutex
	left := map[routing.Place][]diff.Renaming{}
	for _, changed := range renaming.Patterns {
		if p := table.Pool(changed.Pool); p != nil {
			for i := range p.Servers {
				left[routing.Place{Pool: p, Server: i}] = append(left[routing.Place{Pool: p, Server: i}], changed)
			}
		}
	}
	sweepRest := func() error {
		places, patterns := slices.Collect(maps.Keys(left)), maps.Clone(left)
		return bulk.Each(places, maxServersAtOnce, func(place routing.Place) error {
			err := s.sweep(ctx, place, patterns[place])
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				delete(left, place)
			}
			return err
		})
	}
	s.Retry(ctx, "a change of namespaces is held up; retrying", sweepRest, func(done bool, trouble string) {
		s.report(plan.RenamingReport{Sweep: renaming.Sweep, Done: done, Trouble: trouble})
	})
}

// sweep deletes the keys on one server that the patterns' change would revive.
func (s *sweeper) sweep(ctx context.Context, place routing.Place, patterns []diff.Renaming) error {
	client := bulk.NewClient()
	defer client.Close()
	visit := func(keys [][]byte) error {
		var requests []pool.Request
		for _, key := range keys {
			if slices.ContainsFunc(patterns, func(r diff.Renaming) bool { return r.Revives(key) }) {
				purge := store.For(place.Pool.Protocol).Purge([]string{string(key)})[0] // a Cluster takes one slot at a time
				requests = append(requests, pool.Request{Wire: purge.Wire, Shape: purge.Shape})
			}
		}
		switch {
		case len(requests) == 0:
			return nil
		case !s.Attached(): // the fleet may be using these names by now
			return feature.ErrDetached
		}
		return bulk.Use(ctx, client, place, func(server bulk.Server) error { return server.Blame(deleteAll(ctx, server.Conn, requests)) })
	}
	return bulk.ScanAny(ctx, place, visit)
}

func deleteAll(ctx context.Context, conn *pool.Conn, requests []pool.Request) error {
	var refusal error
	err := conn.Each(ctx, requests, func(_ int, reply []byte, failed bool) {
		if failed && refusal == nil {
			refusal = fmt.Errorf("it refused a delete: %.100q", bytes.TrimSpace(reply))
		}
	})
	return cmp.Or(err, refusal)
}
