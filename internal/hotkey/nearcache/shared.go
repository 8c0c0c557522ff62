package nearcache

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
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
	// notBefore is a time on the loops' clock before which no fill may begin.
	notBefore atomic.Int64

	watches int // guarded by Shared.mu
}

// A watch lasts as long as one loop claims a key's writes. Loops change plans at
// different moments, so replies are kept only while all have an armed watch.
type watch struct {
	shared         *Shared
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
func (w *watch) current(now time.Duration) (version uint64, fillable bool) {
	// The version is read first and stop raises it last, so a fill that races with
	// stop is either refused or outdated.
	version = w.key.version.Load()
	return version, w.key.armed.Load() == w.shared.loops.Load() && int64(now) >= w.key.notBefore.Load()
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

func (w *watch) arm(notBefore time.Duration) {
	if w.stopped {
		return
	}
	w.shared.mu.Lock()
	defer w.shared.mu.Unlock()
	w.key.notBefore.Store(max(w.key.notBefore.Load(), int64(notBefore)))
	w.armed = true
	w.key.armed.Add(1)
}

func armAll(watches []*watch, notBefore time.Duration) {
	for _, w := range watches {
		w.arm(notBefore)
	}
}

var fences = map[protocol.Name][]byte{
	protocol.Redis:     []byte("*1\r\n$4\r\nPING\r\n"),
	protocol.Memcached: []byte("version\r\n"),
}

// armAfterEarlierWrites deals with writes that the loop admitted before their
// keys were hot, which will raise no version. They have run once the owner
// answers a request queued behind them. Where that proves nothing, they are
// given the time to finish or fail.
func armAfterEarlierWrites(env stage.Env, table *routing.Pool, watches []*watch) {
	timedOut := env.Now() + 2*table.Timeout // at the owner, then at the copies
	byOwner := map[int][]*watch{}
	for _, w := range watches {
		// Such a write may still be clearing a copy that a fill would read.
		if slices.ContainsFunc(w.hot.Copies, func(c plan.Copy) bool { return c.State != plan.CopyAnnounced }) {
			w.arm(timedOut)
			continue
		}
		owner := table.Place(w.hot.Key)
		byOwner[owner] = append(byOwner[owner], w)
	}
	for owner, behind := range byOwner {
		env.Server(table, owner).Send(stage.Client{}, fences[table.Protocol], protocol.Single, func(result stage.Result) {
			if result.Err != nil {
				armAll(behind, timedOut)
			} else {
				armAll(behind, 0)
			}
		})
	}
}
