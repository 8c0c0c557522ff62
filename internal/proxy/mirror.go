package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A loop may have this much waiting on one server of a mirror. More is dropped.
const (
	maxMirroredCalls = 4096
	maxMirroredBytes = 4 << 20
)

// mirror sends a request's mirrored keys to their mirrors. Nobody waits for the
// replies: no client, and no barrier.
func (s *session) mirror(req *protocol.Request) {
	if s.routes.mirrored && len(req.Keys) > 0 {
		s.sendToMirrors(req)
	}
}

func (s *session) sendToMirrors(req *protocol.Request) {
	if req.Command.Split == protocol.NoSplit || len(req.Keys) == 1 {
		from, to := s.mirrorOf(req, req.Keys[0])
		if to == nil {
			return
		}
		for _, key := range req.Keys[1:] {
			if s.routes.locate(from.mirror, key) != to {
				from.stats.mirrorDrops++
				return
			}
		}
		from.sendToMirror(to, req, req.Keys, req.Wire)
		return
	}
	for position, key := range req.Keys {
		if from, to := s.mirrorOf(req, key); to != nil {
			from.sendToMirror(to, req, req.Keys[position:position+1], s.codec.AppendSubset(nil, req, []int{position}))
		}
	}
}

// mirrorOf returns a key's pool and, if the request is mirrored, its second server.
func (s *session) mirrorOf(req *protocol.Request, key []byte) (from *poolRoutes, to *serverRoute) {
	from = s.routes.pools[s.home.table.Route(key).Index]
	if from.mirror == nil || !mirrors(from.table.Mirror, req.Command) || !from.table.Mirrors(key) {
		return from, nil
	}
	return from, s.routes.locate(from.mirror, key)
}

func mirrors(mirror *routing.Mirror, command *protocol.Command) bool {
	if command.Is(protocol.Write) {
		return mirror.Writes
	}
	return mirror.Reads
}

func (p *poolRoutes) sendToMirror(to *serverRoute, req *protocol.Request, keys [][]byte, wire []byte) {
	if calls, bytes := to.backend.Backlog(); calls >= maxMirroredCalls || bytes >= maxMirroredBytes || !to.Available() {
		p.stats.mirrorDrops++
		return
	}
	p.stats.mirrored++
	call := &pool.Call{} // with nobody to tell, its reply is dropped as it arrives
	expect(call, req.Command, keys)
	call.Prelude = req.Prelude
	to.backend.Send(call, wire)
}
