package namespace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	maxServersAtOnce = 8
	retryPause       = time.Second
	maxTrouble       = 1 << 10
)

var errDetached = errors.New("this proxy has lost contact with its fleet")

// A sweeper is one proxy's part in a plan.Renaming.
type sweeper struct {
	feature.Host
	woken wakeup.Signal

	mu     sync.Mutex
	job    job
	cancel context.CancelFunc // ends the work on the last job
}

// A job starts over with each table, since a Cluster may have moved keys past the scan.
type job struct {
	renaming *plan.Renaming // nil if there is nothing to do
	table    *routing.Table
}

func (j job) sweep() string {
	if j.renaming == nil {
		return ""
	}
	return j.renaming.Sweep
}

func newSweeper(host feature.Host) *sweeper {
	return &sweeper{Host: host, woken: wakeup.New(), cancel: func() {}}
}

func (s *sweeper) follow(view *plan.View, _ <-chan struct{}) <-chan struct{} {
	next := job{view.Plan.Renaming, view.Table}
	if next.renaming == nil {
		next = job{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if next.sweep() != s.job.sweep() || next.table != s.job.table {
		s.cancel()
		s.job = next
		s.woken.Send()
	}
	return nil
}

func (s *sweeper) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.woken:
		}
		work, cancel := context.WithCancel(ctx)
		s.mu.Lock()
		j := s.job
		s.cancel = cancel
		s.mu.Unlock()
		if s.report(plan.RenamingReport{Sweep: j.sweep()}); j.renaming != nil && j.renaming.Sweeper == s.ID {
			s.persist(work, j)
		}
		cancel()
	}
}

func (s *sweeper) report(report plan.RenamingReport) {
	s.Report(func(m *plan.Member) { m.Renaming = report })
}

// persist sweeps every server, until all are done or ctx ends.
func (s *sweeper) persist(ctx context.Context, j job) {
	var mu sync.Mutex
	left := map[routing.Place][]diff.Renaming{}
	for _, changed := range j.renaming.Patterns {
		if p := j.table.Pool(changed.Pool); p != nil {
			for i := range p.Servers {
				left[routing.Place{Pool: p, Server: i}] = append(left[routing.Place{Pool: p, Server: i}], changed)
			}
		}
	}
	for warned := false; ; warned = true {
		places, patterns := slices.Collect(maps.Keys(left)), maps.Clone(left)
		err := bulk.Each(places, maxServersAtOnce, func(place routing.Place) error {
			err := s.sweep(ctx, place, patterns[place])
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				delete(left, place)
			}
			return err
		})
		switch {
		case ctx.Err() != nil:
			return
		case err == nil:
			s.report(plan.RenamingReport{Sweep: j.sweep(), Done: true})
			return
		case !warned:
			s.Log.Warn("a change of namespaces is held up; retrying", zap.Error(err))
		}
		trouble := err.Error()
		s.report(plan.RenamingReport{Sweep: j.sweep(), Trouble: strings.ToValidUTF8(trouble[:min(len(trouble), maxTrouble)], "?")})
		wakeup.Sleep(ctx, retryPause)
	}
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
			return errDetached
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
