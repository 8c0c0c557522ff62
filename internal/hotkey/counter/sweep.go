package counter

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const maxServersAtOnce = 8

var errChanging = errors.New("a counter keeps changing while it is folded")

// A sweeper folds all the counters under the prefixes that an edit ends.
type sweeper struct {
	feature.Host
	*feature.SweepRunner
}

// follow has the barrier wait for a sweep that is called off, so that it meets no reshard.
func (s *sweeper) follow(view *plan.View, _ <-chan struct{}) <-chan struct{} {
	c := view.Plan.Counters
	if c.Sweeper != s.ID || c.Sweep == "" {
		return s.Assign(feature.Sweep{Work: func(context.Context) { s.report(plan.FoldReport{}) }})
	}
	s.Assign(feature.Sweep{ID: c.Sweep, Table: view.Table, Work: func(ctx context.Context) {
		s.report(plan.FoldReport{Sweep: c.Sweep})
		s.Retry(ctx, "split counters cannot be made whole; retrying",
			func() error { return s.sweep(ctx, view.Table, c.Folding) },
			func(done bool, trouble string) {
				s.report(plan.FoldReport{Sweep: c.Sweep, Done: done, Trouble: trouble})
			})
	}})
	return nil
}

func (s *sweeper) report(report plan.FoldReport) {
	s.Report(func(m *plan.Member) { m.Folding = report })
}

// sweep folds every counter. After that no part has a head, so a second pass deletes those
// that were left behind by an eviction, or by a proxy that died.
func (s *sweeper) sweep(ctx context.Context, table *routing.Table, ended []diff.CounterPrefix) error {
	client := bulk.NewClient()
	defer client.Close()
	prefixes := map[*routing.Pool][]string{}
	var places []routing.Place
	for _, c := range ended {
		p := table.Pool(c.Pool)
		for i := 0; prefixes[p] == nil && i < len(p.Servers); i++ {
			places = append(places, routing.Place{Pool: p, Server: i})
		}
		prefixes[p] = append(prefixes[p], c.Prefix)
	}
	for _, visit := range []func(*pass, [][]byte) error{(*pass).foldAll, (*pass).removeParts} {
		err := bulk.Each(places, maxServersAtOnce, func(place routing.Place) error {
			p := &pass{s, ctx, client, place}
			return bulk.ScanAny(ctx, place, func(keys [][]byte) error {
				return visit(p, slices.DeleteFunc(keys, func(key []byte) bool { return !protocol.HasAnyPrefix(key, prefixes[place.Pool]...) }))
			})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// A pass goes over one server's keys.
type pass struct {
	*sweeper
	ctx    context.Context
	client *pool.Client
	place  routing.Place
}

// batch sends what work gives it to one server, and waits for the replies.
func (p *pass) batch(place routing.Place, work func(store.Sender)) error {
	if !p.Attached() { // the fleet may have moved on
		return feature.ErrDetached
	}
	return bulk.Use(p.ctx, p.client, place, func(server bulk.Server) error {
		batch := store.NewBatch(p.ctx, server.Conn)
		work(batch)
		return server.Blame(batch.Flush())
	})
}

// run is a site's.
func (p *pass) run(key []byte, request store.Request, then func(store.Reply)) {
	place, reply := routing.Place{Pool: p.place.Pool, Server: p.place.Pool.Place(key)}, &store.Reply{}
	if err := p.batch(place, func(to store.Sender) { request.Run(to, func(r store.Reply) { reply = kept(r) }) }); err != nil {
		reply = &store.Reply{Outcome: store.Unanswered, Err: err}
	} else {
		reply.Err = bulk.Blame(place, reply.Err)
	}
	then(*reply)
}

// foldAll is done once it has seen each key whole.
func (p *pass) foldAll(keys [][]byte) error {
	at := site{p.place.Pool, store.CountersFor(p.place.Pool.Protocol), p.run}
	keys = slices.DeleteFunc(keys, func(key []byte) bool { return protocol.IsVersioned(key) || at.pool.Place(key) != p.place.Server })
	for round := 0; len(keys) > 0; round++ {
		if round > maxRounds {
			return errChanging
		}
		var split [][]byte
		var heads []*head
		var refusal error
		err := p.batch(p.place, func(to store.Sender) {
			for _, key := range keys {
				at.counters.Inspect(key).Run(to, func(reply store.Reply) {
					if h := parseHead(reply.Value); h != nil {
						split, heads = append(split, key), append(heads, h)
					}
					refusal = cmp.Or(refusal, reply.Err)
				})
			}
		})
		err = cmp.Or(err, bulk.Blame(p.place, refusal))
		for i := 0; i < len(split) && err == nil; i++ {
			at.fold(split[i], heads[i], func(f folding) {
				if f.failure != nil {
					err = f.failure.Err
				}
			})
		}
		if keys = split; err != nil {
			return err
		}
	}
	return nil
}

func (p *pass) removeParts(keys [][]byte) error {
	keys = slices.DeleteFunc(keys, func(key []byte) bool {
		_, version := protocol.CutVersion(key)
		return string(version) != protocol.CounterPart
	})
	if len(keys) == 0 {
		return nil
	}
	return p.batch(p.place, func(to store.Sender) {
		for _, key := range keys {
			store.For(p.place.Pool.Protocol).Purge([]string{string(key)})[0].Run(to, nil)
		}
	})
}
