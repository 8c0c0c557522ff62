package counter

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// count runs an increment: on a part if this loop knows the counter to be split, and else
// on the key, whose server refuses it if it is split after all.
func (r *request) count() {
	t := r.tallies[string(r.key)]
	switch {
	case t == nil || r.need != protocol.NeedsPart:
		r.next.Handle(r.op, r.heardOwner)
	case r.env.Now() < t.due:
		r.countOn(t)
	default:
		r.countAfterSurvey()
	}
}

func (r *request) heardOwner(result stage.Result) {
	switch refused := result.Failed && r.counters.IsNotNumber(result.Reply); {
	case refused && r.need == protocol.NeedsPart:
		r.countAfterSurvey()
		return
	case refused:
		r.runWhole()
		return
	case r.need != protocol.NeedsPart:
		r.pace.forget(r.key)
	case result.Err == nil && !result.Failed && r.maySplit[r.pool.Counters.PrefixOf(r.key)]:
		value, _ := r.counters.Parse(r.counters.CountIn(result.Reply))
		if r.pace.note(r.key, value, r.step, r.env.Now()) {
			defer r.split()
		}
	}
	r.done(result)
}

func (r *request) countAfterSurvey() {
	r.survey(nil, func(t *tally, failure *store.Reply) {
		switch {
		case t != nil:
			r.countOn(t)
		case failure != nil:
			r.done(resultOf(failure))
		default:
			r.try()
		}
	})
}

// countOn needs no word from the owner. Whatever ends a generation seals its parts first,
// except the key's expiry, which the tally foresees.
func (r *request) countOn(t *tally) {
	if r.env.Now() >= t.expires {
		r.retryWithout(t)
		return
	}
	i := t.pick(r.servers)
	part := t.parts[i]
	r.counters.Increase(part, r.step).Run(r, func(reply store.Reply) {
		switch share, _, ok := shareOf(r.counters, reply); {
		case ok:
			r.increments++
			t.shares[i] = share
			r.done(stage.Result{Reply: r.counters.CountReply(r.op, t.item(r.counters, r.env.Now()))})
		case reply.Outcome == store.Found: // Redis has made a key in place of a part that is gone
			r.site().remove([][]byte{part}, func() { r.retryWithout(t) })
		case reply.Outcome == store.Absent, reply.Outcome == store.Refused && r.counters.IsNotNumber(reply.Value):
			r.retryWithout(t)
		default:
			r.done(resultOf(&reply))
		}
	})
}

func (r *request) retryWithout(t *tally) {
	if r.tallies[string(r.key)] == t {
		delete(r.tallies, string(r.key))
	}
	r.try()
}

// read sends the client's own request, which is all that a whole counter needs. If that
// finds a head, the sum takes its place in the reply.
func (r *request) read() {
	r.next.Handle(r.op, func(result stage.Result) {
		switch {
		case result.Err != nil || !bytes.Contains(result.Reply, []byte(headMark)):
			r.done(result)
		case r.op.Client.Tracked: // the server would tell it of no increment of a part
			r.runWhole()
		default:
			r.readSum(bytes.Clone(result.Reply))
		}
	})
}

func (r *request) readSum(reply []byte) {
	r.survey(reply, func(t *tally, failure *store.Reply) {
		var summed []byte
		if t != nil {
			summed = r.counters.WithValue(reply, t.key.Value, r.counters.Format(t.read))
		}
		switch {
		case failure != nil:
			r.done(resultOf(failure))
		case summed != nil:
			r.done(stage.Result{Reply: summed})
		default:
			r.try()
		}
	})
}
