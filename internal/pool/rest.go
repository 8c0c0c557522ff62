package pool

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// A connection is in one database, so each of a pool's has backends of its own. All but
// the first's rest until they are used: they have no connection, and no timer.

// restAfter is the least time with no request after which a backend rests again.
const restAfter = 4 * time.Second

func (b *Backend) mayRest() bool { return b.target.Number > 0 && !b.isPrivate() }

// wake has a resting backend connect.
func (b *Backend) wake() {
	b.resting = false
	b.dial()
	b.watchForRest()
}

func (b *Backend) watchForRest() {
	b.requestsSeen = b.stats.requests
	b.loop.Schedule(&b.restDue, b.loop.Now()+restAfter)
}

// restIfUnused leaves a backend that is dialing for the next time.
func (b *Backend) restIfUnused() {
	switch l := b.link; {
	case b.stats.requests != b.requestsSeen || b.waiting.head != nil || l != nil && !l.idle():
		b.watchForRest()
		return
	case l != nil:
		l.end(nil)
	case !b.redial.IsSet():
		b.watchForRest()
		return
	}
	b.resting, b.down, b.attempts = true, nil, 0
	b.loop.Cancel(&b.redial)
	b.loop.Cancel(&b.keepAliveDue)
	b.loop.Cancel(&b.roleDue)
}

// lacksDatabase says in a client's words that that is why a connection failed, or is empty.
func (t Target) lacksDatabase(cause error) string {
	if !NoSuchDatabase(cause) {
		return ""
	}
	return fmt.Sprintf("has no database %d; raise databases in its own configuration, or lower the pool's", t.Access.Database)
}

// NoSuchDatabase reports whether a connection failed because the server has too few.
func NoSuchDatabase(err error) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Command == "SELECT" && (strings.Contains(refusal.Reply, "out of range") || strings.Contains(refusal.Reply, "cluster mode"))
}
