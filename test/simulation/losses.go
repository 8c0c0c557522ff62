package simulation

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// losses has the only excuses for a miss. None excuses a stale value.
//
//   - The key's server is out, and the key was written meanwhile or a write of it failed.
//   - The read was diverted. If the key has copies, they may keep that answer.
//   - The key's server was flushed, or abandoned while the key was to leave it.
type losses struct {
	open      map[string]*history.Op
	uncertain map[string]bool
	ever      map[string]bool
}

// mayLose excuses misses of a key until its server is in service, no reshard is
// under way, and it is written again.
func (w *world) mayLose(key string) {
	if w.losses.open[key] == nil {
		w.losses.open[key] = w.record(history.Op{Kind: history.Loss, Key: key, Start: w.now, End: history.Never})
	}
	w.losses.ever[key] = true
	w.closeLoss(key)
}

func (w *world) closeLoss(key string) {
	view := w.store.newest()
	if op := w.losses.open[key]; op != nil && view.Plan.Reshard == nil && outageOf(view, w.owner(view, key)) == nil {
		op.End = w.now
		delete(w.losses.open, key)
	}
}

// reviewLosses follows each plan and each failed write.
func (w *world) reviewLosses() {
	view := w.store.newest()
	for _, key := range storedKeys {
		if w.losses.uncertain[key] && outageOf(view, w.owner(view, key)) != nil || leftBehind(view, key) {
			w.mayLose(key)
		}
		w.closeLoss(key)
	}
}

func leftBehind(view *plan.View, key string) bool {
	r := view.Plan.Reshard
	if r == nil {
		return false
	}
	from, _, moves := view.Change.Path(poolName, []byte(key))
	return moves && (r.GivenUp || r.Skips(from.Address()))
}

// divert notes a request that ran while its key's server was out.
func (w *world) divert(r *request, view *plan.View) {
	copied := slices.ContainsFunc(view.Plan.HotKeys, func(k plan.HotKey) bool { return string(k.Key) == r.Key })
	if r.Kind != history.Read || copied {
		w.mayLose(r.Key)
	}
}
