package proxy

import (
	"hash/maphash"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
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

func (s *session) guardKey(key []byte) guardKey { return guardKey{s, maphash.Bytes(guardSeed, key)} }

// overtakes reports whether req could pass a guarded request on the same key.
func (s *session) overtakes(req *protocol.Request, a *admission) bool {
	if a.script || a.verdict == stage.Claim && s.worker.guards[s.guardKey(anyClaimedKey)].written {
		return true
	}
	return slices.ContainsFunc(req.Keys, func(key []byte) bool {
		g := s.worker.guards[s.guardKey(key)]
		return g.written || g.holders > 0 && req.Command.Is(protocol.Write)
	})
}

func (r *request) guard(key []byte) {
	s := r.session
	id := s.guardKey(key)
	s.worker.guards[id] = guard{holders: s.worker.guards[id].holders + 1, written: r.command.Is(protocol.Write)}
	r.guarding, r.guarded = true, append(r.guarded, id.hash)
	s.guards++
}

func (r *request) releaseGuards() {
	s := r.session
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
	s.guards -= len(r.guarded)
	r.guarding, r.guarded = false, emptied(r.guarded)
}
