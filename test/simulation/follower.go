package simulation

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	moving "github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/reshard/redismove"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

var errCutOff = errors.New("the sweep was stopped")

// A followerSabotage takes a step out of the copying, from outside.
type followerSabotage struct {
	// A command's word is sent as another, of the same length.
	word, sentAs   string
	keepsCopies    bool
	skipsLastRound bool
}

// loseConnection has a Redis sweep start over. A batch on its way may yet arrive.
func loseConnection(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return p.sweep != nil && p.sweep.follows && p.sweep.routine != nil })
	if !ok || !p.sweep.routine.next.isBatch() && !w.oneIn(8) {
		return false
	}
	w.logf("the sweep of %s loses a connection", p.id)
	w.seen["copying started over"]++
	w.orphans, p.sweep.routine = append(w.orphans, p.sweep.routine), nil
	p.sweep.StartOver()
	w.store.member(p).Reshard = p.sweep.Report()
	return true
}

func (p *packet) isBatch() bool { return bytes.Contains(p.wire, []byte("RESTORE")) }

// stepFollower takes a Redis sweep some round trips on.
func (p *proxy) stepFollower() {
	w, s := p.world, p.sweep
	if s.routine == nil && len(s.dead) == 0 {
		s.routine = w.startRoutine(func(ctx context.Context) error { return p.attempt(ctx, s) })
	}
	for trips := 1 + w.random.IntN(12); trips > 0 && s.routine != nil; trips-- {
		next := s.routine.next
		passes := next.wire == nil || p.reaches(next.server)
		if next.wire != nil {
			next.wire = bytes.ReplaceAll(next.wire, []byte(w.follower.word), []byte(w.follower.sentAs))
			w.logf("the sweep of %s sends %s %s (arrives: %v)", p.id, next.server.name, brief(next.wire), passes)
		}
		if w.advance(s.routine, passes); s.routine.next != nil {
			if s.routine.next.isBatch() {
				break // so that it can be lost
			}
			continue
		}
		w.seen["copying started over"]++
		w.logf("the sweep of %s starts over: %v", p.id, s.routine.err)
		s.routine = nil
		s.StartOver()
		isSource := func(source moving.Server) bool {
			return source.Node.Address == next.server.addr && !source.Node.Destination
		}
		if !passes && slices.ContainsFunc(s.Work().Sources, isSource) && w.oneIn(5) {
			s.dead = []string{next.server.addr}
			w.logf("the sweep of %s gives up on %s", p.id, next.server.name)
		}
	}
	report := s.Report()
	report.Dead = s.dead
	w.store.member(p).Reshard = report
}

// attempt is the routine of a Follow job. The world stands still while it runs.
func (p *proxy) attempt(ctx context.Context, s *sweep) error {
	w, work := p.world, s.Work()
	work.Sources, work.AtOnce, work.Batch = slices.Clone(work.Sources), 1, 100
	for _, servers := range [][]moving.Server{work.Sources, work.Destinations} {
		for i := range servers {
			servers[i].Place = w.relayed(servers[i].Place)
		}
	}
	work.Pace = func(_ context.Context, _ *diff.Node, _, copied int) error {
		w.seen["swept key"] += copied
		return nil
	}
	work.CheckAttached = func() error {
		if !slices.Contains(w.proxies, p) || p.sweep != s {
			return errCutOff
		}
		return nil
	}
	if w.follower.keepsCopies {
		work.Arrives = func(*diff.Node, []byte) bool { return false }
	}
	attempt := redismove.New().Follow(work)
	defer attempt.Close()
	if err := attempt.Open(ctx); err != nil {
		return err
	}
	if err := attempt.Fill(ctx); err != nil {
		return err
	}
	for w.yield() {
		r := p.current().view.Plan.Reshard
		if r == nil || !s.RoundIsDue(r.Phase == plan.PhaseHold, r.HoldID) {
			continue
		}
		if w.follower.skipsLastRound && r.HoldID != "" {
			s.FinishHold(r.HoldID)
			continue
		}
		round, err := attempt.CatchUp(ctx)
		if err != nil {
			return err
		}
		s.FinishRound(round, r.HoldID, 0)
	}
	return errCutOff
}

// yield has a routine wait for its next turn, and reports false if it is cut off.
func (c *cluster) yield() bool {
	turn := &packet{server: c.servers[0], passes: make(chan bool)}
	c.packets <- turn
	return <-turn.passes
}
