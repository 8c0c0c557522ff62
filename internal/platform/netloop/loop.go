// Package netloop runs sockets on a single-threaded event loop. It knows no
// protocol. On Linux it drives epoll directly; elsewhere, or when built with
// the tag "portable", goroutines over net.Conn stand in for the kernel's
// readiness events.
//
// One iteration waits for events, reads each ready socket once, runs posted
// tasks and due timers, and only then writes each socket once. Writing last is
// the point: one send carries everything the iteration produced for a peer.
//
// Apart from Post, Call, Stop and pipes, a Loop and all that belongs to it may be used
// only from the loop's own goroutine.
package netloop

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/buffer"
)

const (
	readSize  = 64 << 10 // most read from one socket in an iteration, for fairness
	maxPieces = 64       // chunks in one send
	forever   = time.Duration(-1)
)

var processStart = time.Now()

// Clock is the monotonic time that all loops share.
func Clock() time.Duration { return time.Since(processStart) }

// Loop owns a set of connections and timers.
type Loop struct {
	// Arena backs the buffers of the loop's connections.
	Arena buffer.Arena

	poller   *poller
	batch    batch
	activity activity
	now      time.Duration
	timers   timerHeap
	ready    []*Conn // have input to read or deliver
	dirty    []*Conn // have output to write, or are closing
	spare    []*Conn // swapped with ready or dirty while that list is served
	scratch  []byte
	pieces   [maxPieces][]byte
	flushes  uint64
	stopped  bool

	guest  bool
	raised atomic.Pointer[Pipe] // lists the pipes that have news
	asleep atomic.Bool          // a guest is waiting, or about to

	// The inbox is bounded by its posters: each waits for its task or holds a
	// descriptor for it.
	inboxLock   sync.Mutex
	inbox       []func()
	inboxClosed bool
	done        chan struct{}
}

// Owner is the code that a loop runs on behalf of.
type Owner interface {
	// EndIteration runs after the iteration's writes, and is told how long it has
	// worked. It returns how long the loop should nap so that more events gather,
	// normally zero.
	EndIteration(events int, work time.Duration) time.Duration
}

// New returns a loop that is ready to Run.
func New() (*Loop, error) {
	poller, err := newPoller()
	if err != nil {
		return nil, err
	}
	return &Loop{poller: poller, now: Clock(), scratch: make([]byte, readSize), done: make(chan struct{})}, nil
}

// BeGuest, called before Run, is for a loop inside another program. It then waits
// only as any goroutine does, never on its thread. Only a guest serves pipes.
func (l *Loop) BeGuest() { l.guest = true }

// ShareSystemCalls has the loop pass its reads and writes to the kernel several
// at a time, through io_uring. After an error it goes on with a call for each.
func (l *Loop) ShareSystemCalls() error { return l.batch.start() }

// Now is the Clock as read at the start of this iteration.
func (l *Loop) Now() time.Duration { return l.now }

// Flushes changes whenever queued output may have been written.
func (l *Loop) Flushes() uint64 { return l.flushes }

// Run serves until Stop.
func (l *Loop) Run(owner Owner) {
	for !l.stopped {
		woken := l.wait()
		l.now = Clock()
		l.activity.observe(l.now, len(l.ready) > 0)
		if woken {
			l.runInbox()
		}
		events := len(l.ready)
		l.serve(&l.ready, (*Conn).serveInput)
		l.fireTimers()
		l.flush()
		work := Clock() - l.now
		if nap := owner.EndIteration(events, work); nap > 0 && len(l.ready) == 0 {
			l.nap(nap)
		}
		if !l.activity.busy {
			l.activity.worked(work)
		}
	}
	l.inboxLock.Lock()
	l.inboxClosed = true
	l.inboxLock.Unlock()
	l.runInbox()
	l.flush()
	l.batch.close()
	l.poller.close()
	close(l.done)
}

// Post queues task to run on the loop, and reports false if the loop has ended.
func (l *Loop) Post(task func()) bool {
	l.inboxLock.Lock()
	defer l.inboxLock.Unlock()
	if l.inboxClosed {
		return false
	}
	l.inbox = append(l.inbox, task)
	if len(l.inbox) == 1 {
		l.poller.wake()
	}
	return true
}

// Call runs task on the loop and waits for it, unless the loop has ended.
func (l *Loop) Call(task func()) {
	finished := make(chan struct{})
	if l.Post(func() { task(); close(finished) }) {
		<-finished
	}
}

// Stop ends Run and waits for it. The owner closes its connections first.
func (l *Loop) Stop() {
	l.Post(func() { l.stopped = true })
	<-l.done
}

func (l *Loop) wait() (woken bool) {
	if l.guest {
		return l.waitAsGuest()
	}
	return l.poller.wait(l.now, l.waitUntil(), l.activity.busy)
}

// nap has a guest let the goroutines that it has just answered ask again.
func (l *Loop) nap(length time.Duration) {
	if l.guest {
		runtime.Gosched()
	} else {
		l.poller.nap(length)
	}
}

// waitUntil is the time at which the next wait must end.
func (l *Loop) waitUntil() time.Duration {
	switch {
	case len(l.ready) > 0 || len(l.dirty) > 0:
		return l.now
	case len(l.timers) > 0:
		return max(l.timers[0].when, l.now)
	default:
		return forever
	}
}

func (l *Loop) runInbox() {
	l.inboxLock.Lock()
	tasks := l.inbox
	l.inbox = nil
	l.inboxLock.Unlock()
	for _, task := range tasks {
		task()
	}
}

func (l *Loop) flush() {
	for len(l.dirty) > 0 {
		l.flushes++
		l.serve(&l.dirty, (*Conn).serveOutput)
		l.flushes++
	}
}

// serve visits the connections now on a list; visits may refill the list.
func (l *Loop) serve(list *[]*Conn, visit func(*Conn)) {
	conns := *list
	*list = l.spare
	for i, conn := range conns {
		visit(conn)
		conns[i] = nil
	}
	l.batch.run()
	l.spare = conns[:0]
}

const (
	// A loop turns busy after more than busyWaits waits or busyWork of work within
	// one activityWindow, which a round of heartbeats or a lone multi-get does not
	// reach. It stays busy until an activityWindow passes with no event.
	activityWindow = 20 * time.Millisecond
	busyWaits      = 32
	busyWork       = time.Millisecond
)

// activity tells flowing traffic from a trickle, since each has its own cheapest
// way to wait.
type activity struct {
	busy      bool
	waits     int
	work      time.Duration
	since     time.Duration
	lastEvent time.Duration
}

// observe notes that a wait has ended.
func (a *activity) observe(now time.Duration, eventful bool) {
	if now-a.since > activityWindow {
		a.since, a.waits, a.work = now, 0, 0
	}
	if eventful {
		a.lastEvent = now
	}
	a.waits++
	a.busy = a.waits > busyWaits || a.busy && now-a.lastEvent < activityWindow
}

// worked notes the length of an iteration of a loop that is not busy. Long
// iterations make few waits, and meanwhile nobody may be serving Go's poller.
func (a *activity) worked(length time.Duration) {
	a.work += length
	a.busy = a.work > busyWork
}
