package proxy

import "time"

const (
	// With this many clients waiting on backends, a long nap lets more requests
	// share each send, and costs less time than the sends it saves.
	longNapClients = 10
	longNap        = 150 * time.Microsecond
	// With fewer, but a loop that seldom sleeps for long, a short nap spares each
	// sender the cost of waking it. That goes by the share of time at work, since
	// a rate of events would suit only machines of one speed. Among fewer than
	// four, it gathers too little to pay for its timer, which is dear on virtual machines.
	shortNapClients = 4
	shortNapWork    = loadMemory / 3
	shortNap        = 12 * time.Microsecond
	// napEvents is the size of an iteration that is batched well enough already.
	napEvents = 40
	// loadMemory is long enough that a hiccup at light load starts no long naps,
	// which would only delay its backlog.
	loadMemory = 10 * time.Millisecond
)

// recentLoad holds moving averages of a worker's traffic.
type recentLoad struct {
	waiting       float64 // clients that wait on backends
	work          float64 // nanoseconds in a loadMemory
	latestWaiting int
	at            time.Duration
}

// nap says how long to pause after an iteration that leaves waiting clients.
func (l *recentLoad) nap(now time.Duration, waiting, events int, work time.Duration) time.Duration {
	share := min(float64(now-l.at)/float64(loadMemory), 1)
	l.waiting += share * (float64(l.latestWaiting) - l.waiting)
	l.work += float64(work) - share*l.work
	l.latestWaiting, l.at = waiting, now
	switch {
	case events == 0 || events >= napEvents:
		return 0
	case l.waiting >= longNapClients:
		return longNap
	case l.waiting >= shortNapClients && l.work >= float64(shortNapWork):
		return shortNap
	default:
		return 0
	}
}
