package proxy

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/platform/prefetch"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	// A worker keeps this many requests and parts for reuse, unless one has
	// grown past maxKeptKeys.
	maxSpares        = 8192
	maxKeptKeys      = 256
	maxKeptKeyBytes  = 4 << 10
	maxKeptScratch   = 1 << 20
	maxKeptLocations = 1 << 16

	// bufferReportStep keeps the shared total off the request path.
	bufferReportStep = 256 << 10

	trimInterval = 2 * time.Second
	// restingSpare is left for heartbeats, so that they set off no trims.
	restingSpare = 256 << 10
	// How much the trims must free to justify a collection, on a busy and on an idle loop.
	worthReturningBusy = 16 << 20
	worthReturningIdle = 1 << 20
)

type spares struct {
	requests spareList[request]
	parts    spareList[part]
	steps    spareList[step]
}

// spareList recycles objects, so that the request path need not allocate them.
type spareList[T request | part | step] []*T

func (l *spareList[T]) take() *T {
	last := len(*l) - 1
	if last < 0 {
		return new(T)
	}
	spare := (*l)[last]
	*l = (*l)[:last]
	return spare
}

// peek returns what take will return next, or nil if that will be new.
func (l spareList[T]) peek() *T {
	if len(l) == 0 {
		return nil
	}
	return l[len(l)-1]
}

func (l *spareList[T]) give(spare *T) {
	if len(*l) < maxSpares {
		*l = append(*l, spare)
	}
}

func (w *worker) newRequest() *request {
	r := w.spare.requests.take()
	prefetch.Front(w.spare.requests.peek(), plainRequestSize)
	r.reply = w.loop.Arena.NewQueue()
	return r
}

func (w *worker) recycle(r *request) {
	r.reply.Reset()
	r.session, r.next, r.command, r.failure, r.failed, r.finished = nil, nil, nil, nil, false, false
	r.endsBatch = false
	r.whole.call.Account, r.whole.server = nil, nil
	w.spare.requests.give(r)
}

// emptied keeps a list's room for reuse, unless a huge request grew it.
func emptied[T *part | int32 | uint64](list []T) []T {
	if cap(list) > maxKeptKeys {
		return nil
	}
	return list[:0]
}

func (w *worker) recyclePart(p *part) {
	p.reply.Reset()
	if p.sighted {
		p.dropSightings()
	}
	if p.observed {
		p.settleWrite(nil)
	}
	p.request, p.server, p.call.Account, p.via, p.failure = nil, nil, nil, nil, nil
	p.positions, p.samples, p.sampled, p.merged = p.positions[:0], p.samples[:0], false, 0
	if cap(p.positions) <= maxKeptKeys {
		w.spare.parts.give(p)
	}
}

// memoryWatch holds a worker to its part of limits.process_buffer.
type memoryWatch struct {
	reported int
	kept     int // by the sessions' commands, outside the arena
	trimmed  int // since the last collection
	trim     netloop.Timer
}

func (w *worker) watchMemory() {
	arena := &w.loop.Arena
	if !w.memory.trim.IsSet() && !w.atRest() {
		w.loop.Schedule(&w.memory.trim, w.loop.Now()+trimInterval)
	}
	change := arena.InUse() + w.memory.kept - w.memory.reported
	if -bufferReportStep < change && change < bufferReportStep {
		return
	}
	w.memory.reported += change
	if total := w.proxy.buffered.Add(int64(change)); change > 0 && total > int64(w.limits.ProcessBuffer) {
		w.shed()
	}
}

// shed closes the clients that hold the most, until this worker's clients are
// back within three quarters of its share. The rest is for backend queues.
func (w *worker) shed() {
	footprint := func(s *session) int { return s.replyBytes() + s.conn.Unread() + s.kept }
	excess := -w.limits.ProcessBuffer / len(w.proxy.workers) * 3 / 4
	for s := range w.sessions {
		if s.phase != closed {
			excess += footprint(s)
		}
	}
	if excess <= 0 {
		return
	}
	largestFirst := func(a, b *session) int { return cmp.Compare(footprint(b), footprint(a)) }
	for _, s := range slices.SortedFunc(maps.Keys(w.sessions), largestFirst) {
		if excess > 0 && s.phase != closed {
			excess -= footprint(s)
			s.drop(closedForMemory, "the process is over limits.process_buffer and this client holds the most")
		}
	}
}

// atRest reports whether a trim would find nothing that clients left behind.
func (w *worker) atRest() bool {
	spare := w.loop.Arena.Spare()
	return spare == 0 || spare <= restingSpare && len(w.spare.requests) == 0
}

// trimMemory gives back what a burst left behind.
func (w *worker) trimMemory() {
	released := w.loop.Arena.Trim()
	w.memory.trimmed += released
	idle := w.atRest()
	if idle {
		w.spare, w.admission, w.packets = spares{}, admission{}, packetSpace{}
		w.forgetParsed()
	}
	if released >= worthReturningBusy || idle && w.memory.trimmed >= worthReturningIdle {
		w.memory.trimmed = 0
		if w.proxy.returnMemory != nil {
			go w.proxy.returnMemory()
		}
	}
}

// forgetParsed lets go of the input that the last requests borrowed from.
func (w *worker) forgetParsed() {
	for name := range w.codecs {
		w.codecs[name].Parse(&protocol.ParseState{}, nil, &w.parsed)
		w.opCodecs[name].Parse(&protocol.ParseState{}, nil, &w.reparsed)
	}
}
