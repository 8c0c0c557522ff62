package combine

import (
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A replay follows the key through a group's members, given how its commands ended.
type replay struct {
	*group
	holds  holding
	setter *member      // if it holds a value
	value  []byte       // the reply to a fetch of that, once it is needed
	total  uint64       // if it holds a number
	doubt  stage.Result // if nobody knows what it holds
}

type holding uint8

const (
	holdsOld holding = iota // what it held before the group
	holdsNothing
	holdsValue
	holdsNumber
	holdsUnknown
)

// answerAll leaves out the members that must be sent by themselves.
func (g *group) answerAll() {
	r := replay{group: g}
	counted := false
	if sum := &g.commands[write]; g.kind == protocol.Counts && sum.ran() {
		r.total, counted = g.merger.Total(sum.result.Reply)
		r.total -= uint64(g.sum)
	}
	for m := range g.each(g.members, inGroup) {
		switch m.change.Kind {
		case protocol.Counts:
			r.count(m, counted)
		case protocol.Replaces:
			r.replace(m)
		case protocol.Removes:
			r.remove(m)
		default:
			r.fetch(m)
		}
	}
}

func (r *replay) count(m *member, counted bool) {
	switch result := r.commands[write].result; {
	case counted:
		r.holds = holdsNumber
		r.total += uint64(m.change.Delta)
		m.answer(stage.Result{Reply: r.merger.Counted(&r.room, &m.change, r.total)})
	case result.Err != nil || !m.change.Retries:
		r.fail(m, result)
	default:
		r.holds = holdsUnknown // with no doubt to give, so that the fetches which follow are sent too
	}
}

// fail gives a write its command's failure. A refusal has changed nothing.
func (r *replay) fail(m *member, result stage.Result) {
	if result.Err != nil {
		r.holds, r.doubt = holdsUnknown, result
	}
	m.answer(result)
}

func (r *replay) replace(m *member) {
	c := &r.commands[write]
	if c.ran() {
		r.holds, r.setter, r.value = holdsValue, m, nil
		m.answer(stage.Result{Reply: r.merger.Replaced(&m.change)})
		return
	}
	if protocol.HasAnyPrefix(c.result.Reply, r.semantics.Refusals...) {
		r.holds = holdsNothing
	} else if r.semantics.RefusalRemoves { // no command was sent for the removals and fetches that follow
		r.holds, r.doubt = holdsUnknown, c.result
	}
	r.fail(m, c.result)
}

func (r *replay) remove(m *member) {
	// The command that vouches for it is the latest that does not come after it.
	c := &r.commands[lastRemove]
	if c.member == nil || c.member != m && c.member.request != nil {
		c = &r.commands[firstRemove]
	}
	switch {
	case c.member != nil && !c.ran():
		r.fail(m, c.result)
		return
	case c.member == m && (r.holds != holdsValue || c == &r.commands[lastRemove]):
		m.answer(c.result)
	case r.holds == holdsUnknown:
		m.answer(r.doubt)
		return
	default:
		m.answer(stage.Result{Reply: r.merger.Removed(r.holds == holdsValue)})
	}
	r.holds = holdsNothing
}

func (r *replay) fetch(m *member) {
	switch r.holds {
	case holdsValue:
		if r.value == nil {
			r.value = r.merger.Fetched(&r.room, r.key.name, r.setter.wire.Bytes(), &r.setter.change)
		}
		m.answer(stage.Result{Reply: r.value})
	case holdsNumber:
		m.answer(stage.Result{Reply: r.merger.FetchedTotal(&r.room, r.total)})
	case holdsNothing:
		m.answer(stage.Result{Reply: r.merger.Missed(r.resp3)})
	case holdsUnknown:
		if r.doubt.Err != nil || r.doubt.Failed {
			m.answer(r.doubt)
		}
	case holdsOld:
		if c := &r.commands[read]; c.member != nil {
			m.answer(c.result)
		} else if r.commands[write].ran() || r.commands[lastRemove].ran() { // it would find what came after it
			m.answer(r.commands[firstRemove].result)
		}
	}
}
