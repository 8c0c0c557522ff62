package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A refusal is why a request is not sent.
type refusal struct {
	kind    protocol.ErrorKind
	message string
}

var (
	noPool      = refusal{protocol.ServerError, "the routing table has no pool for this listener"}
	detached    = refusal{protocol.ServerError, command.DetachedMessage}
	reservedKey = refusal{protocol.ClientError, "keys that start with " + protocol.ReservedPrefix + " are reserved for the proxy"}
	crossServer = refusal{protocol.CrossServer, "Keys in request don't hash to the same slot"}
	heldTooLong = refusal{protocol.ServerError, "timed out waiting for the key to change servers; the request was not sent"}
	unhandled   = refusal{protocol.ClientError, "this proxy does not support that command here"}
)

// reject refuses a request that was never sent.
func (s *session) reject(req *protocol.Request, why *refusal) {
	if s.home != nil {
		s.home.stats.countLocal(true)
	}
	switch {
	case s.parser.Binary && len(req.Keys) > 1:
		for _, ticket := range memcache.Tickets(req.Echo) {
			s.queueAnswer(s.inBinary(ticket, s.errorReply(why.kind, why.message)))
		}
	case !req.Quiet:
		s.answer(s.errorReply(why.kind, why.message))
	}
}

// errorReply is valid until the worker's scratch space is next used.
func (s *session) errorReply(kind protocol.ErrorKind, message string) []byte {
	s.worker.scratch = s.codec.AppendError(s.worker.scratch[:0], kind, message)
	return s.worker.scratch
}

// writtenKeys are the keys of a write on the plain path, kept only for a pool
// that has a stage.WriteObserver.
type writtenKeys struct {
	bytes []byte
	ends  []int
}

func (p *part) rememberWrite(key []byte) {
	if p.server.pool.observer != nil && !p.claimed && p.request.command.Is(protocol.Write) {
		p.observed = true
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
	p.observed = false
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
	if state := r.session.redis; state != nil && state.MayCache() {
		return failed
	}
	codec, exchange := r.session.codec, &p.call.Exchange
	var misses []byte
	switch {
	case exchange.Shape == protocol.Meta:
		misses = p.metaMiss
	case r.session.resp3:
		misses = resp.Version(3).Misses(nil, exchange.Shape, exchange.Keys)
	default:
		misses = codec.AppendMisses(nil, exchange.Shape, exchange.Keys)
	}
	exchange.Restart()
	_, _, _ = codec.Scan(exchange, misses) // for the sizes of the items
	p.call.Lookup = false
	bound.stats.failedAsMisses += uint64(p.values())
	return pool.NewReply(misses, nil)
}
