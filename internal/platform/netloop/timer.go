package netloop

import (
	"container/heap"
	"time"
)

// Timer runs Fire on the loop at a set time, to within a millisecond. It is
// meant to be embedded in its user, and allocates nothing when set.
type Timer struct {
	Fire func()

	when     time.Duration
	position int // in the heap, counted from one; zero when not set
}

// IsSet reports whether the timer is waiting to fire.
func (t *Timer) IsSet() bool { return t.position != 0 }

// Schedule sets the timer for a time on the Clock, replacing any earlier setting.
func (l *Loop) Schedule(t *Timer, when time.Duration) {
	t.when = when
	if t.IsSet() {
		heap.Fix(&l.timers, t.position-1)
	} else {
		heap.Push(&l.timers, t)
	}
}

// ScheduleBy makes sure that the timer fires no later than when. A user with a
// moving deadline calls it freely, and checks what is due when the timer fires.
func (l *Loop) ScheduleBy(t *Timer, when time.Duration) {
	if !t.IsSet() || when < t.when {
		l.Schedule(t, when)
	}
}

// Cancel unsets the timer.
func (l *Loop) Cancel(t *Timer) {
	if t.IsSet() {
		heap.Remove(&l.timers, t.position-1)
	}
}

func (l *Loop) fireTimers() {
	for len(l.timers) > 0 && l.timers[0].when <= l.now {
		t := l.timers[0]
		l.Cancel(t)
		t.Fire()
	}
}

type timerHeap []*Timer

func (h *timerHeap) Len() int           { return len(*h) }
func (h *timerHeap) Less(i, j int) bool { return (*h)[i].when < (*h)[j].when }

func (h *timerHeap) Swap(i, j int) {
	timers := *h
	timers[i], timers[j] = timers[j], timers[i]
	timers[i].position, timers[j].position = i+1, j+1
}

func (h *timerHeap) Push(item any) {
	t, _ := item.(*Timer)
	*h = append(*h, t)
	t.position = len(*h)
}

func (h *timerHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], t.position = nil, 0
	*h = (*h)[:last]
	return t
}
