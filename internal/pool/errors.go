package pool

import (
	"fmt"
	"strings"
)

// fullReply starts what Redis says to a connection too many, before it hangs up.
const fullReply = "ERR max number of clients"

// Failure classifies why a call got no reply.
type Failure uint8

const (
	// Unavailable means there was no connection, so the request was never sent.
	Unavailable Failure = iota
	// Overloaded means the backend's queue was full, so it was never sent.
	Overloaded
	// Timeout means the deadline passed. The request may still take effect.
	Timeout
	// Disconnected means the connection broke. It may have taken effect.
	Disconnected
	// TooLarge means the reply came but there was no room for it.
	TooLarge
	// Failures is the number of kinds.
	Failures
)

// String is the failure's metric label.
func (f Failure) String() string {
	return [Failures]string{"unavailable", "overloaded", "timeout", "disconnected", "too_large"}[f]
}

// Error says why a call got no reply, in words fit for the client.
type Error struct {
	Failure Failure
	Message string
}

func (e *Error) Error() string { return e.Message }

// MayHaveRun reports whether the request may have taken effect, or yet may.
func (e *Error) MayHaveRun() bool { return e.Failure != Unavailable && e.Failure != Overloaded }

// noteFull looks at the first thing that a server says. A shared backend will
// connect again, so only a private one keeps the reason.
func (b *Backend) noteFull(reply string) {
	if b.isPrivate() && strings.HasPrefix(reply, fullReply) {
		b.fatalCause = "is at its maxclients, and this command needs a connection of its own"
	}
}

func (b *Backend) failure(kind Failure, what string) *Error {
	if b.fatalCause != "" {
		what = b.fatalCause
	}
	return &Error{Failure: kind, Message: fmt.Sprintf("server %q %s", b.target.Server, what)}
}

// A Breaker is the whole process's verdict on one server. Every event loop calls
// it, so it must neither block nor take a lock.
type Breaker interface {
	// Failed notes one refused dial, one connection that broke with calls on it,
	// or one round of timeouts, however many calls it cost. Idle closes, error
	// replies and time spent waiting in the proxy are not failures.
	Failed()
	// Open makes calls fail at once.
	Open() bool
}

// failed reports one failure of the server.
func (b *Backend) failed() {
	if b.breaker != nil {
		b.breaker.Failed()
	}
	// With no address nothing was tried, so the failure is no news of the topology.
	if b.options.Follower != nil && !b.target.unresolved() {
		b.options.Follower.Suspect(b.target.Pool)
	}
}
