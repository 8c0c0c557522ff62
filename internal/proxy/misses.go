package proxy

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The way of a read on a pool that has a stage.MissWatcher. It is sent as any other, and
// becomes an op only if it misses. Later writes of its keys wait for it, as for a claimed one.

func (p *poolRoutes) watches(read *protocol.Command) bool {
	return p.watcher != nil && p.watcher.Watches(read)
}

// watched reports whether some key is in such a pool, where writes are held back.
func (a *admission) watched() bool {
	return slices.ContainsFunc(a.keys, func(at location) bool { return at.server.pool.watcher != nil })
}

func (p *part) watch(wire []byte) {
	if p.watched = (!p.claimed || p.steered) && p.server.pool.watches(p.request.command); p.watched {
		p.asked = append(p.asked[:0], wire...)
	}
}

// handOverMisses reports whether the watcher has the reply, and will give the part another.
func (p *part) handOverMisses(reply pool.Reply) bool {
	wire, exchange := p.asked, &p.call.Exchange
	if p.watched = false; cap(wire) > maxKeptKeyBytes {
		p.asked = nil
	}
	if reply.Err != nil || exchange.Failed || exchange.Misses == 0 && (exchange.Shape != protocol.Meta || !memcache.IsLeased(reply.Bytes())) {
		return false
	}
	s, to := p.request.session, p.server.pool
	op := s.worker.newOp(s.routeTo(p.server), s.Client(), wire)
	op.Owner = to.table.Place(op.Keys[0])
	exchange.Restart()
	to.watcher.Missed(op, stage.Result{Reply: reply.Bytes()}, p.receiveResult)
	return true
}
