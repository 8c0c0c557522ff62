package leader

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func (in *Input) hotKeyPolicy(table *routing.Table) *hotkey.Policy {
	policy := &hotkey.Policy{Table: table, DefaultMode: routing.HotKeysCopy, Nonce: in.Nonce}
	if in.Alone {
		policy.DefaultMode = routing.HotKeysDetect
	}
	return policy
}

// vacateCopies retires the copies that stand in the way of the newest document,
// and reports whether there were any.
func vacateCopies(in *Input, next *plan.Plan) bool {
	if in.InForce.Table == nil {
		return false
	}
	keys, retired := in.hotKeyPolicy(in.InForce.Table).Vacate(next.HotKeys, in.Newest.Table)
	if retired {
		next.HotKeys = keys
	}
	return retired
}

// promoteHotKeys takes all hot keys one step on, a barrier after the last. It
// gives way to a routing edit, which thus waits for one more barrier at most.
func promoteHotKeys(in *Input, next *plan.Plan) bool {
	table := in.InForce.Table
	if next.Routing == in.Newest.Document {
		table = in.Newest.Table
	}
	if table == nil || !next.Handled(in.Newest.Document) {
		return false
	}
	// The first table has no earlier plan to wait for.
	if in.InForce.Exists() && !in.barrierPassed() {
		return false
	}
	policy := in.hotKeyPolicy(table)
	policy.Outages = next.Outages
	policy.Demand = hotkey.Sum(in.Members)
	keys := policy.Next(next.HotKeys)
	if slices.EqualFunc(keys, next.HotKeys, plan.HotKey.SameTreatment) {
		return false
	}
	next.HotKeys = keys
	return true
}
