package nearcache

import (
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Shared is how the event loops of a process tell each other of writes.
type Shared struct {
	loops atomic.Int32

	mu   sync.Mutex // taken only when a plan changes
	keys map[keyName]*sharedKey
}

// NewShared returns the state for one process.
func NewShared() *Shared { return &Shared{keys: map[keyName]*sharedKey{}} }

// Feature returns one event loop's near cache. Every loop must have its own
// before any is given a plan.
func (s *Shared) Feature() stage.Feature {
	s.loops.Add(1)
	return &feature{shared: s}
}

type keyName struct{ pool, key string }

// sharedKey is a key that is hot in the plan of at least one loop.
type sharedKey struct {
	name keyName
	// version is raised to clear the key: a reply is good only while this is what
	// it was before the read was sent.
	version atomic.Uint64
	// armed counts the loops on which every write of the key raises version.
	armed atomic.Int32

	watches int // guarded by Shared.mu
}

// A watch lasts as long as one loop claims a key's writes. Loops change plans at
// different moments, so replies are kept only while all have an armed watch.
type watch struct {
	shared         *Shared
	cache          *poolCache
	key            *sharedKey
	hot            plan.HotKey
	armed, stopped bool
}

func (s *Shared) watch(pool, key string) *watch {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := keyName{pool, key}
	if s.keys[name] == nil {
		s.keys[name] = &sharedKey{name: name}
	}
	s.keys[name].watches++
	return &watch{shared: s, key: s.keys[name]}
}

// current returns the key's version, and whether a reply may be kept under it.
func (w *watch) current() (version uint64, fillable bool) {
	// The version is read first and stop raises it last, so a fill that races with
	// stop is either refused or outdated.
	version = w.key.version.Load()
	return version, w.key.armed.Load() == w.shared.loops.Load()
}

// stop must come before the loop admits a write that it does not claim.
func (w *watch) stop() {
	w.stopped = true
	if w.armed {
		w.key.armed.Add(-1)
	}
	w.key.version.Add(1)

	w.shared.mu.Lock()
	defer w.shared.mu.Unlock()
	if w.key.watches--; w.key.watches == 0 {
		delete(w.shared.keys, w.key.name)
	}
}

func (w *watch) arm() {
	if !w.stopped {
		w.armed = true
		w.key.armed.Add(1)
	}
}
