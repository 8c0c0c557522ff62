package copies

import (
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// read is one read of a hot key, for one client or several.
//
//	lookingUp ─▶ claiming ─▶ checking ─▶ timing ─▶ fetching ─▶ answer, and swap
//	    │ └──────────┴───────────┴─▶ askingOwner ─▶ answer
//	    └─▶ answer from the copy
//
// A read that chooses the owner starts at askingOwner.
type read struct {
	*holder
	reader
	key     *hotKey
	state   readState
	onReply stage.Done // advance, bound once

	iteration uint64   // in which the first step was queued
	joined    []reader // who share the answer

	replica     *replica
	filling     bool
	question    []byte
	fingerprint uint64
	placeholder token
	connection  uint64        // on which the placeholder was put
	timed       bool          // the owner was asked for life in a step of its own
	life        time.Duration // how long the record stays true without a write
	buffer      []byte
}

type readState uint8

const (
	askingOwner readState = iota // the client's own request is at the owner
	lookingUp                    // the copy is asked for its record
	claiming                     // a placeholder is offered to the copy
	checking                     // the owner is asked whether the copy is barred
	timing                       // the owner is asked when the key expires
	fetching                     // the owner is asked for the record
)

func (r *read) start() {
	r.question = r.dialect.question(r.question[:0], r.op)
	r.fingerprint = xxhash.Sum64(r.question)
	if r.key.worthCopying(r.fingerprint, r.env.Now()) {
		r.replica = r.key.choose(&r.hosts[r.op.Owner])
	}
	if r.replica == nil {
		r.askOwner()
		return
	}
	r.askCopy(lookingUp, r.dialect.lookUp(r.entry()))
}

func (r *read) advance(result stage.Result) {
	switch r.state {
	case askingOwner:
		r.answer(result)
	case lookingUp, claiming:
		r.heardCopy(result)
	case checking:
		r.heardBar(result)
	case timing:
		r.heardLife(result)
	case fetching:
		r.heardRecord(result)
	}
}

func (r *read) entry() entry { return entry{r.replica.name, r.question} }

func (r *read) askOwner() {
	r.endFill()
	r.state = askingOwner
	r.next.Handle(r.op, r.onReply)
}

func (r *read) askCopy(state readState, req request) {
	r.state = state
	r.replica.host.Send(r.op.Client, req.wire, req.shape, r.onReply)
}

func (r *read) heardCopy(result stage.Result) {
	if failed(result) {
		if !blamesClient(result) {
			r.replica.host.avoid(r.env.Now() + failurePause)
		}
		r.askOwner()
		return
	}
	switch found, record, placeholder := r.dialect.found(result.Reply); {
	case found == held:
		r.serve(record)
	case found == vacant && !r.replica.filling:
		r.beginFill()
		var claim request
		claim, r.placeholder = r.dialect.claim(r.entry())
		r.askCopy(claiming, claim)
	case found == claimed:
		if r.state == lookingUp {
			r.beginFill()
			r.placeholder = placeholder
		}
		r.connection = r.replica.host.Connection()
		r.askBar()
	case found == unusable:
		r.refuse()
		r.askOwner()
	default:
		r.askOwner()
	}
}

// serve answers from a copy's record, unless that is a refusal or damaged.
func (r *read) serve(record []byte) {
	reply := r.dialect.reply(&r.buffer, r.op, record)
	if reply == nil {
		r.refuse()
		r.askOwner()
		return
	}
	r.counters.hits++
	r.answer(stage.Result{Reply: reply})
}

func (r *read) refuse() { r.key.refuse(r.fingerprint, r.env.Now()) }

func (r *read) beginFill() { r.filling, r.replica.filling = true, true }

func (r *read) endFill() {
	if r.filling {
		r.filling, r.replica.filling = false, false
	}
}

// askBar must follow the placeholder and precede the record: see bar.
func (r *read) askBar() {
	b := r.replica.bar
	if b.host == nil {
		r.askLife()
		return
	}
	req := r.dialect.askBar(b.name)
	r.state = checking
	b.host.Send(stage.Client{}, req.wire, req.shape, r.onReply)
}

func (r *read) heardBar(result stage.Result) {
	if !failed(result) {
		if _, raised := r.dialect.barLeft(result.Reply); !raised {
			r.askLife()
			return
		}
		r.giveUpOn(r.replica) // whoever raised the bar may not live to report it
	}
	r.abandonFill()
	if result.Err != nil && result.Err.Failure == pool.Timeout { // the owner has had its time
		r.answer(result)
		return
	}
	r.refuse()
	r.askOwner()
}

// askLife must be answered before the record is asked for. The other way round, a
// key that expired in between would pass for absent, and its last value be kept.
// This way, only a write in between can change the answer, and a write takes the
// placeholder away.
func (r *read) askLife() {
	query := r.dialect.lifeQuery(r.op)
	if r.timed = query != nil; !r.timed {
		r.askRecord()
		return
	}
	r.state = timing
	r.next.Handle(r.env.Derive(r.op, query), r.onReply)
}

func (r *read) heardLife(result stage.Result) {
	if result.Err != nil {
		r.abandonFill()
		r.answer(result)
		return
	}
	r.life = r.dialect.life(result.Reply)
	r.askRecord()
}

func (r *read) askRecord() {
	op := r.op
	if wire := r.dialect.ownerRead(op); wire != nil {
		op = r.env.Derive(op, wire)
	}
	r.state = fetching
	r.next.Handle(op, r.onReply)
}

func (r *read) heardRecord(result stage.Result) {
	if result.Err != nil {
		r.abandonFill()
		r.answer(result)
		return
	}
	record := result.Reply
	if wire := r.dialect.undoRead(r.op, record); wire != nil {
		undo := r.env.Derive(r.op, wire)
		undo.Client = stage.Client{} // the client may leave once it is answered
		r.next.Handle(undo, func(stage.Result) {})
	}
	if !result.Failed {
		if result.Reply = r.dialect.reply(&r.buffer, r.op, record); result.Reply == nil {
			r.abandonFill()
			r.askOwner()
			return
		}
	}
	// A server that restarted may have given the same token to a newer placeholder.
	if r.replica.host.Connection() != r.connection {
		r.endFill()
		r.answer(result)
		return
	}
	if !r.timed {
		r.life = r.dialect.life(record)
	}
	if result.Failed || len(record) > MaxValueSize || r.life <= r.staleness {
		r.refuse()
		record = []byte(refusal)
	} else {
		r.counters.fills++
	}
	r.finishFill(r.dialect.swap(r.entry(), r.placeholder, record))
	r.answer(result)
}

// abandonFill frees the copy for another try. Clearing one is always safe.
func (r *read) abandonFill() { r.finishFill(r.dialect.clear(r.replica.name)) }

// finishFill sends a fill's last step, which no client waits for.
func (r *read) finishFill(req request) {
	r.endFill()
	env, host, key, fingerprint := r.env, r.replica.host, r.key, r.fingerprint
	host.Send(stage.Client{}, req.wire, req.shape, func(result stage.Result) {
		if result.Err != nil {
			host.avoid(env.Now() + failurePause)
		} else if result.Failed { // such as a server with a smaller item size
			key.refuse(fingerprint, env.Now())
		}
	})
}

// blamesClient reports whether a step failed only because its client has left or
// has no room for the reply.
func blamesClient(result stage.Result) bool {
	return result.Err != nil && result.Err.Failure == pool.TooLarge
}
