package combine

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// rest is how long a key goes uncombined after the server has refused a write to it.
	rest = time.Second
	// maxKeptReply is the largest buffer that a command keeps for the next reply.
	maxKeptReply = 16 << 10
)

// The commands that a group may send, in order. Every other member takes effect at the
// instant of one of these.
const (
	read        = iota // for the reads that no write has decided
	firstRemove        // if a replacement follows, and its reply depends on the old value
	write              // the last replacement, or the sum
	lastRemove         // the first removal that none follows
	commands
)

// A group is the members of a batch that can be made one: those that count one way, those
// that inspect, or those that replace and remove. Any but the second may have fetches.
type group struct {
	*batch
	groupKey
	field    []byte
	members  chain
	written  bool // some member writes
	led      bool // its first member is settled: it is a replacement, or some connection has gone on to a later group
	ended    bool
	commands [commands]command
	awaited  int
	sum      int64
}

// A command is a request that is really sent, and its outcome.
type command struct {
	stage.SharedCall
	member *member // whose it is; nil if it is not sent
	result stage.Result
	reply  []byte // result's, while other commands are awaited
}

func (c *command) ran() bool { return c.member != nil && c.result.Err == nil && !c.result.Failed }

func (g *group) start(b *batch, p *place) {
	if g.batch == nil {
		for i := range g.commands {
			g.commands[i].Done = func(result stage.Result) { g.hear(i, result) }
		}
	}
	g.batch, g.groupKey, g.field = b, p.groupKey, append(g.field[:0], p.change.Field...)
	g.members, g.written, g.led, g.ended, g.sum = chain{}, false, false, false, 0
}

// unsettles reports whether a new member may be sent after its batch: by itself if the
// group fails, by a stage, or after a Cluster's redirect.
func (g *group) unsettles(change *protocol.Change) bool {
	return change.Retries || g.claimed || g.pool.IsCluster() || change.Kind == protocol.Fetches && g.written && !g.semantics.RefusalRemoves
}

// choose finds the members whose commands are sent, and counts all.
func (g *group) choose() (members int) {
	var chosen [commands]*member
	var early *member // the first fetch that no removal precedes
	for m := range g.each(g.members, inGroup) {
		members++
		removed := chosen[firstRemove] != nil || chosen[lastRemove] != nil
		switch m.change.Kind {
		case protocol.Counts:
			chosen[write] = m
			g.sum += m.change.Delta
		case protocol.Replaces:
			// After a replacement, a removal's reply is known, unless a refusal leaves the old value.
			if chosen[firstRemove] == nil && (chosen[write] == nil || !g.semantics.RefusalRemoves) {
				chosen[firstRemove] = chosen[lastRemove]
			}
			chosen[write], chosen[lastRemove] = m, nil
		case protocol.Removes:
			if chosen[lastRemove] == nil {
				chosen[lastRemove] = m
			}
		default:
			if early == nil && !removed {
				if early = m; chosen[write] == nil {
					chosen[read] = m
				}
			}
		}
	}
	// If the server refuses the values, a fetch needs the old one, which a removal would have taken.
	if !g.semantics.RefusalRemoves && (chosen[firstRemove] != nil || chosen[lastRemove] != nil) {
		chosen[read] = early
	}
	for i, m := range chosen {
		c := &g.commands[i]
		c.member, c.result, c.Overtaken = m, stage.Result{}, false
	}
	return members
}

func (g *group) send() {
	members, sent := g.choose(), 0
	for i := range g.commands {
		if g.commands[i].member != nil {
			sent++
		}
	}
	g.key.commands += sent
	if sent == members {
		g.releaseAll()
		return
	}
	g.awaited = sent
	g.state.commands -= members - sent
	g.state.combined += uint64(members - sent)
	for i := 0; sent > 0; i++ { // the last may end the group
		c := &g.commands[i]
		if c.member == nil {
			continue
		}
		sent--
		wire, shape := c.member.wire.Bytes(), c.member.shape
		if c.member.change.Kind == protocol.Counts {
			g.room = g.merger.AppendSum(g.room[:0], g.key.name, &c.member.change, g.sum)
			wire, shape = g.room, protocol.Single
		}
		c.member.request.SendShared(wire, g.key.name, shape, &c.SharedCall)
	}
}

func (g *group) hear(which int, result stage.Result) {
	c := &g.commands[which]
	if c.result = result; c.ran() {
		for i := range which {
			g.commands[i].Overtaken = true
		}
	}
	if g.awaited--; g.awaited > 0 {
		c.reply = append(c.reply[:0], result.Reply...)
		c.result.Reply = c.reply
		return
	}
	g.answerAll()
	for i := range g.commands {
		c := &g.commands[i]
		if i != read && c.result.Failed {
			g.key.restsUntil = g.loop.Now() + rest
		}
		if c.result = (stage.Result{}); cap(c.reply) > maxKeptReply {
			c.reply = nil
		}
	}
	g.releaseAll()
}

// releaseAll ends the group. The members that have no answer are sent as they came.
func (g *group) releaseAll() {
	for m := range g.each(g.members, inGroup) {
		if g.claimed && g.hasSeveral() {
			m.request.SendShared(m.wire.Bytes(), g.key.name, m.shape, &stage.SharedCall{Done: func(result stage.Result) {
				m.answer(result)
				g.releaseAll()
			}})
			return
		}
		m.release()
	}
	g.ended = true
	g.groupEnded()
}

func (g *group) hasSeveral() bool {
	found := 0
	for range g.each(g.members, inGroup) {
		if found++; found > 1 {
			break
		}
	}
	return found > 1
}
