package command

import (
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

type idleOwner struct{}

func (idleOwner) EndIteration(int, time.Duration) time.Duration { return 0 }

// onLoop runs test on a loop, and then stops that and the tasks that are left.
func onLoop(t *testing.T, test func(*Tasks)) {
	t.Helper()
	loop, err := netloop.New()
	if err != nil {
		t.Fatal(err)
	}
	tasks := NewTasks(loop)
	loop.Post(func() {
		test(tasks)
		go loop.Stop()
	})
	loop.Run(idleOwner{})
	if tasks.Stop(); len(tasks.live)+len(tasks.spare) > 0 {
		t.Error("tasks outlived their loop")
	}
}

func TestATaskGoesOnInsideItsLastReplyAndKeepsThemAll(t *testing.T) {
	onLoop(t, func(tasks *Tasks) {
		var late stage.Done
		var results []stage.Result
		borrowed := []byte("1")
		tasks.Go(nil, func(task *Task) {
			results = task.All(2, func(i int, done stage.Done) {
				if late = done; i == 0 {
					done(Reply(borrowed))
				}
			})
		})
		tasks.WakeAll()
		if results != nil {
			t.Error("it went on with a reply missing")
		}
		borrowed[0] = '2'
		late(Reply(borrowed))
		if len(results) != 2 || string(results[0].Reply) != "1" || string(results[1].Reply) != "2" || len(tasks.live) > 0 {
			t.Errorf("results %v, and %d tasks left", results, len(tasks.live))
		}
	})
}

func TestCancelEndsSleepsButNotWaitsForReplies(t *testing.T) {
	onLoop(t, func(tasks *Tasks) {
		var running *Task
		var reply stage.Done
		tasks.Go(nil, func(task *Task) {
			running = task
			if task.Sleep(time.Hour) || task.Sleep(2*time.Hour) {
				t.Error("a sleep ran to its end")
			}
			task.Await(func(done stage.Done) { reply = done })
		})
		if running.Cancel(); reply == nil || len(tasks.live) != 1 {
			t.Error("it is not waiting for its reply")
			return
		}
		if reply(OK); len(tasks.live) > 0 {
			t.Error("it did not end")
		}
		running.Wake()
		tasks.Go(nil, func(next *Task) {
			if next != running || next.Cancelled() {
				t.Error("it was not used again, as good as new")
			}
		})
	})
}

func TestTasksEndWithTheirLoop(t *testing.T) {
	unwound := false
	onLoop(t, func(tasks *Tasks) {
		tasks.Go(nil, func(task *Task) {
			defer func() { unwound = true }()
			task.Await(func(stage.Done) {})
			t.Error("it went on with no reply")
		})
	})
	if !unwound {
		t.Error("the task was left waiting")
	}
}
