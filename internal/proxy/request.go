package proxy

import (
	"time"
	"unsafe"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/commands"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// request is a client's place in line for one reply. With hundreds in flight,
// cache misses are most of what one costs outside the kernel. So here and in part,
// what a plain request uses comes first, and a flag says when the rest is in use.
type request struct {
	session *session
	next    *request
	command *protocol.Command
	stats   *poolCounters
	since   time.Duration
	trace   *trace // nil while the slow log is off

	failure   *pool.Error // the first that any part met
	pending   int         // parts not yet answered
	failed    bool        // a part's reply is an error
	silent    bool        // the backend's reply is not for the client
	endsBatch bool        // the last of the requests that came in one read
	finished  bool
	split     bool         // it has parts
	guarding  bool         // it has guarded
	reply     buffer.Queue // kept here until earlier requests have finished

	whole part // the only part, unless the request is split

	parts   []*part      // one for each server
	order   []int32      // for each key, the index of its part
	unsent  [][]byte     // the requests of the last parts, while they are paced
	via     commands.Via // for those
	sending bool         // inside sendPaced
	guarded []uint64     // hashes of the keys that later requests must wait for
}

// The bytes at the front of a request that a plain one uses: to be delivered,
// and in all.
const (
	deliverySize     = unsafe.Offsetof(request{}.whole)
	plainRequestSize = deliverySize + unsafe.Offsetof(part{}.call) + pool.PlainCallSize
)

// part is what one server is asked for a request.
type part struct {
	request *request
	server  *serverRoute
	claimed bool
	sampled bool // it has samples
	watched bool // it has written
	call    pool.Call

	onResult stage.Done // receiveResult, bound once
	samples  []sample
	written  writtenKeys
	metaMiss []byte // only under on_read_error: miss

	// Only for a split request:
	open      **part // where it is noted while keys may still join it
	index     int32
	positions []int // of its keys among the request's
	merged    int   // items already moved to the request's reply
	reply     buffer.Queue
}

func (s *session) enqueue() *request {
	r := s.worker.newRequest()
	r.session = s
	if s.tail == nil {
		s.head = r
	} else {
		s.tail.next = r
	}
	s.tail = r
	s.queued++
	return r
}

// prefetchFollowers readies the next two for delivery: a request, then its reply.
func (r *request) prefetchFollowers() {
	if next := r.next; next != nil {
		prefetch.Front(next.next, deliverySize)
		next.reply.Prefetch()
	}
}

// begin queues a request that is about to go to backends.
func (s *session) begin(req *protocol.Request, to *poolRoutes) *request {
	r := s.enqueue()
	r.command, r.stats, r.since = req.Command, to.stats, s.worker.loop.Now()
	r.silent = req.Quiet || len(req.Reply) > 0
	if r.silent && !req.Quiet {
		r.keep(req.Reply)
	}
	if req.Rejected {
		to.stats.rejected++
	}
	if s.worker.slowLog.Threshold > 0 {
		r.startTrace(req)
	}
	f := &s.flow
	if f.stalledAt != 0 {
		to.stats.queueTime.Observe(r.since - f.stalledAt)
		r.since = f.stalledAt
	}
	if f.inFlight == 0 {
		s.worker.awaiting++
	}
	f.inFlight++
	f.noteSize(len(req.Wire) / max(len(req.Keys), 1))
	s.routes.inFlight++
	return r
}

func (p *part) prepare(r *request, server *serverRoute, keys [][]byte) {
	p.request, p.server, p.claimed = r, server, false
	p.call.To, p.call.Account = p, r.session
	expect(&p.call, r.command, keys)
}

// values is how many the part asks for, counting any other reply as one.
func (p *part) values() int { return max(p.call.Exchange.Keys, 1) }

// send starts the part, through the stages if they claimed it. req is nil for a
// part of a split request.
func (p *part) send(req *protocol.Request, wire []byte) {
	s := p.request.session
	s.flow.awaited += p.values()
	if p.claimed {
		p.runStages(req, wire)
		return
	}
	server := p.server
	if server.readers != nil && p.call.Prelude == 0 && !s.watching() {
		server = server.reader(p.request.command, s.number)
	}
	server.connection(s.resp3).Send(&p.call, wire)
}

func expect(call *pool.Call, command *protocol.Command, keys [][]byte) {
	call.Lookup, call.Prelude = command.Is(protocol.Lookup), 0
	call.Exchange.Expect(command.Shape)
	if command.Shape != protocol.Single {
		for _, key := range keys {
			call.Exchange.AddKey(key)
		}
	}
}

// Receive implements pool.Receiver.
func (p *part) Receive(reply pool.Reply) {
	r := p.request
	s := r.session
	exchange := &p.call.Exchange
	values := p.values()
	s.flow.awaited -= values
	s.flow.window = min(s.flow.window+values, maxWindow)
	if r.trace != nil {
		r.trace.server = p.server
	}
	if reply.Err == nil && s.worker.refusing() {
		reply = pool.NewReply(nil, errDetachedInFlight)
	}
	if p.watched {
		p.settleWrite(reply.Err)
	}
	if reply.Err != nil {
		reply = p.missInstead(reply)
	}
	switch {
	case reply.Err != nil:
		if r.failure == nil {
			r.failure = reply.Err
		}
	case exchange.Failed:
		r.failed = true
	case p.call.Lookup:
		p.server.pool.stats.hits += uint64(exchange.Hits)
		p.server.pool.stats.misses += uint64(exchange.Misses)
	}
	if r.command.Is(protocol.Terse) && reply.Err == nil && exchange.Usual(r.command) {
		r.silent = true
	}
	if p.sampled {
		p.weighSamples(reply)
	}
	if reply.Err == nil && !r.silent && !s.dropped {
		s.flow.noteSize(reply.Len() / values)
		switch {
		case p != &r.whole:
			s.flow.buffered += reply.Len()
			reply.MoveTo(&p.reply)
		case r == s.head:
			reply.MoveTo(&s.conn.Out)
		default:
			s.flow.buffered += reply.Len()
			reply.MoveTo(&r.reply)
		}
	}
	if r == s.flow.paced && !r.sending {
		r.sendPaced()
	}
	r.partDone()
}

func (r *request) partDone() {
	if r.pending--; r.pending == 0 {
		r.finish()
	}
}

func (r *request) finish() {
	s := r.session
	w := s.worker
	switch {
	case r.silent || s.dropped:
	case r.failure != nil:
		r.keep(s.errorReply(protocol.ServerError, r.failure.Message))
	case r.split:
		r.merge()
	}
	if r.split {
		r.releaseParts()
	}
	if r.guarding {
		r.releaseGuards()
	}
	r.finished = true
	r.stats.countRouted(r, w.loop.Now()-r.since)
	if r.trace != nil {
		r.endTrace()
	}

	f := &s.flow
	if f.inFlight--; f.inFlight == 0 {
		w.awaiting--
		if f.awaitsIdle {
			f.deferred, f.awaitsIdle = false, false
		}
	}
	s.routes.landed()
	if r == s.head || f.stalled {
		s.deliver()
	}
}

// keep adds to the reply that waits for its turn.
func (r *request) keep(reply []byte) {
	r.session.flow.buffered += len(reply)
	r.reply.Append(reply)
}
