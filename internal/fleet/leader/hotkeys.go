package leader

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func (in *Input) hotKeyPolicy(table *routing.Table) *hotkey.Policy {
	policy := &hotkey.Policy{Table: table.Resolve(in.Topology), DefaultMode: routing.HotKeysCopy, Nonce: in.Nonce}
	if in.Alone {
		policy.DefaultMode = routing.HotKeysDetect
	}
	for i := range in.Members {
		policy.Unreachable = append(policy.Unreachable, in.Members[i].Copies.Unreachable...)
	}
	slices.Sort(policy.Unreachable)
	policy.Unreachable = slices.Compact(policy.Unreachable)
	return policy
}

// vacateCopies retires the copies that stand in the way of another table, and
// reports whether there were any.
func vacateCopies(in *Input, next *plan.Plan, other *routing.Table) bool {
	keys, retired := in.hotKeyPolicy(in.InForce.Table).Vacate(next.HotKeys, other.Resolve(in.Topology))
	homes := in.homes()
	for _, key := range keys {
		leavesPool := func(home string) bool {
			before, after := in.InForce.Table.Pool(home), other.Pool(home)
			return after != nil && before.Route(key.Key).Name == key.Pool && after.Route(key.Key).Name != key.Pool
		}
		for i, held := range key.Copies {
			if held.State != plan.CopyRetiring && slices.ContainsFunc(homes, leavesPool) {
				key.Copies[i].State, retired = plan.CopyRetiring, true
			}
		}
	}
	if retired {
		next.HotKeys = keys
	}
	return retired
}

// copiesFrozen reports whether copies have been vacated for a table that is not
// in force yet.
func copiesFrozen(next *plan.Plan) bool {
	return next.Reshard != nil && next.Reshard.Swept && !next.Reshard.Switched()
}

// hotKeysChanged reports whether an earlier step has just vacated some copies.
func hotKeysChanged(in *Input, next *plan.Plan) bool {
	return in.Plan != nil && !slices.EqualFunc(in.Plan.HotKeys, next.HotKeys, plan.HotKey.SameTreatment)
}

// withdrawStuckCopies ends the copies that some proxy cannot clear. Writes wait for
// that, so it does not wait for a plan to drain, which a hung server's requests put
// off for a whole timeout. A read that is in flight began before those writes end.
func withdrawStuckCopies(in *Input, next *plan.Plan, table *routing.Table) bool {
	if !slices.ContainsFunc(in.Members, func(m plan.Member) bool { return len(m.Copies.Stuck)+len(m.Copies.Unreachable) > 0 }) {
		return false
	}
	stuck, applied := map[string]bool{}, *in
	applied.Members = slices.Clone(in.Members)
	for i, m := range in.Members {
		for _, promotion := range m.Copies.Stuck {
			stuck[promotion] = true
		}
		if m.Copies.Applied == in.Plan.Generation {
			applied.Members[i].Drained = m.Copies.Applied
		}
	}
	keys, changed := in.hotKeyPolicy(table).Withdraw(next.HotKeys, stuck, applied.barrierPassed())
	if changed {
		next.HotKeys = keys
	}
	return changed
}

// promoteHotKeys takes all hot keys one step on, a barrier after the last. It
// gives way to a change of table, which thus waits for one more barrier at most.
func promoteHotKeys(in *Input, next *plan.Plan) bool {
	table := in.tableOf(next.Routing)
	if table == nil || hotKeysChanged(in, next) {
		return false
	}
	if len(next.HotKeys) > 0 && withdrawStuckCopies(in, next, table) {
		return true
	}
	if copiesFrozen(next) {
		return false
	}
	// The first table has no earlier plan to wait for.
	if in.InForce.Exists() && !in.barrierPassed() {
		return false
	}
	policy := in.hotKeyPolicy(table)
	policy.Outages = next.OutagesByName()
	policy.Demand = hotkey.Sum(in.Members)
	keys := policy.Next(next.HotKeys)
	if in.thrift >= noNewHotKeys {
		keys = withoutPromotions(keys, next.HotKeys)
	}
	if slices.EqualFunc(keys, next.HotKeys, plan.HotKey.SameTreatment) {
		return false
	}
	next.HotKeys = keys
	return true
}

// withoutPromotions takes the keys and copies that current lacks out of keys.
func withoutPromotions(keys, current []plan.HotKey) []plan.HotKey {
	listed := make(map[hotkey.Name]bool, len(current))
	for i := range current {
		listed[hotkey.NameOf(&current[i])] = true
	}
	keys = slices.DeleteFunc(keys, func(key plan.HotKey) bool { return !listed[hotkey.NameOf(&key)] })
	for i := range keys {
		keys[i].Copies = slices.DeleteFunc(keys[i].Copies, func(c plan.Copy) bool { return c.State == plan.CopyAnnounced })
	}
	return keys
}
