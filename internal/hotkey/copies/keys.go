package copies

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// recentQuestions is how many different reads of one key a loop remembers.
	recentQuestions = 256
	// refusalPause is how long a reply that cannot be copied is read from the
	// owner without a look at any copy.
	refusalPause = time.Second
)

// hotKey is a key that has copies.
type hotKey struct {
	*holder
	copies []*replica // in any state
	active []*replica
	owner  *host // or in a replicated pool, the nearest that holds it
	turn   int   // where the next choice starts, so that ties rotate
	newest *read // the read that others may join, if it is still unsent
	pinned bool
	mix    mix

	questions [recentQuestions]question
}

// replica is one copy of a hot key.
type replica struct {
	*life
	host      *host
	name      []byte
	clear     store.Request // made once, as every write sends it
	tombstone tombstone
	filling   bool // this loop is filling it
}

// life is what a loop knows of a copy from plan to plan.
type life struct {
	promotion  string
	stuck      bool // it could not be cleared, so this loop reads it no more
	over       bool // it has left the plan, so no proxy reads it any more
	tombstoned bool // this loop put its tombstone
}

// question is one way of reading a key, such as HGET with a certain field.
type question struct {
	fingerprint  uint64
	refusedUntil time.Duration
}

// newHotKey takes each copy's life from lives.
func (h *holder) newHotKey(p *plan.Plan, planned plan.HotKey, lives map[string]*life) *hotKey {
	key := &hotKey{holder: h, owner: h.nearestHolder(planned.Key), pinned: planned.Pinned}
	for _, c := range planned.Copies {
		name, index := c.Locate(h.pool, planned.Key)
		if index < 0 {
			continue
		}
		r := &replica{life: lives[c.Promotion], host: &h.hosts[index], name: name, clear: h.dialect.Delete(name), tombstone: h.tombstoneFor(p, planned, c)}
		key.copies = append(key.copies, r)
		// A server that is out misses invalidations. Its copies get new names before it returns.
		if c.State == plan.CopyActive && p.Outage(h.pool.Name, c.Server) == nil {
			key.active = append(key.active, r)
		}
	}
	return key
}

func (k *hotKey) spreads(command *protocol.Command) bool {
	return len(k.active) > 0 && command.Is(protocol.Repeatable)
}

// worthCopying notes a question, and reports whether it was asked lately and not
// refused. One-off questions, such as each player's rank, would only crowd the
// common ones out of a copy.
func (k *hotKey) worthCopying(fingerprint uint64, now time.Duration) bool {
	q := &k.questions[fingerprint%recentQuestions]
	if q.fingerprint != fingerprint {
		*q = question{fingerprint: fingerprint}
		return false
	}
	return now >= q.refusedUntil
}

func (k *hotKey) refuse(fingerprint uint64, now time.Duration) {
	k.questions[fingerprint%recentQuestions] = question{fingerprint, now + refusalPause}
}
