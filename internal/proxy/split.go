package proxy

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A multi-get of more than pacedKeys could make a server build gigabytes of reply
// while every client waits, so it goes in small parts, as the window allows. One
// that must stay whole is weighed instead.
const (
	pacedKeys     = 128
	pacedPartKeys = 32
)

// forwardSplit asks each server for its own keys. The parts are separate commands,
// so the whole is not atomic; if any fails, the client gets one error.
func (s *session) forwardSplit(req *protocol.Request, a *admission) {
	w := s.worker
	maxKeys := cmp.Or(req.Command.MaxKeys, len(req.Keys))
	paced := req.Command.Split == protocol.SplitItems && len(req.Keys) > pacedKeys
	whole := (paced || a.verdict == stage.Claim) && s.staysWhole(req.Keys, a.server())
	if paced && !whole {
		maxKeys = min(maxKeys, pacedPartKeys)
	}
	r := s.begin(req, a.keys[0].server.pool)
	r.divide(req, a, maxKeys, whole)
	if w.lookout.due(req) {
		r.sight(req)
	}
	r.pending = len(r.parts) + 1 // a stage may answer at once
	for _, p := range r.parts {
		if p.open != nil {
			*p.open, p.open = nil, nil
		}
		if !p.claimed && p.server.mayTryAgain(len(p.positions)) {
			for _, position := range p.positions {
				r.guard(req.Keys[position])
			}
		}
		wire := req.Wire
		if len(r.parts) > 1 {
			w.scratch = s.codec.AppendSubset(w.scratch[:0], req, p.positions)
			wire = w.scratch
		}
		if paced {
			r.unsent = append(r.unsent, bytes.Clone(wire))
		} else {
			p.send(nil, wire)
		}
	}
	if paced {
		if s.flow.paced = r; whole {
			s.Go(r.sendIfItFits)
		} else {
			r.sendPaced()
		}
	}
	if cap(w.scratch) > maxKeptScratch {
		w.scratch = nil
	}
	if cap(a.keys) > maxKeptLocations {
		a.keys = nil
	}
	r.partDone()
}

// staysWhole reports whether a command that could be split must reach its server
// in one piece, to be as atomic as it is there. memcached locks item by item, so
// its commands have nothing to lose.
func (s *session) staysWhole(keys [][]byte, server *serverRoute) bool {
	if s.listener.Protocol != protocol.Redis || server == nil || !server.takesTogether(keys) {
		return false
	}
	table := server.pool.table
	outage := s.routes.view.Plan.Outage(table.Name, table.Servers[server.index].Name)
	if outage == nil || outage.Diversion == nil || table.Failover == nil {
		return true
	}
	standIns := table.StandIns(outage.Diversion.Skip)
	return standIns == nil || allAlike(keys, standIns.Place)
}

func allAlike(keys [][]byte, place func(key []byte) int) bool {
	first := place(keys[0])
	return !slices.ContainsFunc(keys[1:], func(key []byte) bool { return place(key) != first })
}

// divide deals the keys out to parts. Each claimed key has a part of its own, unless
// the command stays whole.
func (r *request) divide(req *protocol.Request, a *admission, maxKeys int, whole bool) {
	s, claimedWhole := r.session, whole && a.verdict == stage.Claim
	var written map[string]*part // a write that repeats a key must stay in order
	if a.verdict == stage.Claim && !whole && req.Command.Is(protocol.Write) {
		written = map[string]*part{}
	}
	for position, key := range req.Keys {
		at := a.keys[position]
		var p *part
		if whole || !at.claimed {
			server := at.asked()
			open := &server.part
			if server.pool.table.IsCluster() {
				open = s.worker.slotPart(server, key)
			}
			if p = *open; !p.hasRoom(maxKeys) {
				p = r.addPart(server)
				*open, p.open = p, open
			}
		} else if p = written[string(key)]; !p.hasRoom(maxKeys) {
			if p = r.addPart(at.server); written != nil {
				written[string(key)] = p
			}
		}
		switch {
		case at.claimed || claimedWhole:
			p.claim(a)
			r.guard(key)
		case at.steered:
			p.claimed, p.steered = true, true
			r.guard(key)
		case at.server.pool.watches(req.Command):
			r.guard(key)
		}
		p.sample(key, len(p.positions))
		p.rememberWrite(key)
		p.positions = append(p.positions, position)
		if req.Command.Shape != protocol.Single {
			p.call.Exchange.AddKey(key)
		}
		r.order = append(r.order, p.index)
		if from := at.server.pool; from.mirror != nil {
			from.mirrorKey(s.codec, req, position)
		}
	}
}

// hasRoom reports whether p, which may be nil, can take another key.
func (p *part) hasRoom(maxKeys int) bool { return p != nil && len(p.positions) < maxKeys }

func (r *request) addPart(server *serverRoute) *part {
	w := r.session.worker
	p := w.spare.parts.take()
	p.reply = w.loop.Arena.NewQueue()
	p.prepare(r, server, nil)
	if p.index = int32(len(r.parts)); p.index > 0 {
		server.pool.stats.extraParts++
	}
	r.split, r.parts = true, append(r.parts, p)
	return p
}

// sendPaced sends the next parts, and gives up on the rest after a failure.
func (r *request) sendPaced() {
	s := r.session
	if r.failure == nil && !s.Charge(0) {
		r.failure = errReplyTooLarge
	}
	r.sending = true
	for len(r.unsent) > 0 && r.failure == nil && (s.flow.hasRoom() || r.pending == len(r.unsent)+1) {
		p, wire := r.parts[len(r.parts)-len(r.unsent)], r.unsent[0]
		r.unsent = r.unsent[1:]
		p.send(nil, wire)
	}
	r.sending = false
	if len(r.unsent) == 0 || r.failure != nil {
		r.pending -= len(r.unsent)
		r.unsent, s.flow.paced = nil, nil
	}
}

var errReplyTooLarge = &pool.Error{Failure: pool.TooLarge, Message: "the reply is too large for this client's buffer (limits.client_buffer)"}

// merge makes one reply of the parts' replies.
func (r *request) merge() {
	s := r.session
	w := s.worker
	switch {
	case r.failed:
		for _, p := range r.parts {
			if p.call.Exchange.Failed {
				r.reply.Move(&p.reply, p.reply.Len())
				return
			}
		}
	case len(r.parts) == 1 || r.command.Split == protocol.SplitStatus:
		r.reply.Move(&r.parts[0].reply, r.parts[0].reply.Len())
	case r.command.Split == protocol.SplitCount:
		var total int64
		for _, p := range r.parts {
			total += p.call.Exchange.Count
		}
		w.scratch = resp.AppendInt(w.scratch[:0], total)
		r.keep(w.scratch)
	default:
		r.mergeItems()
	}
}

func (r *request) mergeItems() {
	s := r.session
	w := s.worker
	out := &r.reply
	if r == s.head {
		out = &s.conn.Out
	}
	w.scratch = s.codec.AppendItemsHead(w.scratch[:0], len(r.order))
	out.Append(w.scratch)
	for _, p := range r.parts {
		s.flow.buffered -= p.reply.Len()
		p.reply.Discard(p.call.Exchange.Head)
	}
	for _, index := range r.order {
		p := r.parts[index]
		out.Move(&p.reply, p.call.Exchange.Sizes[p.merged])
		p.merged++
	}
	for _, p := range r.parts {
		p.reply.Reset()
	}
	w.scratch = s.codec.AppendItemsTail(w.scratch[:0])
	out.Append(w.scratch)
	s.flow.buffered += r.reply.Len()
}

func (r *request) releaseParts() {
	s := r.session
	for i, p := range r.parts {
		s.flow.buffered -= p.reply.Len()
		s.worker.recyclePart(p)
		r.parts[i] = nil
	}
	r.split, r.parts, r.order = false, emptied(r.parts), emptied(r.order)
}

const (
	maxWeighedAtOnce = 4096
	// weighingMargin is how many times the expected reply must fit for the rest
	// of the values to go unweighed.
	weighingMargin = 8
)

// sendIfItFits sends the one part of a long MGET that stays whole, or else fails it. Redis
// answers nobody while it builds a reply, so it is not asked for one that the client has
// no room for.
func (r *request) sendIfItFits(t *command.Task) {
	s, p := r.session, r.parts[0]
	r.pending++
	keys := s.worker.newOp(s.routeTo(p.server), stage.Client{}, r.unsent[0]).Keys
	if err := weigh(t, p.server, keys, overdraft*s.worker.limits.ClientBuffer); err == nil || err == errReplyTooLarge {
		r.failure = err
		r.sendPaced()
	} else { // the client has waited long enough
		r.unsent, s.flow.paced = nil, nil
		s.flow.awaited += p.values()
		p.Receive(pool.NewReply(nil, err))
	}
	r.partDone()
}

// weigh asks for the sizes of values in a random order, in growing rounds, until it is
// clear whether they fit. It fails with errReplyTooLarge or a timeout.
func weigh(t *command.Task, server *serverRoute, keys [][]byte, room int) *pool.Error {
	rand.Shuffle(len(keys), func(i, j int) { keys[i], keys[j] = keys[j], keys[i] })
	for weighed, bytes := 0, 0; ; {
		round := keys[weighed:min(weighed+min(max(weighed, pacedPartKeys), maxWeighedAtOnce), len(keys))]
		for _, result := range t.All(len(round), func(i int, done stage.Done) {
			server.Send(stage.Client{}, command.Array([]byte("STRLEN"), round[i]), protocol.Single, done)
		}) {
			if result.Err != nil && result.Err.Failure == pool.Timeout {
				return result.Err
			}
			bytes += int(resp.Value(result.Reply).Int()) // none for an error, as MGET gives nil for a key of another type
		}
		switch weighed += len(round); {
		case bytes > room:
			return errReplyTooLarge
		case weighed == len(keys) || bytes/weighed*len(keys) < room/weighingMargin:
			return nil
		}
	}
}
