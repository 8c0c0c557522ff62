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
	joined  time.Duration // when the latest connection joined
	timer   netloop.Timer

	members []member
	groups  []*group // in the order that they are sent
	parts   []*clientPart
	pending int // groups
}

// A member is one request.
type member struct {
	request stage.Pending // nil once it has ended
	wire    buffer.Span
	change  protocol.Change
	shape   protocol.Shape
	next    [2]int32 // in its group and in its connection's part
}

// A chain lists members by their places in the batch, plus one.
type chain struct{ first, last int32 }

const inGroup, inPart = 0, 1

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
			if at = m.next[by]; m.request != nil && !visit(m) {
				return
			}
		}
	}
}

func (m *member) answer(result stage.Result) {
	request := m.request
	m.request = nil
	request.Answer(result)
}

func (m *member) release() {
	request := m.request
	m.request = nil
	request.Release(m.wire.Bytes())
}

// A groupKey is what the members of a group have in common.
type groupKey struct {
	key            *hotKey
	kind           protocol.MergeKind // Replaces stands for all that a value's group takes
	claimed, resp3 bool
	// Of a group that Counts. Its deltas have one sign, so if the sum does not overflow,
	// no step on the way does.
	down, retries, inField bool
}

func groupKeyOf(key *hotKey, change *protocol.Change, offer stage.Offer) groupKey {
	s := groupKey{key: key, kind: change.Kind, claimed: offer.Claimed, resp3: offer.RESP3, down: change.Delta < 0, retries: change.Retries, inField: change.InField}
	// The stages keep no order between two commands, so their groups must need only one.
	if s.kind == protocol.Fetches || s.kind == protocol.Removes && !s.claimed {
		s.kind = protocol.Replaces
	}
	return s
}

// findPlace reports false if the request can join no group.
func (c *combiner) findPlace(p *place) bool {
	p.batch, p.part, p.group = nil, nil, 0
	at := slices.IndexFunc(c.open, func(b *batch) bool { return b.lane == p.lane })
	if at < 0 {
		return true
	}
	b := c.open[at]
	if p.batch, p.part = b, p.order.partIn(b); p.part != nil {
		p.group = p.part.latest
	}
	for p.group < len(b.groups) && !b.groups[p.group].takes(p) {
		p.group++
	}
	if p.group == maxGroups || len(b.members) == protocol.MaxMerged {
		return false
	}
	return p.part == nil || !(p.part.unsettled&^(1<<p.group)).any(b, func(g *group) bool { return g.overlaps(p) })
}

func (g *group) takes(p *place) bool {
	if g.groupKey == p.groupKey {
		return bytes.Equal(g.field, p.change.Field)
	}
	return p.change.Kind == protocol.Fetches && g.semantics.FetchesTotals && g.groupKey == groupKey{key: p.groupKey.key, kind: protocol.Counts, resp3: p.groupKey.resp3, down: g.down, retries: g.retries}
}

// overlaps compares names, since a key may have cooled and turned hot again.
func (g *group) overlaps(p *place) bool {
	return bytes.Equal(g.key.name, p.groupKey.key.name) && (g.claimed || !g.inField || !p.groupKey.inField || bytes.Equal(g.field, p.change.Field))
}

func (c *combiner) newBatch(p *place) (b *batch) {
	if last := len(c.spare) - 1; last >= 0 {
		b, c.spare = c.spare[last], c.spare[:last]
	} else {
		b = &batch{}
		b.timer.Fire = b.send
	}
	b.combiner, b.lane, b.opener, b.lingers, b.sent = c, p.lane, p.groupKey.key, c.mayLinger(p.groupKey.key, p.order), false
	c.open = append(c.open, b)
	c.loop.Schedule(&b.timer, c.loop.Now()+maxLinger)
	return b
}

// extend adds an element to a list of pointers, and reuses what was there before.
func extend[T group | clientPart](list []*T) []*T {
	list = slices.Grow(list, 1)[:len(list)+1]
	if list[len(list)-1] == nil {
		list[len(list)-1] = new(T)
	}
	return list
}

func (b *batch) add(p *place, req *protocol.Request, request stage.Pending) {
	if p.group == len(b.groups) {
		b.groups = extend(b.groups)
		b.groups[p.group].start(b, p)
	}
	s, g := p.part, b.groups[p.group]
	if s == nil {
		b.parts = extend(b.parts)
		s = b.parts[len(b.parts)-1]
		*s, b.joined = clientPart{order: p.order, batch: b}, b.loop.Now()
		p.order.parts = append(p.order.parts, s)
	}
	b.members = append(b.members, member{request: request, wire: b.loop.Arena.NewSpan(), change: p.change, shape: req.Command.Shape})
	m := &b.members[len(b.members)-1]
	m.wire.Append(req.Wire)
	m.change.Field = g.field
	fresh := s.count == 0 || s.latest != p.group
	if fresh && s.count > 0 {
		b.groups[s.latest].led = true
	}
	if fresh && m.change.Kind == protocol.Replaces && !g.led {
		b.lead(p.group)
	} else {
		b.link(&g.members, inGroup)
	}
	b.link(&s.members, inPart)
	s.count, s.latest, s.claimed = s.count+1, p.group, s.claimed || g.claimed
	if g.unsettles(&m.change) {
		s.unsettled |= 1 << p.group
	}
	g.written = g.written || req.Command.Is(protocol.Write)
	if !b.lingers || len(b.parts) > b.opener.others || len(b.members) > protocol.MaxMerged/2 {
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
	for _, s := range b.parts {
		if s.count > 0 && s.latest == index && !b.semantics.RefusalRemoves {
			s.unsettled |= 1 << index
		}
	}
}

// withdraw sends one connection's requests as they came.
func (b *batch) withdraw(s *clientPart) {
	s.leave()
	for m := range b.each(s.members, inPart) {
		m.release()
	}
}

func (b *batch) send() {
	b.open = slices.DeleteFunc(b.open, func(other *batch) bool { return other == b })
	if b.sent = true; b.lingers {
		b.opener.learn(b.loop.Now(), b.joined, len(b.parts))
	}
	for _, s := range b.parts {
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
	for _, s := range b.parts {
		s.leave()
	}
	for i := range b.members {
		b.members[i].wire.Reset()
	}
	f := b.feature
	b.combiner, b.opener, b.members, b.groups, b.parts = nil, nil, b.members[:0], b.groups[:0], b.parts[:0]
	if len(f.spare) < maxSpareBatches {
		f.spare = append(f.spare, b)
	}
}
