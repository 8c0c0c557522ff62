package blocking

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
)

// A server serves its blocked clients in the order in which they came. So those
// that a plan took off their server, and any that come meanwhile, go to the next
// one at a time, oldest first.

// Line has the blocking commands of a process that wait to be sent. It holds at
// most one for each client, and is empty unless keys are changing servers.
type Line struct {
	tickets atomic.Uint64
	length  atomic.Int64 // spares other commands the lock

	mu     sync.Mutex
	byKey  map[string][]*turn // oldest first
	pauses int
}

// A turn is one command's place in the line.
type turn struct {
	ticket uint64
	keys   []string
	// follows is set for a command that is only here lest it pass the others. It
	// draws no more in, or the line of a busy key would never end.
	follows bool
	wake    func() // may be called on any loop, and needlessly
}

// Pause keeps displaced commands from being sent until resume, by when
// every loop must have put its own in line.
func (l *Line) Pause() (resume func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pauses++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.pauses--
		for _, turns := range l.byKey {
			turns[0].wake()
		}
	}
}

// hasOlder reports whether a new command on these keys must wait in line.
func (l *Line) hasOlder(keys [][]byte) bool {
	if l.length.Load() == 0 {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(keys, func(key []byte) bool {
		turns := l.byKey[string(key)]
		return turns != nil && !turns[0].follows
	})
}

func (l *Line) join(ticket uint64, keys [][]byte, follows bool, wake func()) *turn {
	t := &turn{ticket: ticket, follows: follows, wake: wake}
	l.length.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byKey == nil {
		l.byKey = map[string][]*turn{}
	}
	for _, name := range keys {
		key := string(name)
		if at, again := l.find(key, t); !again {
			l.byKey[key], t.keys = slices.Insert(l.byKey[key], at, t), append(t.keys, key)
		}
	}
	return t
}

func (l *Line) find(key string, t *turn) (at int, found bool) {
	return slices.BinarySearchFunc(l.byKey[key], t, func(a, b *turn) int { return cmp.Compare(a.ticket, b.ticket) })
}

// hasCome reports whether t is the oldest for each of its keys.
func (l *Line) hasCome(t *turn) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pauses == 0 && !slices.ContainsFunc(t.keys, func(key string) bool { return l.byKey[key][0] != t })
}

func (l *Line) leave(t *turn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, key := range t.keys {
		at, _ := l.find(key, t)
		turns := slices.Delete(l.byKey[key], at, at+1)
		if l.byKey[key] = turns; len(turns) == 0 {
			delete(l.byKey, key)
		} else if at == 0 {
			turns[0].wake()
		}
	}
	if l.length.Add(-1) == 0 {
		l.byKey = nil
	}
}
