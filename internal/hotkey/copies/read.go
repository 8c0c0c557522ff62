package copies

import (
	"errors"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// read is one read of a hot key, for one client or several. It looks at a copy, and
// answers from that, or fills it, or else asks the owner.
type read struct {
	*holder
	reader
	key *hotKey
	// These are heardCopy and answer, bound once so that a hit allocates nothing.
	onCopy, onOwner stage.Done

	iteration uint64   // in which the first step was queued
	joined    []reader // who share the answer

	replica     *replica
	question    []byte
	fingerprint uint64
	lookUp      store.Request
	buffer      []byte
}

func (r *read) start() {
	r.key.mix.add(1, 0)
	r.question = r.records.Field(r.question[:0], r.op)
	r.fingerprint = xxhash.Sum64(r.question)
	if r.key.worthCopying(r.fingerprint, r.env.Now()) {
		r.replica = r.key.choose()
	}
	if r.replica == nil {
		r.askOwner()
		return
	}
	r.lookUp = r.records.LookUp(r.slot())
	client := r.op.Client
	client.Impatient = r.pool.Replication != nil // whose readers need wait for no one server
	r.replica.host.Send(client, r.lookUp.Wire, r.lookUp.Shape, r.onCopy)
}

func (r *read) slot() store.Slot { return store.Slot{Key: r.replica.name, Field: r.question} }
func (r *read) askOwner()        { r.next.Handle(r.op, r.onOwner) }
func (r *read) refuse()          { r.key.refuse(r.fingerprint, r.env.Now()) }

func (r *read) heardCopy(result stage.Result) {
	switch found := r.lookUp.Decode(result); {
	case found.Outcome == store.Found:
		r.serve(found.Value)
	case found.Outcome == store.Claimed:
		r.newFill().Resume(found)
	case found.Outcome == store.Absent && !r.replica.filling:
		r.newFill().Start()
	default:
		r.bypass(found)
	}
}

// serve answers from a copy's record, unless that is a refusal or damaged.
func (r *read) serve(record []byte) {
	reply := r.records.Answer(&r.buffer, r.op, record)
	if reply == nil {
		r.refuse()
		r.askOwner()
		return
	}
	r.counters.hits++
	r.answer(stage.Result{Reply: reply})
}

// bypass goes round a copy that can be neither read nor filled just now.
func (r *read) bypass(found store.Reply) {
	switch failure, unanswered := errors.AsType[*pool.Error](found.Err); {
	case found.Outcome == store.Unexpected:
		r.refuse()
	case found.Outcome == store.Refused, unanswered && failure.Failure != pool.TooLarge: // that is the client's fault
		r.replica.host.avoid(r.env.Now() + failurePause)
	}
	r.askOwner()
}

// newFill returns the fill of the chosen copy. No client waits for its last step, by
// when r may be serving another.
func (r *read) newFill() *store.Fill {
	key, c, fingerprint, claimed := r.key, r.replica, r.fingerprint, false
	c.filling = true
	return &store.Fill{
		Target: c.host, Layout: r.records, Slot: r.slot(), Over: store.Claimed,
		Read: func(put func(store.Reply)) {
			claimed = true
			r.checkTombstone(func(record store.Reply) {
				c.filling = false
				put(record)
			})
		},
		Done: func(reply store.Reply) {
			switch {
			case !claimed:
				c.filling = false
				r.bypass(reply)
			case reply.Outcome == store.Unanswered:
				c.host.avoid(key.env.Now() + failurePause)
			case reply.Outcome == store.Refused: // such as a server with a smaller item size
				key.refuse(fingerprint, key.env.Now())
			}
		},
	}
}

// noRecord frees the copy for another try. Clearing one is always safe.
var noRecord = store.Reply{Outcome: store.Absent}

// checkTombstone must follow the placeholder and precede the record: see tombstone.
func (r *read) checkTombstone(put func(store.Reply)) {
	t := r.replica.tombstone
	if t.host == nil {
		r.readRecord(put)
		return
	}
	r.dialect.TTL(t.name).Run(t.host, func(reply store.Reply) {
		switch reply.Outcome {
		case store.Absent:
			r.readRecord(put)
			return
		case store.Found:
			r.giveUpOn(r.replica) // whoever put the tombstone may not live to report it
		}
		put(noRecord)
		if failure, ok := errors.AsType[*pool.Error](reply.Err); ok && failure.Failure == pool.Timeout {
			r.answer(stage.Result{Err: failure}) // the owner has had its time
			return
		}
		r.refuse()
		r.askOwner()
	})
}

func (r *read) readRecord(put func(store.Reply)) {
	r.records.Read(store.Chain{Env: r.env, Next: r.next, Op: r.op}, func(result stage.Result, life time.Duration) {
		record := result.Reply
		if result.Err != nil {
			put(noRecord)
			r.answer(result)
			return
		}
		if !result.Failed {
			if result.Reply = r.records.Answer(&r.buffer, r.op, record); result.Reply == nil {
				put(noRecord)
				r.askOwner()
				return
			}
		}
		if result.Failed || len(record) > MaxValueSize || life <= r.staleness {
			r.refuse()
			record = []byte(store.Refusal)
		} else {
			r.counters.fills++
		}
		put(store.Reply{Outcome: store.Found, Item: store.Item{Value: record}})
		r.answer(result)
	})
}
