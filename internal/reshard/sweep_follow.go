package reshard

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

const (
	// roundsInAHold is how many times shorter than a hold a round must be, since the
	// hold also has its barriers and the end of the round before.
	roundsInAHold = 3
	// A sweep that has had no such round in so many, and in so long, never will.
	maxSlowRounds, maxSlowTime = 10, 30 * time.Second
	// maxRestarts bounds the attempts that fail after they have begun to copy.
	maxRestarts = 10
	// maxFrozen bounds the hash tags in a plan.
	maxFrozen = 256
)

// followState is a Sweep's decisions about its Follow job.
type followState struct {
	follower *Job
	// abandoned has the abandoned sources that may yet come back.
	abandoned []move.Server
	holdLimit time.Duration

	caughtUp   bool
	slowRounds int
	slowFor    time.Duration
	restarts   int
}

// Work returns the servers and keys of the Follow job.
func (s *Sweep) Work() move.Work {
	work, indexes := move.Work{Sources: s.follower.sources}, map[*diff.Node]int{}
	for _, node := range s.change.Nodes {
		if getsRedisKeys(node) {
			indexes[node] = len(work.Destinations)
			work.Destinations = append(work.Destinations, move.Server{Node: node, Place: node.New})
		}
	}
	work.Leaves = func(source *diff.Node, key []byte) (int, bool) {
		fate, to := s.change.Fate(source, key)
		if fate != diff.Leaves {
			return 0, false
		}
		return indexes[s.change.Node(to)], true
	}
	work.Arrives = func(destination *diff.Node, key []byte) bool {
		fate, _ := s.change.Fate(destination, key)
		return fate == diff.Stray
	}
	return work
}

// RoundIsDue is false in a hold, but for its last copies. An earlier round would
// only delay those, and after them the table may switch at any moment.
func (s *Sweep) RoundIsDue(held bool, holdID string) bool {
	return !held || holdID != "" && holdID != s.report.FinishedHold
}

// FinishRound takes in a round that began under a plan with holdID, which may be empty.
func (s *Sweep) FinishRound(round move.Round, holdID string, took time.Duration) {
	s.follower.failures, s.follower.trouble = 0, ""
	s.report.ToFreeze = s.tagsOf(round.ToFreeze)
	switch {
	case len(s.report.ToFreeze) > maxFrozen:
		s.report.ToFreeze = nil
		s.Refuse(fmt.Sprintf("over %d large keys are written all the time; move fewer at a time", maxFrozen))
	case !round.Whole:
		s.caughtUp = false
	case holdID != "":
		s.caughtUp = true
		s.FinishHold(holdID)
	case took <= s.holdLimit/roundsInAHold:
		s.caughtUp, s.slowRounds, s.slowFor = true, 0, 0
	case !s.caughtUp:
		if s.slowRounds, s.slowFor = s.slowRounds+1, s.slowFor+took; s.slowRounds >= maxSlowRounds && s.slowFor >= maxSlowTime {
			s.Refuse(fmt.Sprintf("the moving keys change so fast that copying the changes takes %v, too long for a hold of %v; "+
				"raise the pool's timeout in an edit of its own, or apply again under less load", took.Round(time.Millisecond), s.holdLimit))
		}
	}
}

// FinishHold tells the leader that nothing is left to copy in the hold with that ID.
func (s *Sweep) FinishHold(holdID string) { s.report.FinishedHold = holdID }

func (s *Sweep) tagsOf(keys []move.Key) (tags []plan.TagDigest) {
	for _, key := range keys {
		for _, pool := range s.change.Old.Pools {
			if s.change.MovesIn(pool) && s.change.Node(routing.Place{Pool: pool, Server: pool.Place(key.Name)}) == key.Source {
				tags = append(tags, plan.DigestTag(pool, key.Name))
			}
		}
	}
	slices.Sort(tags)
	return slices.Compact(tags)
}

// StartOver follows the end of an attempt.
func (s *Sweep) StartOver() { s.caughtUp, s.report.ToFreeze, s.report.Scanned = false, nil, 0 }

// FinishAttempt takes in the error that ended one. opened means that every server
// had answered it.
func (s *Sweep) FinishAttempt(err error, opened bool, now time.Duration) {
	job := s.follower
	if opened {
		s.restarts++
		job.failures = 0
	}
	pass := Pass{WorkErr: err}
	if blamed, ok := errors.AsType[*bulk.ServerError](err); ok {
		node := s.change.Node(blamed.Place)
		if node != job.Node {
			job.failures = 0
		}
		// A source can be abandoned, but not if it is to get keys too.
		if job.Node, job.Place = node, blamed.Place; !node.Destination && !errors.Is(err, move.ErrImpossible) {
			pass = Pass{ScanErr: err}
		}
	}
	if s.Finish(job, pass, now); s.restarts > maxRestarts {
		s.Refuse("keys cannot be moved, as the copying keeps having to start over: " + job.trouble)
	}
}
