package combine

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	maxGroups    = 32 // the bits of a groupSet
	maxFieldSize = 256
	// A loop keeps this many batches for reuse.
	maxSpareBatches = 64
)

// A batch is the requests of one lane that wait together.
type batch struct {
	*combiner
	lane    uint64
	opener  *hotKey // whose pace it goes by
	lingers bool
	sent    bool
	joined  time.Duration // when the latest seat was taken
	timer   netloop.Timer

	members []member
	groups  []*group // in the order that they are sent
	seats   []*seat
	pending int // groups
}

// A member is one request.
type member struct {
	rider  stage.Rider // nil once it has ended
	wire   buffer.Span
	change protocol.Change
	shape  protocol.Shape
	next   [2]int32 // in its group and in its seat
}

// A chain lists members by their places in the batch, plus one.
type chain struct{ first, last int32 }

const inGroup, inSeat = 0, 1

func (b *batch) link(list *chain, by int) {
	at := int32(len(b.members))
	if list.last == 0 {
		list.first = at
	} else {
		b.members[list.last-1].next[by] = at
	}
	list.last = at
}

// each visits the members of a list that have not ended.
func (b *batch) each(list chain, by int) func(func(*member) bool) {
	return func(visit func(*member) bool) {
		for at := list.first; at != 0; {
			m := &b.members[at-1]
			if at = m.next[by]; m.rider != nil && !visit(m) {
				return
			}
		}
	}
}

func (m *member) answer(result stage.Result) {
	rider := m.rider
	m.rider = nil
	rider.Answer(result)
}

func (m *member) release() {
	rider := m.rider
	m.rider = nil
	rider.Release(m.wire.Bytes())
}

// A sort is what the members of a group have in common.
type sort struct {
	key            *hotKey
	motion         protocol.Motion // Replaces stands for all that a value's group takes
	claimed, resp3 bool
	// Of a group that Counts. Its deltas have one sign, so if the sum does not overflow,
	// no step on the way does.
	down, retries, inField bool
}

func sortOf(key *hotKey, change *protocol.Change, offer stage.Offer) sort {
	s := sort{key: key, motion: change.Motion, claimed: offer.Claimed, resp3: offer.RESP3, down: change.Delta < 0, retries: change.Retries, inField: change.InField}
	// The stages keep no order between two commands, so their groups must need only one.
	if s.motion == protocol.Fetches || s.motion == protocol.Removes && !s.claimed {
		s.motion = protocol.Replaces
	}
	return s
}

// findPlace reports false if the request can join no group.
func (c *combiner) findPlace(p *place) bool {
	p.batch, p.seat, p.group = nil, nil, 0
	at := slices.IndexFunc(c.open, func(b *batch) bool { return b.lane == p.lane })
	if at < 0 {
		return true
	}
	b := c.open[at]
	if p.batch, p.seat = b, p.line.seatIn(b); p.seat != nil {
		p.group = p.seat.latest
	}
	for p.group < len(b.groups) && !b.groups[p.group].takes(p) {
		p.group++
	}
	if p.group == maxGroups || len(b.members) == protocol.MaxMerged {
		return false
	}
	return p.seat == nil || !(p.seat.unsettled&^(1<<p.group)).any(b, func(g *group) bool { return g.overlaps(p) })
}

func (g *group) takes(p *place) bool {
	if g.sort == p.sort {
		return bytes.Equal(g.field, p.change.Field)
	}
	return p.change.Motion == protocol.Fetches && g.habits.FetchesTotals && g.sort == sort{key: p.sort.key, motion: protocol.Counts, resp3: p.sort.resp3, down: g.down, retries: g.retries}
}

// overlaps compares names, since a key may have cooled and turned hot again.
func (g *group) overlaps(p *place) bool {
	return bytes.Equal(g.key.name, p.sort.key.name) && (g.claimed || !g.inField || !p.sort.inField || bytes.Equal(g.field, p.change.Field))
}

func (c *combiner) newBatch(p *place) (b *batch) {
	if last := len(c.spare) - 1; last >= 0 {
		b, c.spare = c.spare[last], c.spare[:last]
	} else {
		b = &batch{}
		b.timer.Fire = b.send
	}
	b.combiner, b.lane, b.opener, b.lingers, b.sent = c, p.lane, p.sort.key, c.mayLinger(p.sort.key, p.line), false
	c.open = append(c.open, b)
	c.loop.Schedule(&b.timer, c.loop.Now()+maxLinger)
	return b
}

// extend adds an element to a list of pointers, and reuses what was there before.
func extend[T group | seat](list []*T) []*T {
	list = slices.Grow(list, 1)[:len(list)+1]
	if list[len(list)-1] == nil {
		list[len(list)-1] = new(T)
	}
	return list
}

func (b *batch) add(p *place, req *protocol.Request, rider stage.Rider) {
	if p.group == len(b.groups) {
		b.groups = extend(b.groups)
		b.groups[p.group].start(b, p)
	}
	s, g := p.seat, b.groups[p.group]
	if s == nil {
		b.seats = extend(b.seats)
		s = b.seats[len(b.seats)-1]
		*s, b.joined = seat{line: p.line, batch: b}, b.loop.Now()
		p.line.seats = append(p.line.seats, s)
	}
	b.members = append(b.members, member{rider: rider, wire: b.loop.Arena.NewSpan(), change: p.change, shape: req.Command.Shape})
	m := &b.members[len(b.members)-1]
	m.wire.Append(req.Wire)
	m.change.Field = g.field
	fresh := s.count == 0 || s.latest != p.group
	if fresh && s.count > 0 {
		b.groups[s.latest].led = true
	}
	if fresh && m.change.Motion == protocol.Replaces && !g.led {
		b.lead(p.group)
	} else {
		b.link(&g.members, inGroup)
	}
	b.link(&s.members, inSeat)
	s.count, s.latest, s.claimed = s.count+1, p.group, s.claimed || g.claimed
	if g.unsettles(&m.change) {
		s.unsettled |= 1 << p.group
	}
	g.written = g.written || req.Command.Is(protocol.Write)
	if !b.lingers || len(b.seats) > b.opener.others || len(b.members) > protocol.MaxMerged/2 {
		b.loop.ScheduleBy(&b.timer, b.loop.Now())
	}
}

// lead puts the newest member first in its group. That is a replacement which none of its
// connection's requests precedes there, so the fetches that came earlier can find its value
// and need no command.
func (b *batch) lead(index int) {
	g, at := b.groups[index], int32(len(b.members))
	b.members[at-1].next[inGroup] = g.members.first
	g.members, g.led = chain{at, cmp.Or(g.members.last, at)}, true
	for _, s := range b.seats {
		if s.count > 0 && s.latest == index && !b.habits.RefusalRemoves {
			s.unsettled |= 1 << index
		}
	}
}

// withdraw sends a seat's requests as they came.
func (b *batch) withdraw(s *seat) {
	s.leave()
	for m := range b.each(s.members, inSeat) {
		m.release()
	}
}

func (b *batch) send() {
	b.open = slices.DeleteFunc(b.open, func(other *batch) bool { return other == b })
	if b.sent = true; b.lingers {
		b.opener.learn(b.loop.Now(), b.joined, len(b.seats))
	}
	for _, s := range b.seats {
		if s.unsettled == 0 {
			s.leave()
		}
	}
	b.pending = len(b.groups) + 1 // a stage may answer at once
	for _, g := range b.groups {
		g.send()
	}
	b.groupEnded()
}

func (b *batch) groupEnded() {
	if b.pending--; b.pending > 0 {
		return
	}
	for _, s := range b.seats {
		s.leave()
	}
	for i := range b.members {
		b.members[i].wire.Reset()
	}
	f := b.feature
	b.combiner, b.opener, b.members, b.groups, b.seats = nil, nil, b.members[:0], b.groups[:0], b.seats[:0]
	if len(f.spare) < maxSpareBatches {
		f.spare = append(f.spare, b)
	}
}
