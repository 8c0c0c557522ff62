package proxy

import (
	"math/rand/v2"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	maxWeighedAtOnce = 4096
	// weighingMargin is how many times the expected reply must fit for the rest
	// of the values to go unweighed.
	weighingMargin = 8
)

// A weighing precedes a long MGET that stays whole. Redis answers nobody while it
// builds a reply, so it is not asked for one that the client has no room for.
// Values are weighed in a random order, in growing rounds, until the answer is clear.
type weighing struct {
	part    *part
	keys    [][]byte
	weighed int // the first so many keys
	bytes   int
	pending int
	timeout *pool.Error
}

// weigh sends the request's one part, which waits in unsent, or else fails it.
func (r *request) weigh() {
	s, p := r.session, r.parts[0]
	r.pending++
	w := &weighing{part: p, keys: s.worker.newOp(s.routeTo(p.server), stage.Client{}, r.unsent[0]).Keys}
	w.startRound(pacedPartKeys)
}

func (w *weighing) startRound(size int) {
	var wire []byte
	for w.pending < size && w.weighed < len(w.keys) {
		rest := w.keys[w.weighed:]
		chosen := rand.N(len(rest))
		rest[0], rest[chosen] = rest[chosen], rest[0]
		w.pending++
		w.weighed++
		wire = resp.AppendCommand(wire[:0], []byte("STRLEN"), rest[0])
		w.part.server.Send(stage.Client{}, wire, protocol.Single, w.heard)
	}
}

// heard takes an error reply for no bytes, as MGET gives nil for a key of another type.
func (w *weighing) heard(result stage.Result) {
	r := w.part.request
	if result.Err == nil {
		var length protocol.Exchange
		_, _, _ = r.session.codec.Scan(&length, result.Reply) // the pool has checked it
		w.bytes += int(length.Count)
	} else if result.Err.Failure == pool.Timeout {
		w.timeout = result.Err
	}
	if w.pending--; w.pending == 0 {
		w.endRound()
	}
}

func (w *weighing) endRound() {
	r := w.part.request
	s := r.session
	room := overdraft * s.worker.limits.ClientBuffer
	switch {
	case w.timeout != nil: // the client has waited long enough
		r.unsent, s.flow.paced = nil, nil
		s.flow.awaited += w.part.values()
		w.part.Receive(pool.NewReply(nil, w.timeout))
	case w.bytes > room:
		r.failure = errReplyTooLarge
		r.sendPaced()
	case w.weighed == len(w.keys) || w.bytes/w.weighed*len(w.keys) < room/weighingMargin:
		r.sendPaced()
	default:
		w.startRound(min(w.weighed, maxWeighedAtOnce))
		return
	}
	r.partDone()
}
