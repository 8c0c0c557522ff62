package pool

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

// neverOpen is the Breaker of a backend that was given none.
type neverOpen struct{}

func (neverOpen) Failed()    {}
func (neverOpen) Open() bool { return false }

// failed reports one failure of the server.
func (b *Backend) failed() {
	b.breaker.Failed()
	// With no address nothing was tried, so the failure is no news of the topology.
	if b.options.Follower != nil && !b.target.unresolved() {
		b.options.Follower.Suspect(b.target.Pool)
	}
}
