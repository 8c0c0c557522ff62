package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A loop may have this much waiting on one server of a mirror. More is dropped.
// Nobody waits for the replies: no client, and no barrier.
const (
	maxMirroredCalls = 4096
	maxMirroredBytes = 4 << 20
)

// mirrorWhole mirrors a request that is not split.
func (p *poolRoutes) mirrorWhole(req *protocol.Request) {
	if len(req.Keys) == 0 || !p.mirrors(req.Command, req.Keys[0]) {
		return
	}
	to := p.mirror.locate(req.Keys[0])
	for _, key := range req.Keys[1:] {
		if p.mirror.locate(key) != to || p.table.NamespaceOf(key) != nil {
			p.stats.mirrorDrops++
			return
		}
	}
	p.sendToMirror(to, req, req.Keys, req.Wire)
}

// mirrorKey mirrors one key of a split request.
func (p *poolRoutes) mirrorKey(codec protocol.Codec, req *protocol.Request, position int) {
	if key := req.Keys[position]; p.mirrors(req.Command, key) {
		p.sendToMirror(p.mirror.locate(key), req, req.Keys[position:position+1], codec.AppendSubset(nil, req, []int{position}))
	}
}

// mirrors leaves out the keys of namespaces, which no invalidation would reach there.
func (p *poolRoutes) mirrors(command *protocol.Command, key []byte) bool {
	if p.table.NamespaceOf(key) != nil {
		return false
	}
	if command.Is(protocol.Write) {
		return p.table.Mirror.Writes && p.table.Mirrors(key)
	}
	return p.table.Mirror.Reads && p.table.Mirrors(key)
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
