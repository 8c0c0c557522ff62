// Package memcachemove treats a moving key's new owner as a copy of the old one,
// until the table switches.
//
// A copy changes only by a store.Fill, so each of its versions was read later than
// the one before it. A write runs on the old owner, and is answered once the copy
// has a version that was read after it. If that fails the write gets an error, and
// the copy keeps the last value that was acknowledged.
//
// A request that comes late finds its token gone, and does nothing. The exception
// is the one that makes a token for a key with no copy, by putting a placeholder: an
// empty item, which a client would take for a value. It expires at a time on the
// server's own clock, so once that has passed it is gone, or is dead on arrival.
// A proxy that cannot tell what became of one reports a failure, and the leader does
// not switch until plan.PlaceholderLife after the last failure or departure.
package memcachemove

import (
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type mover struct{ noteFailure func(cause error) }

// New returns the mover for memcached pools. It calls noteFailure, from any goroutine,
// before it ends a fill that failed at the new owner.
func New(noteFailure func(cause error)) move.Mover { return mover{noteFailure} }

// Stage implements move.Mover.
func (m mover) Stage(env stage.Env, phase plan.Phase, moves move.Map, next stage.Handler) stage.Stage {
	if phase != plan.PhaseAnnounced && phase != plan.PhaseCopying {
		return nil
	}
	return &mirror{env: env, moves: moves, next: next, noteFailure: m.noteFailure, creates: phase == plan.PhaseCopying, clocks: map[routing.Place]*clock{}}
}

// maxRounds bounds the tries at a key whose placeholder keeps vanishing.
const maxRounds = 32
