package copies

import (
	"maps"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxReported bounds the copies, and the servers, in a member record. The others
// take their turn as those are dealt with.
const maxReported = 256

// A Tracker gathers what the event loops of a process have to tell the leader. It
// does no I/O. A loop takes its lock once for each plan and each stuck copy.
type Tracker struct {
	zone    string // the proxy's
	changed wakeup.Signal

	mu      sync.Mutex
	applied []plan.Generation // by each loop
	stuck   map[string]bool   // promotions; no more than the plan has
	// unreachable has no more servers than the table, once Forgive has been called
	// for those that have left it.
	unreachable map[routing.ServerID]bool
}

// NewTracker returns the state for one process.
func NewTracker(zone string) *Tracker {
	return &Tracker{zone: zone, changed: wakeup.New(), stuck: map[string]bool{}, unreachable: map[routing.ServerID]bool{}}
}

// Feature returns one event loop's copies. Every loop must have its own before any
// is given a plan.
func (t *Tracker) Feature() stage.Feature {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.applied = append(t.applied, plan.Generation{})
	return &feature{tracker: t, loop: len(t.applied) - 1, pools: map[string]*poolState{}}
}

// Changed is signalled when the Report may be another.
func (t *Tracker) Changed() <-chan struct{} { return t.changed }

func (t *Tracker) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
	t.changed.Send()
}

func (t *Tracker) noteStuck(promotion string, at routing.Place) {
	t.update(func() { t.stuck[promotion], t.unreachable[at.ID()] = true, true })
}

// Forgive lets a server have copies again.
func (t *Tracker) Forgive(id routing.ServerID) { t.update(func() { delete(t.unreachable, id) }) }

// follow notes that a loop starts no more requests under plans before p.
func (t *Tracker) follow(loop int, p *plan.Plan) {
	t.update(func() {
		t.applied[loop] = p.Generation
		if len(t.stuck) == 0 || !t.inStep() {
			return
		}
		still := map[string]bool{}
		for _, key := range p.HotKeys {
			for _, c := range key.Copies {
				if t.stuck[c.Promotion] {
					still[c.Promotion] = true
				}
			}
		}
		t.stuck = still
	})
}

func (t *Tracker) inStep() bool {
	return !slices.ContainsFunc(t.applied, func(g plan.Generation) bool { return g != t.applied[0] })
}

// Report has no Applied while the loops are on different plans.
func (t *Tracker) Report() (report plan.CopyReport) {
	t.mu.Lock()
	defer t.mu.Unlock()
	report.Stuck, report.Unreachable = firstOf(t.stuck), firstOf(t.unreachable)
	if len(t.applied) > 0 && t.inStep() {
		report.Applied = t.applied[0]
	}
	return report
}

func firstOf[Name ~string](set map[Name]bool) []Name {
	return slices.Sorted(maps.Keys(set))[:min(len(set), maxReported)]
}
