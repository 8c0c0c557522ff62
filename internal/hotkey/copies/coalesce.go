package copies

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// maxJoined bounds the readers that share one read; the next starts another.
	maxJoined = 256

	// A stage keeps this many reads for reuse, unless one has a large buffer.
	maxSpareReads  = 256
	maxSpareBuffer = 64 << 10
)

// reader is a client that waits for a read.
type reader struct {
	op   *stage.Op
	done stage.Done
}

// read joins an identical read if no step of that has been sent. One that has
// might have been served before a write that this client has seen acknowledged.
// A stage below that delays a step only makes the shared reply newer.
func (key *hotKey) read(who reader) {
	r := key.newest
	if r != nil && r.iteration == key.env.Iteration() && len(r.joined) < maxJoined &&
		r.op.Route == who.op.Route && r.op.Client.RESP3 == who.op.Client.RESP3 && bytes.Equal(r.op.Wire, who.op.Wire) {
		r.joined = append(r.joined, who)
		return
	}
	key.newest = key.newRead(key, who)
	key.newest.start()
}

func (s *holder) newRead(key *hotKey, who reader) *read {
	var r *read
	if last := len(s.spare) - 1; last >= 0 {
		r, s.spare = s.spare[last], s.spare[:last]
	} else {
		r = &read{holder: s}
		r.onCopy, r.onOwner = r.heardCopy, r.answer
	}
	r.key, r.reader, r.iteration = key, who, s.env.Iteration()
	return r
}

// answer ends a read. Only the first client paid for the reply, so another that
// cannot afford it, or that would inherit the first one's failure or lease,
// reads alone.
func (r *read) answer(result stage.Result) {
	if r.key.newest == r {
		r.key.newest = nil
	}
	r.done(result)
	for _, who := range r.joined {
		if result.Err != nil && result.Err.Failure == pool.TooLarge || store.IsPersonal(result) || !who.affords(len(result.Reply)) {
			r.newRead(r.key, who).start()
			continue
		}
		r.counters.coalesced++
		who.done(result)
	}
	clear(r.joined)
	r.reader, r.joined, r.replica = reader{}, r.joined[:0], nil
	if len(r.spare) < maxSpareReads && cap(r.buffer)+cap(r.question) <= maxSpareBuffer {
		r.spare = append(r.spare, r)
	}
}

func (who reader) affords(size int) bool {
	account := who.op.Client.Account
	if account == nil {
		return true
	}
	if !account.Charge(size) {
		return false
	}
	account.Refund(size)
	return true
}
