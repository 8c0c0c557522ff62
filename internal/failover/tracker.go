package failover

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// cleanupKeys is the most keys in one Cleanup.
	cleanupKeys = 512
	// maxCause bounds the characters of an error that go into the plan.
	maxCause = 200
)

// A Tracker makes one proxy's decisions about outages: which keys to remember,
// what to clean and what to report. It does no I/O, starts no goroutine and reads
// no clock. Any goroutine may call it.
type Tracker struct {
	self string // the proxy's member ID
	wake func()

	mu       sync.Mutex
	loops    int
	plan     *plan.Plan
	watched  []pool.Target
	stores   map[pool.Target]routing.ServerID // of the watched
	journals map[string]*journal              // by Outage.ID
	// uncertain has the keys of writes whose outcome is unknown.
	uncertain map[routing.ServerID]*keySet
}

// A journal is this proxy's part in one outage.
type journal struct {
	written keySet
	writing atomic.Bool // a write was asked for

	via       pool.Target // by which the store is probed and cleaned
	databases int         // from that one on
	uncertain *keySet     // of the store as it was known when it went out

	backlog      []string // out of the sets, and still to be deleted
	counted      []string // those of them that count against written's bound
	cleanups     int      // that were done
	drainedRound string   // from this round on, no diverted write is in flight
	loadedRound  string   // backlog has all that this round must delete
	cleanedRound string
	trouble      string // why the last cleanup failed
	handoff      []byte
}

// NewTracker returns a tracker. Event loops call wake, which must not block, when
// Report has news that a request is waiting on.
func NewTracker(self string, wake func()) *Tracker {
	return &Tracker{self: self, wake: wake, plan: &plan.Plan{}, journals: map[string]*journal{}, uncertain: map[routing.ServerID]*keySet{}}
}

// Follow hears of each plan, before the data path is given the next.
func (t *Tracker) Follow(view *plan.View) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.plan, t.watched, t.stores = view.Plan, nil, map[pool.Target]routing.ServerID{}
	inUse := map[routing.ServerID]bool{}
	for _, place := range view.Table.DeclaredPlaces() {
		if isWatched(view, place) {
			target, store := pool.TargetAt(place), place.ID()
			t.watched, t.stores[target], inUse[store] = append(t.watched, target), store, true
		}
	}
	for _, outage := range view.Plan.Outages {
		j := t.journal(outage.ID)
		if place, found := outage.Name().In(view.Table); found {
			j.via, j.databases = pool.TargetAt(place), databasesOf(&outage, view.Table)
		}
		if j.uncertain == nil {
			j.uncertain = t.uncertainOf(t.stores[j.via])
		}
	}
	maps.DeleteFunc(t.journals, func(id string, _ *journal) bool {
		return !slices.ContainsFunc(view.Plan.Outages, func(o plan.Outage) bool { return o.ID == id })
	})
	maps.DeleteFunc(t.uncertain, func(store routing.ServerID, _ *keySet) bool { return !inUse[store] })
}

// Drained notes that nothing admitted before view is in flight.
func (t *Tracker) Drained(view *plan.View) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, outage := range view.Plan.Outages {
		if j := t.journals[outage.ID]; j != nil {
			j.drainedRound = outage.Round
		}
	}
}

// Watched lists the servers that the fleet needs a verdict on, and that are
// therefore probed even when no request fails.
func (t *Tracker) Watched() []pool.Target {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.watched
}

func isWatched(view *plan.View, at routing.Place) bool {
	name := plan.NameOf(at)
	standsIn := func(other *routing.Pool) bool { return other.Failover != nil && other.Failover.Pool == at.Pool }
	return at.Pool.Failover != nil || view.Plan.Outage(name.Pool, name.Server) != nil || slices.ContainsFunc(view.Table.Pools, standsIn)
}

func (t *Tracker) uncertainOf(store routing.ServerID) *keySet {
	if t.uncertain[store] == nil {
		t.uncertain[store] = &keySet{}
	}
	return t.uncertain[store]
}

func (j *journal) overflowed() bool {
	return j.written.overflowed.Load() || j.uncertain.overflowed.Load()
}

func (t *Tracker) journal(id string) *journal {
	if t.journals[id] == nil {
		t.journals[id] = &journal{}
	}
	return t.journals[id]
}

// Report returns what the leader should know, given the proxy's verdicts.
func (t *Tracker) Report(verdictOn func(pool.Target) Verdict) plan.FailoverReport {
	t.mu.Lock()
	defer t.mu.Unlock()
	var report plan.FailoverReport
	for _, target := range t.watched {
		if verdictOn(target) == Down {
			report.Down = append(report.Down, plan.ServerName{Pool: target.Pool, Server: target.Server})
		}
	}
	for _, outage := range t.plan.Outages {
		j := t.journal(outage.ID)
		verdict := verdictOn(j.via)
		if verdict == Down { // a proxy that cannot try again must not keep the server out
			j.trouble = ""
		}
		report.Outages = append(report.Outages, plan.OutageReport{
			ID: outage.ID, Reachable: verdict == Healthy && j.trouble == "", Trouble: j.trouble,
			Writing: j.writing.Load() || j.uncertain.keys.Load() > 0, Overflowed: j.overflowed(), Cleaned: j.cleanedRound, Handoff: j.handoff,
		})
	}
	return report
}

// Cleared notes that a server was found Healthy. Unless it is out, the writes
// that it left uncertain stand as they fell.
func (t *Tracker) Cleared(target pool.Target) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if uncertain := t.uncertain[t.stores[target]]; uncertain != nil && t.plan.Outage(target.Pool, target.Server) == nil {
		uncertain.drain()
		uncertain.overflowed.Store(false)
	}
}

// A Cleanup is one request to a server that is out: flush it, or else delete Keys.
type Cleanup struct {
	Flush bool
	Keys  []string

	databases int // to flush
	journal   *journal
	round     string // empty for a trial
	number    int    // of the journal's cleanups that were done before it
}

// NextCleanup returns the same work until that is Done. When it returns false,
// Report may have changed. A server has one cleanup under way at a time.
func (t *Tracker) NextCleanup(target pool.Target) (Cleanup, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	outages := t.plan.Outages
	for i := range outages {
		if t.journal(outages[i].ID).via != target {
			continue
		}
		if cleanup, found := t.nextCleanup(&outages[i]); found {
			return cleanup, true
		}
	}
	return Cleanup{}, false
}

func (t *Tracker) nextCleanup(outage *plan.Outage) (Cleanup, bool) {
	j, executes := t.journal(outage.ID), outage.Executor == t.self
	if outage.State != plan.OutageRecovering {
		return j.trial(outage)
	}
	cleanup := Cleanup{databases: j.databases, journal: j, round: outage.Round, number: j.cleanups}
	switch {
	case j.drainedRound != outage.Round || j.cleanedRound == outage.Round:
		return Cleanup{}, false
	case !executes && !slices.Contains(outage.Writers, t.self): // the fleet would not wait for it
		return Cleanup{}, false
	case outage.Remedy == plan.OrderFlush:
		cleanup.Flush = true
		return cleanup, executes
	case j.loadedRound != outage.Round:
		j.loadedRound = outage.Round
		j.load()
		if executes {
			j.takeOver(outage.Handoffs)
		}
	}
	if cleanup.Keys = j.backlog[:min(len(j.backlog), cleanupKeys)]; len(cleanup.Keys) > 0 {
		return cleanup, true
	}
	j.written.release(j.counted)
	j.backlog, j.counted, j.cleanedRound = nil, nil, outage.Round
	j.writing.Store(false)
	return Cleanup{}, false
}

// trial repeats a failed cleanup while stand-ins serve the keys, which another
// round would refuse and then start absent. It counts towards no round.
func (j *journal) trial(outage *plan.Outage) (Cleanup, bool) {
	switch {
	case j.trouble == "":
	case outage.Remedy == plan.OrderFlush:
		return Cleanup{Flush: true, databases: j.databases, journal: j}, true
	case len(j.backlog) > 0:
		return Cleanup{Keys: j.backlog[:min(len(j.backlog), cleanupKeys)], journal: j}, true
	}
	j.trouble = "" // a release may have called off the flush
	return Cleanup{}, false
}

// load moves all that the loops remember to the backlog.
func (j *journal) load() {
	written := j.written.take()
	j.counted = append(j.counted, written...)
	j.backlog = slices.Concat(j.backlog, written, j.uncertain.drain())
}

func (j *journal) takeOver(handoffs [][]byte) {
	for _, handoff := range handoffs {
		keys, err := unpack(handoff)
		if err != nil {
			j.written.overflowed.Store(true)
		}
		j.backlog = append(j.backlog, keys...)
	}
}

// Done notes that the server has confirmed a cleanup. That holds even if the round
// has ended: nothing writes to the server until the whole outage has.
func (t *Tracker) Done(cleanup Cleanup) {
	t.mu.Lock()
	defer t.mu.Unlock()
	j := cleanup.journal
	// After a rename, the monitors of both names may have taken the same cleanup.
	if j.trouble = ""; cleanup.round == "" || cleanup.number != j.cleanups {
		return
	}
	j.cleanups++
	j.backlog = j.backlog[len(cleanup.Keys):]
	if cleanup.Flush {
		j.cleanedRound = cleanup.round
	}
}

// Failed notes that the server has not confirmed a cleanup. Report then keeps the
// server out of service until one is Done.
func (t *Tracker) Failed(cleanup Cleanup, cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	work := "delete the keys that were written meanwhile"
	if cleanup.Flush {
		work = "flush it"
	}
	cleanup.journal.trouble = fmt.Sprintf("cannot %s: %.*s", work, maxCause, cause)
}

// HandOff offers the remembered keys to the fleet, through Report, where they
// are few enough. The data path must have stopped.
func (t *Tracker) HandOff() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, outage := range t.plan.Outages {
		j := t.journal(outage.ID)
		j.load()
		if packed, err := pack(j.backlog); err == nil && len(packed) <= plan.MaxHandoffBytes && !j.overflowed() {
			j.handoff = packed
		}
	}
}

// Owes lists the servers whose recovery depends on what this proxy remembers.
func (t *Tracker) Owes() []plan.ServerName {
	t.mu.Lock()
	defer t.mu.Unlock()
	var names []plan.ServerName
	for _, outage := range t.plan.Outages {
		if slices.Contains(outage.Writers, t.self) {
			names = append(names, outage.Name())
		}
	}
	return names
}
