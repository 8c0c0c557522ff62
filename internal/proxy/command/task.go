package command

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"runtime/debug"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Task is a coroutine on an event loop, so that a command of several steps can wait
// for each in line. The loop and its tasks take turns, and never run at once.
//
// A task goes on inside the callback that it waited for. So its next step is in flight
// before the last one has landed, and no barrier passes in between.
//
// It runs to its end even if its client leaves, since a write may have copies left to
// clear. Every reply comes or times out, and Cancel ends the waits for anything else.
type Task struct {
	// AfterAnswer, if the body of a slow command sets it, runs once the answer is queued.
	AfterAnswer func()

	session   Session
	body      func(*Task)
	loop      *netloop.Loop
	timer     netloop.Timer
	resume    func() (struct{}, bool)
	stop      func()
	yield     func(struct{}) bool
	parked    bool
	cancelled bool
}

// An ended task is kept for the next body, since growing a new stack costs more than
// most commands do.
const (
	maxSpareTasks = 64
	spareTaskLife = time.Second
)

// Tasks are those of one loop: one for each suspended session, and at most one for
// each request in flight. iter.Pull ties a coroutine to its maker's thread if that is
// locked, which a loop's never is.
type Tasks struct {
	loop   *netloop.Loop
	live   map[*Task]struct{}
	spare  []*Task
	expiry netloop.Timer
}

// NewTasks returns an empty set.
func NewTasks(loop *netloop.Loop) *Tasks {
	ts := &Tasks{loop: loop, live: map[*Task]struct{}{}}
	ts.expiry.Fire = ts.stopSpare
	return ts
}

// Go runs body until it first waits.
func (ts *Tasks) Go(session Session, body func(*Task)) {
	var t *Task
	if last := len(ts.spare) - 1; last >= 0 {
		t, ts.spare = ts.spare[last], ts.spare[:last]
	} else {
		t = &Task{loop: ts.loop}
		t.timer.Fire = t.Wake
		t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) { ts.run(t, yield) })
	}
	t.session, t.body, ts.live[t] = session, body, struct{}{}
	t.resume()
}

var errStopped = errors.New("the loop has ended")

func (ts *Tasks) run(t *Task, yield func(struct{}) bool) {
	defer func() {
		if cause := recover(); cause != nil && cause != any(errStopped) {
			panic(fmt.Sprintf("%v\n\n%s", cause, debug.Stack())) // iter.Pull would lose this stack
		}
	}()
	t.yield = yield
	for again := true; again; again = yield(struct{}{}) {
		t.body(t)
		delete(ts.live, t)
		if len(ts.spare) == maxSpareTasks {
			return
		}
		t.session, t.body, t.AfterAnswer, t.cancelled = nil, nil, nil, false
		ts.spare = append(ts.spare, t)
		ts.loop.ScheduleBy(&ts.expiry, ts.loop.Now()+spareTaskLife)
	}
}

func (ts *Tasks) stopSpare() {
	for _, t := range ts.spare {
		t.stop()
	}
	ts.spare = nil
}

// WakeAll has every task look again, for the plan or the lease has changed.
func (ts *Tasks) WakeAll() {
	for t := range ts.live {
		t.Wake()
	}
}

// Stop unwinds the tasks that are left when the loop has ended.
func (ts *Tasks) Stop() {
	for t := range ts.live {
		t.parked = false
		t.stop()
	}
	clear(ts.live)
	ts.stopSpare()
}

// Wake has a task that waits look again at what it waits for. One that is running
// will look before it next waits. It does no harm to call it needlessly, or too late.
func (t *Task) Wake() {
	if t.parked {
		t.parked = false
		t.resume()
	}
}

// PostWake is Wake from any loop.
func (t *Task) PostWake() { t.loop.Post(t.Wake) }

// Cancel says that the client has left.
func (t *Task) Cancel() {
	t.cancelled = true
	t.Wake()
}

// Cancelled reports whether the client has left.
func (t *Task) Cancelled() bool { return t.cancelled }

func (t *Task) park() {
	if t.parked = true; !t.yield(struct{}{}) {
		panic(errStopped)
	}
}

// Until waits for something that is sure to happen, and to call Wake.
func (t *Task) Until(happened func() bool) {
	for !happened() {
		t.park()
	}
}

// Wait returns at the next Wake, the next plan or the limit.
func (t *Task) Wait(limit time.Duration) {
	t.loop.Schedule(&t.timer, t.loop.Now()+limit)
	t.park()
	t.loop.Cancel(&t.timer)
}

// WaitFor waits until ready, and reports false if the limit passes or the client leaves first.
func (t *Task) WaitFor(limit time.Duration, ready func() bool) bool {
	for deadline := t.loop.Now() + limit; !ready(); t.Wait(deadline - t.loop.Now()) {
		if t.cancelled || t.loop.Now() >= deadline {
			return false
		}
	}
	return true
}

// Sleep reports false if the client has left.
func (t *Task) Sleep(delay time.Duration) bool {
	return !t.WaitFor(delay, t.Cancelled)
}

// All starts n steps side by side, and returns their results, to keep.
func (t *Task) All(n int, start func(i int, done stage.Done)) []stage.Result {
	results, pending := make([]stage.Result, n), n
	for i := range n {
		start(i, func(result stage.Result) {
			result.Reply = bytes.Clone(result.Reply)
			results[i] = result
			if pending--; pending == 0 {
				t.Wake()
			}
		})
	}
	t.Until(func() bool { return pending == 0 })
	return results
}

// Await is All for one step.
func (t *Task) Await(start func(done stage.Done)) stage.Result {
	return t.All(1, func(_ int, done stage.Done) { start(done) })[0]
}

// Ask sends one request past the stages. A RESP reply comes in RESP2.
func (t *Task) Ask(server stage.Server, wire []byte) stage.Result {
	return t.Await(func(done stage.Done) { server.Send(t.session.Client(), wire, protocol.Single, done) })
}

// AskAll is Ask for several servers at once.
func (t *Task) AskAll(servers []routing.Place, wire []byte) []stage.Result {
	return t.AskEach(servers, func(int) []byte { return wire })
}

// AskEach is AskAll for requests that differ.
func (t *Task) AskEach(servers []routing.Place, wire func(i int) []byte) []stage.Result {
	routes, client := t.session.Routes(), t.session.Client()
	return t.All(len(servers), func(i int, done stage.Done) {
		routes.Server(servers[i]).Send(client, wire(i), protocol.Single, done)
	})
}
