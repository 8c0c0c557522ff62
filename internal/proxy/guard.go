package proxy

import (
	"hash/maphash"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// guardKey is a key on which a session has a request in flight that a later one
// could overtake: a claimed one, or one that a Cluster may have sent again. Two
// keys with one hash only wait for each other needlessly.
type guardKey struct {
	session *session
	hash    uint64
}

type guard struct {
	holders int
	written bool
}

var guardSeed = maphash.MakeSeed()

// anyClaimedKey is what a script guards in place of the keys that it does not name.
var anyClaimedKey = []byte(protocol.ReservedPrefix)

func (s *session) guardKey(key []byte) guardKey {
	_, key = placement.CutRoutingPrefix(key) // with it and without may be one key
	return guardKey{s, maphash.Bytes(guardSeed, key)}
}

// overtakes reports whether req could pass a guarded request on the same key.
func (s *session) overtakes(req *protocol.Request, a *admission) bool {
	if a.script || req.Command.Is(protocol.Write) {
		s.enterGuards()
	} else if s.entered == 0 {
		return false
	}
	if a.script || (a.verdict == stage.Claim || a.watched()) && s.worker.guards[s.guardKey(anyClaimedKey)].written {
		return true
	}
	return slices.ContainsFunc(req.Keys, func(key []byte) bool {
		g := s.worker.guards[s.guardKey(key)]
		return g.written || g.holders > 0 && req.Command.Is(protocol.Write) || s.home.namespaced && s.namespaceWritten(key)
	})
}

// guard makes later requests on the key wait. Reads do not wait for each other, so
// theirs stay out of the worker's map until a write follows them.
func (r *request) guard(key []byte) {
	s := r.session
	id := s.guardKey(key)
	r.guarding, r.guarded = true, append(r.guarded, id.hash)
	s.guards++
	if r.command.Is(protocol.Write) {
		r.enter(id, true)
	}
	if s.home.namespaced {
		r.guardNamespace(key)
	}
}

func (r *request) enter(id guardKey, written bool) {
	s := r.session
	g := s.worker.guards[id]
	s.worker.guards[id] = guard{holders: g.holders + 1, written: g.written || written}
	r.entered = true
	s.entered++
}

// enterGuards puts those of the session's reads in the map.
func (s *session) enterGuards() {
	for r := s.head; r != nil && s.entered < s.guards; r = r.next {
		if r.guarding && !r.entered {
			for _, hash := range r.guarded {
				r.enter(guardKey{s, hash}, false)
			}
		}
	}
}

func (r *request) releaseGuards() {
	s := r.session
	if r.entered {
		for _, hash := range r.guarded {
			id := guardKey{s, hash}
			g := s.worker.guards[id]
			if g.holders--; g.holders == 0 {
				delete(s.worker.guards, id)
				s.endWait(awaitingKey)
			} else {
				s.worker.guards[id] = g
			}
		}
		s.entered -= len(r.guarded)
	}
	s.guards -= len(r.guarded)
	r.guarding, r.entered, r.guarded = false, false, emptied(r.guarded)
}
