package history

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// maxOps bounds a Load's memory. Its clients stop there, and the test fails.
const maxOps = 10_000_000

// A Load drives real proxies of one pool and records the history. Its methods
// are for the test's own goroutine.
type Load struct {
	t        testing.TB
	protocol protocol.Name
	random   *rand.Rand
	began    time.Time
	values   atomic.Int64
	stops    []func()

	mu     sync.Mutex
	ops    []Op
	errors map[string]error // the first, by address
}

// Traffic is what some clients do to some keys.
type Traffic struct {
	Keys []string
	// Readers and Writers are connections to each proxy. A reader asks for one key
	// or for all at once. A writer mostly sets, and also deletes and expires.
	Readers, Writers int
	// ReadPause and WritePause are each client's mean rest between requests.
	ReadPause, WritePause time.Duration
	// ReadsPerWrite holds writers back to keep at least this ratio, which pauses
	// alone lose on a slow machine.
	ReadsPerWrite int
	// Pipeline, unless zero, has each writer send so many requests at once, half of them reads.
	Pipeline int
}

// NewLoad returns a Load with no traffic yet. The seed fixes each client's
// choices, though not their timing.
func NewLoad(t testing.TB, name protocol.Name, seed uint64) *Load {
	return &Load{t: t, protocol: name, random: rand.New(rand.NewPCG(seed, 0)), began: time.Now(), errors: map[string]error{}}
}

// Now is the history's clock.
func (l *Load) Now() time.Duration { return time.Since(l.began) }

// Start sends traffic to each address until stop or Finish is called.
func (l *Load) Start(traffic Traffic, addrs ...string) (stop func()) {
	l.t.Helper()
	ctx, cancel := context.WithCancel(l.t.Context())
	var running sync.WaitGroup
	for _, addr := range addrs {
		var credit atomic.Int64 // reads that no write has used up
		for i := range traffic.Readers + traffic.Writers {
			u := l.newUser(addr)
			act, pause, cost := u.read, traffic.ReadPause, int64(-1)
			if i >= traffic.Readers {
				act, pause, cost = u.change, traffic.WritePause, int64(traffic.ReadsPerWrite)
				if traffic.Pipeline > 0 {
					act = l.newPipeliner(u, traffic.Pipeline).exchange
				}
			}
			running.Go(func() {
				for ctx.Err() == nil && l.Len() < maxOps {
					rest := time.Duration(u.random.Int64N(int64(2*pause) + 1))
					if cost > 0 && credit.Load() < cost {
						time.Sleep(max(rest, time.Millisecond))
						continue
					}
					credit.Add(-cost)
					if act(traffic.Keys) != nil {
						rest += 20 * time.Millisecond // a dead proxy fails at once
					}
					time.Sleep(rest)
				}
			})
		}
	}
	stop = func() { cancel(); running.Wait() }
	l.stops = append(l.stops, stop)
	l.t.Cleanup(cancel)
	return stop
}

// Set writes a key once, with a TTL of whole seconds or none, and returns the time
// by which it has surely expired.
func (l *Load) Set(addr, key string, ttl time.Duration) (gone time.Duration) {
	l.t.Helper()
	u := l.newUser(addr)
	if err := u.set(key, ttl); err != nil {
		l.t.Fatalf("set %s: %v", key, err)
	}
	if ttl == 0 {
		return Never
	}
	return l.Now() + u.client.life(ttl).Max
}

// Record adds ops to the history, such as a Loss or a Lapse.
func (l *Load) Record(ops ...Op) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ops = append(l.ops, ops...)
}

// Len is the number of ops so far.
func (l *Load) Len() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.ops)
}

// Err is the first error that a client of addr met, if any.
func (l *Load) Err(addr string) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.errors[addr]
}

// Finish stops all traffic and returns the history.
func (l *Load) Finish() []Op {
	l.t.Helper()
	for _, stop := range l.stops {
		stop()
	}
	if len(l.ops) >= maxOps {
		l.t.Errorf("the load stopped early, at its limit of %d operations", maxOps)
	}
	return l.ops
}

// Verify stops all traffic, and fails the test if the history breaks the promise.
func (l *Load) Verify() {
	l.t.Helper()
	ops := l.Finish()
	if violations := Check(ops); len(violations) > 0 {
		l.t.Errorf("%d of %d operations broke the promise; the first:\n%v", len(violations), len(ops), violations[0])
	}
}

// A user is one client that records what it does.
type user struct {
	load   *Load
	addr   string
	client client
	random *rand.Rand
}

func (l *Load) newUser(addr string) *user {
	l.t.Helper()
	return &user{l, addr, dial(l.t, l.protocol, addr), rand.New(rand.NewPCG(l.random.Uint64(), 0))}
}

func (u *user) read(keys []string) error {
	if u.random.IntN(4) > 0 {
		keys = keys[u.random.IntN(len(keys)):][:1]
	}
	start := u.load.Now()
	values, err := u.client.get(keys)
	ops := slices.Repeat([]Op{{Kind: Read}}, len(keys))
	for i, key := range keys {
		ops[i].Key = key
		if err == nil {
			ops[i].Value = values[i]
		}
	}
	return u.record(start, err, ops...)
}

func (u *user) change(keys []string) error {
	key, start := keys[u.random.IntN(len(keys))], u.load.Now()
	switch u.random.IntN(8) {
	case 0:
		return u.record(start, u.client.remove(key), Op{Kind: Delete, Key: key})
	case 1:
		return u.record(start, u.client.expire(key), Op{Kind: Delete, Key: key})
	}
	return u.set(key, 0)
}

func (u *user) set(key string, ttl time.Duration) error {
	op := Op{Kind: Write, Key: key, Value: fmt.Sprint(key, "=", u.load.values.Add(1))}
	if ttl != 0 {
		op.Life = u.client.life(ttl)
	}
	start := u.load.Now()
	return u.record(start, u.client.set(key, op.Value, ttl), op)
}

func (u *user) record(start time.Duration, err error, ops ...Op) error {
	l, end := u.load, u.load.Now()
	for i := range ops {
		ops[i].Start, ops[i].End, ops[i].Failed, ops[i].Via = start, end, err != nil, u.addr
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ops = append(l.ops, ops...)
	if l.errors[u.addr] == nil {
		l.errors[u.addr] = err
	}
	return err
}
