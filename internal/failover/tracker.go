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

	mu      sync.Mutex
	loops   int
	view    *plan.View
	watched []pool.Target
	stores  map[pool.Target]routing.ServerID // of the watched
	ledgers map[string]*ledger               // by Outage.ID
	// uncertain has the keys of writes whose outcome is unknown.
	uncertain map[routing.ServerID]*keySet
}

// A ledger is this proxy's part in one outage.
type ledger struct {
	written keySet
	writing atomic.Bool // a write was asked for

	via       pool.Target // by which the store is probed and cleaned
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
	return &Tracker{self: self, wake: wake, ledgers: map[string]*ledger{}, uncertain: map[routing.ServerID]*keySet{}}
}

// Follow hears of each plan, before the data path is given the next.
func (t *Tracker) Follow(view *plan.View) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.view, t.watched, t.stores = view, nil, map[pool.Target]routing.ServerID{}
	inUse := map[routing.ServerID]bool{}
	for _, place := range watchedPlaces(view) {
		target, store := pool.TargetOf(place.Pool, place.Server), place.ID()
		t.watched, t.stores[target], inUse[store] = append(t.watched, target), store, true
	}
	for _, outage := range view.Plan.Outages {
		l := t.ledger(outage.ID)
		if place, found := outage.Name().In(view.Table); found {
			l.via = pool.TargetOf(place.Pool, place.Server)
		}
		if l.uncertain == nil {
			l.uncertain = t.uncertainOf(t.stores[l.via])
		}
	}
	maps.DeleteFunc(t.ledgers, func(id string, _ *ledger) bool {
		return !slices.ContainsFunc(view.Plan.Outages, func(o plan.Outage) bool { return o.ID == id })
	})
	maps.DeleteFunc(t.uncertain, func(store routing.ServerID, _ *keySet) bool { return !inUse[store] })
}

// Drained notes that nothing admitted before view is in flight.
func (t *Tracker) Drained(view *plan.View) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, outage := range view.Plan.Outages {
		if l := t.ledgers[outage.ID]; l != nil {
			l.drainedRound = outage.Round
		}
	}
}

// Watched lists the servers that the fleet needs a verdict on, and that are
// therefore probed even when no request fails.
func Watched(view *plan.View) (targets []pool.Target) {
	for _, place := range watchedPlaces(view) {
		targets = append(targets, pool.TargetOf(place.Pool, place.Server))
	}
	return targets
}

func watchedPlaces(view *plan.View) (places []routing.Place) {
	for _, p := range view.Table.Pools {
		watched := p.Failover != nil || slices.ContainsFunc(view.Table.Pools, func(other *routing.Pool) bool {
			return other.Failover != nil && other.Failover.Pool == p
		})
		for index, server := range p.Servers {
			if watched || view.Plan.Outage(p.Name, server.Name) != nil {
				places = append(places, routing.Place{Pool: p, Server: index})
			}
		}
	}
	return places
}

func (t *Tracker) uncertainOf(store routing.ServerID) *keySet {
	if t.uncertain[store] == nil {
		t.uncertain[store] = &keySet{}
	}
	return t.uncertain[store]
}

func (l *ledger) overflowed() bool {
	return l.written.overflowed.Load() || l.uncertain.overflowed.Load()
}

func (t *Tracker) outages() []plan.Outage {
	if t.view == nil {
		return nil
	}
	return t.view.Plan.Outages
}

func (t *Tracker) ledger(id string) *ledger {
	if t.ledgers[id] == nil {
		t.ledgers[id] = &ledger{}
	}
	return t.ledgers[id]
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
	for _, outage := range t.outages() {
		l := t.ledger(outage.ID)
		verdict := verdictOn(l.via)
		if verdict == Down { // a proxy that cannot try again must not keep the server out
			l.trouble = ""
		}
		report.Outages = append(report.Outages, plan.OutageReport{
			ID: outage.ID, Reachable: verdict == Healthy && l.trouble == "", Trouble: l.trouble,
			Writing: l.writing.Load() || l.uncertain.keys.Load() > 0, Overflowed: l.overflowed(), Cleaned: l.cleanedRound, Handoff: l.handoff,
		})
	}
	return report
}

// Cleared notes that a server was found Healthy. Unless it is out, the writes
// that it left uncertain stand as they fell.
func (t *Tracker) Cleared(target pool.Target) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if uncertain := t.uncertain[t.stores[target]]; uncertain != nil && t.view.Plan.Outage(target.Pool, target.Server) == nil {
		uncertain.drain()
		uncertain.overflowed.Store(false)
	}
}

// A Cleanup is one request to a server that is out: flush it, or else delete Keys.
type Cleanup struct {
	Flush bool
	Keys  []string

	ledger *ledger
	round  string // empty for a trial
	number int    // of the ledger's cleanups that were done before it
}

// NextCleanup returns the same work until that is Done. When it returns false,
// Report may have changed. A server has one cleanup under way at a time.
func (t *Tracker) NextCleanup(target pool.Target) (Cleanup, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	outages := t.outages()
	for i := range outages {
		if t.ledger(outages[i].ID).via != target {
			continue
		}
		if cleanup, found := t.nextCleanup(&outages[i]); found {
			return cleanup, true
		}
	}
	return Cleanup{}, false
}

func (t *Tracker) nextCleanup(outage *plan.Outage) (Cleanup, bool) {
	l, executes := t.ledger(outage.ID), outage.Executor == t.self
	if outage.State != plan.OutageRecovering {
		return l.trial(outage)
	}
	cleanup := Cleanup{ledger: l, round: outage.Round, number: l.cleanups}
	switch {
	case l.drainedRound != outage.Round || l.cleanedRound == outage.Round:
		return Cleanup{}, false
	case !executes && !slices.Contains(outage.Writers, t.self): // the fleet would not wait for it
		return Cleanup{}, false
	case outage.Remedy == plan.OrderFlush:
		cleanup.Flush = true
		return cleanup, executes
	case l.loadedRound != outage.Round:
		l.loadedRound = outage.Round
		l.load()
		if executes {
			l.takeOver(outage.Handoffs)
		}
	}
	if cleanup.Keys = l.backlog[:min(len(l.backlog), cleanupKeys)]; len(cleanup.Keys) > 0 {
		return cleanup, true
	}
	l.written.release(l.counted)
	l.backlog, l.counted, l.cleanedRound = nil, nil, outage.Round
	l.writing.Store(false)
	return Cleanup{}, false
}

// trial repeats a failed cleanup while stand-ins serve the keys, which another
// round would refuse and then start absent. It counts towards no round.
func (l *ledger) trial(outage *plan.Outage) (Cleanup, bool) {
	switch {
	case l.trouble == "":
	case outage.Remedy == plan.OrderFlush:
		return Cleanup{Flush: true, ledger: l}, true
	case len(l.backlog) > 0:
		return Cleanup{Keys: l.backlog[:min(len(l.backlog), cleanupKeys)], ledger: l}, true
	}
	l.trouble = "" // a release may have called off the flush
	return Cleanup{}, false
}

// load moves all that the loops remember to the backlog.
func (l *ledger) load() {
	written := l.written.take()
	l.counted = append(l.counted, written...)
	l.backlog = slices.Concat(l.backlog, written, l.uncertain.drain())
}

func (l *ledger) takeOver(handoffs [][]byte) {
	for _, handoff := range handoffs {
		keys, err := unpack(handoff)
		if err != nil {
			l.written.overflowed.Store(true)
		}
		l.backlog = append(l.backlog, keys...)
	}
}

// Done notes that the server has confirmed a cleanup. That holds even if the round
// has ended: nothing writes to the server until the whole outage has.
func (t *Tracker) Done(cleanup Cleanup) {
	t.mu.Lock()
	defer t.mu.Unlock()
	l := cleanup.ledger
	// After a rename, the monitors of both names may have taken the same cleanup.
	if l.trouble = ""; cleanup.round == "" || cleanup.number != l.cleanups {
		return
	}
	l.cleanups++
	l.backlog = l.backlog[len(cleanup.Keys):]
	if cleanup.Flush {
		l.cleanedRound = cleanup.round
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
	cleanup.ledger.trouble = fmt.Sprintf("cannot %s: %.*s", work, maxCause, cause)
}

// HandOff offers the remembered keys to the fleet, through Report, where they
// are few enough. The data path must have stopped.
func (t *Tracker) HandOff() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, outage := range t.outages() {
		l := t.ledger(outage.ID)
		l.load()
		if packed, err := pack(l.backlog); err == nil && len(packed) <= plan.MaxHandoffBytes && !l.overflowed() {
			l.handoff = packed
		}
	}
}

// Owes lists the servers whose recovery depends on what this proxy remembers.
func (t *Tracker) Owes() []plan.ServerName {
	t.mu.Lock()
	defer t.mu.Unlock()
	var names []plan.ServerName
	for _, outage := range t.outages() {
		if slices.Contains(outage.Writers, t.self) {
			names = append(names, outage.Name())
		}
	}
	return names
}
