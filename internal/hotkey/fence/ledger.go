package fence

import (
	"math"
	"slices"
	"time"
)

// An instant is Unix time in milliseconds. Zero is long past.
type instant int64

func (t instant) add(d time.Duration) instant { return t + instant(d.Milliseconds()) }

const (
	// steps is how finely the ends of loads are told apart, which bounds a ledger's size.
	steps = 64
	// maxLoads is how many loads are counted of a key that nobody sets. Past that, most
	// misses need not write to the ledger.
	maxLoads = 1024
	// countless stands for the number of loads then.
	countless = math.MaxInt32
	// maxPasses bounds the sets of a key that are on their way to its server.
	maxPasses = 1024
	// maxWasted is how many sets in a row may be doomed before readers wait for a lull.
	maxWasted = 8
	// maxPatience bounds a reader's wait for another's load.
	maxPatience = time.Second
)

// A ledger is what the fleet knows of one key's loads. Its methods are the fence's rules,
// and do no I/O.
//
// Sets carry no token, so it can only count. Each miss opens a load, and each set closes
// the oldest, which leaves the later ends in place whichever load it came from.
type ledger struct {
	loads     []loads // open, oldest first
	uncounted instant // until then, there are more
	end       instant // of the last load, open or not: until then a set may be a load's
	version   uint64  // of the key's namespace, when it was last heard of
	era       uint64  // names the time since the last write; zero until a load begins in it

	// doomed is until when an open load may be one that a write has overtaken.
	doomed instant
	// unsure is until when a closed load may yet send its set, since what closed it may
	// have been a writer's.
	unsure instant
	// missed says that a load has begun since the last write or dropped set.
	missed bool

	// The latest sets all had this value. Either it has been let through, or it will be
	// after that many more.
	value   uint64
	current bool
	votes   int64

	// passes are for the sets that were let through, until their server has answered.
	passes []pass

	lastSet instant
	// Readers wait for the open loads until queue. Only the first miss after a set starts
	// that, so a key that nobody sets delays nobody.
	queue    instant
	mayQueue bool
	// So many sets in a row have been doomed, since starved. Until drain, readers wait
	// for that to end.
	wasted         int64
	starved, drain instant
}

type loads struct {
	end   instant
	count int64
}

type pass struct {
	id  uint64
	end instant
}

// expire forgets what is over.
func (l *ledger) expire(now instant) {
	l.loads = slices.DeleteFunc(l.loads, func(some loads) bool { return some.end <= now })
	l.passes = slices.DeleteFunc(l.passes, func(p pass) bool { return p.end <= now })
	if l.end <= now {
		*l = ledger{passes: l.passes}
	}
}

// life returns when there will be nothing left to remember.
func (l *ledger) life() instant {
	end := l.end
	for _, p := range l.passes {
		end = max(end, p.end)
	}
	return end
}

func (l *ledger) open(now instant) (count int64) {
	if now < l.uncounted {
		return countless
	}
	for _, some := range l.loads {
		count += some.count
	}
	return count
}

// settling is how long after a set a miss may still have been read before it.
const settling = 20 * time.Millisecond

// absent takes the time of a miss. A value that has expired or been evicted is no rival
// to the next.
func (l *ledger) absent(seen, now instant) {
	if l.current && l.lastSet.add(settling) <= seen && len(l.passes) == 0 && l.open(now) == 0 {
		l.write(now)
	}
}

// miss opens a load.
func (l *ledger) miss(now instant, fence time.Duration) {
	end := now.add(fence)
	if l.missed = true; l.mayQueue {
		l.mayQueue, l.queue = false, now.add(patience(fence))
	}
	if l.lastSet.add(fence) <= now && l.open(now) >= maxLoads {
		if l.uncounted < end {
			l.uncounted = end.add(fence / 8)
		}
		l.end = max(l.end, l.uncounted)
		return
	}
	step := max(instant(fence.Milliseconds()/steps), 1)
	end += step - end%step
	if last := len(l.loads) - 1; last >= 0 && l.loads[last].end >= end {
		l.loads[last].count++
	} else {
		l.loads = append(l.loads, loads{end, 1})
	}
	l.end = max(l.end, end)
}

func patience(fence time.Duration) time.Duration { return min(fence/4, maxPatience) }

// crowded reports whether a reader that has waited so long should go on waiting for the
// open loads. Where each set is followed by another miss, they would never all close.
func (l *ledger) crowded(now instant, waited, patience time.Duration) bool {
	return l.open(now) > 0 && (now < l.drain || now < l.queue && waited < patience)
}

// write dooms the open loads.
func (l *ledger) write(now instant) {
	if l.open(now) > 0 {
		l.doomed = l.end
	}
	l.missed, l.current, l.value, l.votes, l.era = false, false, 0, 0, 0
}

// under takes the version of the key's namespace. Another than the last means that the
// namespace has been deleted, which its keys' ledgers hear of in no other way.
func (l *ledger) under(version uint64, now instant) {
	if version != l.version {
		l.write(now)
		l.version = version
	}
}

// lose stands for loads that cannot be known, all of them overtaken.
func (l *ledger) lose(until instant) {
	l.uncounted, l.doomed, l.end = max(l.uncounted, until), max(l.doomed, until), max(l.end, until)
	l.current = false
}

// doubt stands for loads that a flush may have erased. Only a set that follows a later
// miss is let through meanwhile, so that the cache can still fill.
func (l *ledger) doubt(until instant) { l.unsure, l.end = max(l.unsure, until), max(l.end, until) }

// A fill is a set or an add.
type fill struct {
	value uint64 // a hash
	add   bool
	late  bool // its client's last miss is known to be of an earlier era
}

// set closes a load, and reports whether the value may be stored. If not, a set that is
// not an add must delete the key, since it may be a writer's.
func (l *ledger) set(now instant, fence time.Duration, f fill) (keep bool) {
	open, value, add := l.open(now), f.value, f.add
	doomed := open > 0 && now < l.doomed
	switch {
	case l.current && value == l.value:
		keep = true
	case f.late && !doomed: // its load has been closed or lost, so the open ones are others'
		if !add {
			l.write(now)
		}
		return false
	case add && !doomed && l.unsure <= now: // the count is exact, and the server decides
		keep = true
	case l.current: // one of the two may be a writer's, and the other older
		if !add {
			l.write(now)
			l.queue = now.add(patience(fence))
		}
	case doomed:
		keep = l.vote(now, fence, value, open) && !f.late
	default:
		keep = open > 0 && l.missed
	}
	if keep && !l.current {
		l.value, l.current, l.wasted, l.drain = value, true, 0, 0
	}
	if !keep || !add {
		l.unsure = l.end
	}
	l.missed = l.missed && keep
	l.lastSet, l.mayQueue = now, true
	l.close(now)
	return keep
}

// vote lets a value through once more sets in a row have had it than there were loads
// open at the first. One of them then began after every write.
func (l *ledger) vote(now instant, fence time.Duration, value uint64, open int64) bool {
	switch {
	case value == l.value && l.votes > 0:
		l.votes, l.queue = min(l.votes-1, open), 0
	case l.votes > 0: // loads disagree, so more of them would not help
		l.value, l.votes, l.queue = value, open, now.add(patience(fence))
	default:
		l.value, l.votes, l.queue = value, open, 0
	}
	// A load that never sets is handed on to each that follows it, and so ends only in a lull.
	if l.wasted++; l.wasted == 1 {
		l.starved = now
	} else if l.wasted >= maxWasted && l.starved.add(fence/4) <= now {
		l.drain, l.starved = l.end, now.add(3*fence)
	}
	return l.votes == 0
}

func (l *ledger) close(now instant) {
	if len(l.loads) > 0 && l.uncounted <= now {
		if l.loads[0].count--; l.loads[0].count == 0 {
			l.loads = l.loads[1:]
		}
	}
	if l.open(now) == 0 {
		l.doomed = 0
	}
}

// surrender gives a pass back, and reports whether it was still good.
func (l *ledger) surrender(id uint64) bool {
	held := len(l.passes)
	l.passes = slices.DeleteFunc(l.passes, func(p pass) bool { return p.id == id })
	return len(l.passes) < held
}
