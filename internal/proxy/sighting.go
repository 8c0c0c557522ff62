package proxy

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// The samples that package top works from. Those of sampling.go are stored names, and
// only of pools with hot keys. So a loop has a second, sparser countdown, over keys as
// clients name them, and follows each key that it picks until the reply.

const (
	// A loop sights every key of up to fullySighted a second. Beyond that its
	// sightings grow with the root of the rate, up to maxSightings a second.
	fullySighted = 36
	maxSightings = 600
	sightWindow  = 250 * time.Millisecond
	// maxOpenSightings bounds those that await a reply. More are dropped.
	maxOpenSightings = 1024

	// Chance would miss a value that is seldom written, so the largest writes of each
	// window are always sighted, if they are over largeWrite.
	largeWrite    = 4 << 10
	largestWrites = 16
)

// A lookout picks the keys that one loop sights.
type lookout struct {
	until int // keys to let pass
	bar   int // the size over which a write is sighted anyway

	loop   *netloop.Loop
	report stage.Sightings
	stride float64 // one key in so many is picked
	since  time.Duration
	keys   float64 // estimated, in this window
	before float64 // keys a second in the last
	timer  netloop.Timer

	largest [largestWrites]int
	unused  []sighting
	free    *sighting
}

// A sighting is one that awaits its reply.
type sighting struct {
	next *sighting
	// Its part has among keys, and item is its place there.
	item, among int
	stage.Sighting
}

func (l *lookout) start(loop *netloop.Loop, sightings func() stage.Sightings) {
	if sightings == nil {
		l.until, l.bar = math.MaxInt, math.MaxInt
		return
	}
	*l = lookout{loop: loop, report: sightings(), stride: 1, bar: largeWrite, unused: make([]sighting, maxOpenSightings)}
	// Chance has no memory, so drawing again favours no key. Without it, the skip drawn
	// in a burst would hide the trickle that follows.
	l.timer.Fire = func() {
		l.endWindow()
		l.until = l.draw()
	}
}

// due is all that most requests cost.
func (l *lookout) due(req *protocol.Request) bool {
	l.until -= len(req.Keys)
	return l.until < 0 || len(req.Wire) > l.bar
}

func (l *lookout) endWindow() {
	now := l.loop.Now()
	l.before = l.keys / max(now-l.since, sightWindow).Seconds()
	l.since, l.keys, l.bar, l.largest = now, 0, largeWrite, [largestWrites]int{}
}

// draw fits the stride to the traffic, and returns how many keys to let pass.
func (l *lookout) draw() int {
	rate := max(l.before, l.keys/sightWindow.Seconds())
	if l.stride = max(1, math.Sqrt(rate/fullySighted), rate/maxSightings); l.stride == 1 {
		return 0
	}
	l.loop.ScheduleBy(&l.timer, l.since+sightWindow)
	return int(rand.ExpFloat64() / -math.Log1p(-1/l.stride))
}

// pick gives found each key of a request that was due, by its position.
func (l *lookout) pick(s *session, req *protocol.Request, found func(position int, seen *sighting)) {
	if l.loop.Now()-l.since >= sightWindow {
		l.endWindow()
	}
	sight := func(position int, weight float64) {
		if seen := l.open(s, req, position, weight); seen != nil {
			found(position, seen)
		}
	}
	next := l.until + len(req.Keys)
	for ; next < len(req.Keys); next += 1 + l.draw() {
		sight(next, l.stride)
		l.keys += l.stride
	}
	l.until = next - len(req.Keys)

	if len(req.Wire) > l.bar && req.Command.Is(protocol.Write) {
		for position := range req.Keys {
			if size := sentFor(req, position); size > l.bar {
				l.largest[slices.Index(l.largest[:], slices.Min(l.largest[:]))] = size
				l.bar = max(largeWrite, slices.Min(l.largest[:]))
				sight(position, 0)
			}
		}
	}
}

// open returns nil if too many are.
func (l *lookout) open(s *session, req *protocol.Request, position int, weight float64) (seen *sighting) {
	switch {
	case l.free != nil:
		seen, l.free = l.free, l.free.next
	case len(l.unused) > 0:
		seen, l.unused = &l.unused[0], l.unused[1:]
	default:
		return nil
	}
	key := req.Keys[position]
	seen.SetKey(key)
	seen.Home, seen.Pool, seen.Peer = s.home.table, s.home.table.Route(key), s.peer
	if s.redis != nil {
		seen.ClientName = s.redis.Name()
	}
	seen.Weight, seen.Sent, seen.Write = float32(weight), uint32(sentFor(req, position)), req.Command.Is(protocol.Write)
	seen.Hits, seen.Misses, seen.Received, seen.item, seen.among = 0, 0, 0, 0, len(req.Keys)
	return seen
}

// release takes back a list of sightings, which must keep no old table alive.
func (l *lookout) release(list *sighting) {
	for list != nil {
		seen := list
		list, seen.next, l.free = seen.next, l.free, seen
		seen.Home, seen.Pool, seen.Peer, seen.ClientName = nil, nil, nil, ""
	}
}

// sentFor is one key's part of a request: its own value if each has one, or an even share.
func sentFor(req *protocol.Request, position int) (bytes int) {
	keys := len(req.Keys)
	if keys == 1 || len(req.Args) <= keys || req.Command.Split != protocol.SplitStatus {
		return len(req.Wire) / keys
	}
	const framing = len("$10\r\n\r\n")
	each := (len(req.Args) - 1) / keys
	for _, word := range req.Args[1+position*each:][:each] {
		bytes += len(word) + framing
	}
	return bytes
}

// sight is for a request that is due, has its parts and has yet to be sent.
func (r *request) sight(req *protocol.Request) {
	r.session.worker.lookout.pick(r.session, req, func(position int, seen *sighting) {
		p := &r.whole
		if r.split {
			p = r.parts[r.order[position]]
			seen.among = len(p.positions)
			seen.item, _ = slices.BinarySearch(p.positions, position)
		}
		p.sighted, p.sightings, seen.next = true, seen, p.sightings
	})
}

func (p *part) reportSightings(reply pool.Reply) {
	r, exchange := p.request, &p.call.Exchange
	l := &r.session.worker.lookout
	for seen := p.sightings; seen != nil; seen = seen.next {
		seen.Took = l.loop.Now() - r.since
		// A failure that the client gets as a miss is no longer a look-up.
		seen.Failed = reply.Err != nil || exchange.Failed || r.command.Is(protocol.Lookup) && !p.call.Lookup
		if !seen.Failed {
			seen.answer(exchange, reply.Len(), p.call.Lookup)
		}
		l.report(&seen.Sighting)
	}
	p.dropSightings()
}

func (p *part) dropSightings() {
	p.request.session.worker.lookout.release(p.sightings)
	p.sighted, p.sightings = false, nil
}

// answer takes the key's part of a reply of so many bytes.
func (seen *sighting) answer(exchange *protocol.Exchange, bytes int, lookup bool) {
	keys := seen.among
	hits, misses := float32(exchange.Hits)/float32(keys), float32(exchange.Misses)/float32(keys)
	seen.Received = uint32(bytes / keys)
	if (exchange.Shape == protocol.Items || exchange.Shape == protocol.NamedItems) && seen.item < len(exchange.Sizes) {
		hits, misses, seen.Received = 1, 0, uint32(exchange.Sizes[seen.item])
		if exchange.Missed(seen.item) {
			hits, misses = 0, 1
		}
	}
	if lookup {
		seen.Hits, seen.Misses = hits, misses
	}
}

// sightTransaction returns what to call in place of done.
func (s *session) sightTransaction(req *protocol.Request, done stage.Done) stage.Done {
	l := &s.worker.lookout
	if !l.due(req) {
		return done
	}
	var list *sighting
	l.pick(s, req, func(_ int, seen *sighting) { list, seen.next = seen, list })
	since, keys := l.loop.Now(), len(req.Keys)
	return func(result stage.Result) {
		for seen := list; seen != nil; seen = seen.next {
			seen.Took, seen.Failed, seen.Received = l.loop.Now()-since, result.Err != nil || result.Failed, uint32(len(result.Reply)/keys)
			l.report(&seen.Sighting)
		}
		l.release(list)
		done(result)
	}
}
