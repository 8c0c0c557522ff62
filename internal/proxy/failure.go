package proxy

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// errDetachedInFlight replaces a reply that comes after the lease has ended. The
// fleet no longer waits for this proxy, so the key may have another server by then.
var errDetachedInFlight = &pool.Error{Failure: pool.Disconnected, Message: detached.message + "; the request may have taken effect"}

// refusing reports whether nothing vouches for the plan any more.
func (w *worker) refusing() bool { return w.loop.Now() >= w.serveUntil }

// A lapse is the first request's finding that a deadline has passed.
type lapse struct{ deadline, found time.Duration }

// awaitVouching parks the session for the first moments of a lapse. A process that
// was paused needs that long to ask whether its plan still stands.
func (s *session) awaitVouching() bool {
	const patience, retry = 250 * time.Millisecond, 5 * time.Millisecond
	w, now := s.worker, s.worker.loop.Now()
	if w.lapse.deadline != w.serveUntil {
		w.lapse = lapse{w.serveUntil, now}
	}
	if now >= w.lapse.found+patience {
		return false
	}
	s.flow.deferred, w.held[s] = true, struct{}{}
	w.loop.ScheduleBy(&w.holdTimer, now+retry)
	return true
}

// writtenKeys are the keys of a write on the plain path, kept only for a pool
// that has a stage.WriteObserver.
type writtenKeys struct {
	bytes []byte
	ends  []int
}

func (p *part) remember(key []byte) {
	if p.server.pool.observer != nil && !p.claimed && p.request.command.Is(protocol.Write) {
		p.watched = true
		p.written.bytes = append(p.written.bytes, key...)
		p.written.ends = append(p.written.ends, len(p.written.bytes))
	}
}

// settleWrite tells the observer if the write's outcome is unknown.
func (p *part) settleWrite(err *pool.Error) {
	if err != nil && err.MayHaveRun() {
		start := 0
		for _, end := range p.written.ends {
			p.server.pool.observer.OutcomeUnknown(p.server.index, p.written.bytes[start:end])
			start = end
		}
	}
	p.watched = false
	p.written = writtenKeys{p.written.bytes[:0], p.written.ends[:0]}
	if cap(p.written.bytes) > maxKeptKeyBytes {
		p.written = writtenKeys{}
	}
}

// rememberMiss prepares the miss of a meta command, which echoes some of its words.
func (p *part) rememberMiss(req *protocol.Request) {
	if p.server.pool.table.OnReadError == routing.ReadErrorMiss && req.Command.Is(protocol.Lookup) {
		p.metaMiss = new(memcache.MetaItem).AppendMeta(p.metaMiss[:0], req.Args)
	}
}

// missInstead turns a failed read into misses, if the pool asks for that.
func (p *part) missInstead(failed pool.Reply) pool.Reply {
	r, bound := p.request, p.server.pool
	if bound.table.OnReadError != routing.ReadErrorMiss || !r.command.Is(protocol.Lookup) ||
		r.command.Is(protocol.Write) || failed.Err.Failure == pool.TooLarge {
		return failed
	}
	// No server would ever tell such a client to forget the miss.
	if state := r.session.commands; state != nil && state.MayCache() {
		return failed
	}
	codec, exchange := r.session.codec, &p.call.Exchange
	var misses []byte
	switch {
	case exchange.Shape == protocol.Meta:
		misses = p.metaMiss
	case r.session.resp3:
		misses = resp.AppendRESP3Misses(nil, exchange.Shape, exchange.Keys)
	default:
		misses = codec.AppendMisses(nil, exchange.Shape, exchange.Keys)
	}
	exchange.Restart()
	_, _, _ = codec.Scan(exchange, misses) // for the sizes of the items
	p.call.Lookup = false
	bound.stats.failedAsMisses += uint64(p.values())
	return pool.NewReply(misses, nil)
}
