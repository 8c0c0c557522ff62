package hotkey

import (
	"math"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

func newPolicy(d *feature.Draft, table *routing.Table) *policy {
	p := &policy{Table: table.Resolve(d.Topology), DefaultMode: routing.HotKeysCopy, Nonce: d.Nonce}
	if d.Alone {
		p.DefaultMode = routing.HotKeysDetect
	}
	for i := range d.Members {
		p.Unreachable = append(p.Unreachable, d.Members[i].Copies.Unreachable...)
	}
	for _, absence := range d.Next.Replication.Absences {
		p.Absent = append(p.Absent, absence.Store)
	}
	slices.Sort(p.Unreachable)
	p.Unreachable = slices.Compact(p.Unreachable)
	return p
}

// advance takes all hot keys one step on, a barrier after the last. It gives way to
// a change of table, which thus waits for one more barrier at most.
func advance(d *feature.Draft) bool {
	table := d.TableOf(d.Next.Routing)
	if table == nil {
		return false
	}
	if d.Next.AboutToSwitch() && !d.Plan.AboutToSwitch() {
		vacate(d, d.TableOf(d.Next.Reshard.Other))
	}
	renameCopies(d, table)
	if !slices.EqualFunc(d.Plan.HotKeys, d.Next.HotKeys, plan.HotKey.SameTreatment) || withdrawStuckCopies(d, table) {
		return true
	}
	// The first table has no earlier plan to wait for.
	if d.Next.AboutToSwitch() || d.Plan.Routing.Exists() && !d.BarrierPassed() {
		return false
	}
	p := newPolicy(d, table)
	p.Outages, p.Demand = d.Next.OutagesByName(), Sum(d.Members)
	keys := p.next(d.Next.HotKeys)
	if !d.HasRoom(feature.Low) {
		keys = withoutPromotions(keys, d.Next.HotKeys)
	}
	return setHotKeys(d, keys)
}

// setHotKeys leaves the plan alone unless proxies would treat keys differently.
func setHotKeys(d *feature.Draft, keys []plan.HotKey) (changed bool) {
	if changed = !slices.EqualFunc(keys, d.Next.HotKeys, plan.HotKey.SameTreatment); changed {
		keepLoads(keys, d.Next.HotKeys)
		d.Next.HotKeys = keys
	}
	return changed
}

// keepLoads leaves the figures of unchanged keys alone while they are about right,
// so that a change to one key does not send every proxy news of all.
func keepLoads(keys, current []plan.HotKey) {
	near := func(a, b float64) bool { return math.Abs(a-b) <= max(a, b)/4 }
	for i := range keys {
		key := &keys[i]
		j, found := slices.BinarySearchFunc(current, NameOf(key), func(k plan.HotKey, name Name) int { return compareNames(NameOf(&k), name) })
		if !found || !key.SameTreatment(current[j]) {
			continue
		}
		if was := current[j].Load; near(was.Reads, key.Load.Reads) && near(was.Writes, key.Load.Writes) && near(was.Bytes, key.Load.Bytes) {
			key.Load = was
		}
	}
}

// editCopies has edit change or drop each copy of the next plan, and reports whether it did.
func editCopies(d *feature.Draft, edit func(key *plan.HotKey, c *plan.Copy) (keep bool)) bool {
	keys := slices.Clone(d.Next.HotKeys)
	for i, key := range keys {
		keys[i].Copies = nil
		for _, c := range key.Copies {
			if edit(&key, &c) {
				keys[i].Copies = append(keys[i].Copies, c)
			}
		}
	}
	return setHotKeys(d, keys)
}

// vacate retires the copies that cannot stay when the table in force gives way to
// another, and reports whether there were any. Once that plan has drained, the
// policy may run under the other table.
func vacate(d *feature.Draft, other *routing.Table) bool {
	p, resolved, renamings := newPolicy(d, d.Table), other.Resolve(d.Topology), diff.Renamings(d.Table, other)
	return editCopies(d, func(key *plan.HotKey, c *plan.Copy) bool {
		leavesPool := func(home string) bool {
			before, after := d.Table.Pool(home), other.Pool(home)
			return before != nil && after != nil && before.Route(key.Key).Name == key.Pool && after.Route(key.Key).Name != key.Pool
		}
		revived := slices.ContainsFunc(renamings, func(r diff.Renaming) bool { return r.Revives(key.Key) })
		if revived || !p.survives(key, c.Server, resolved) || slices.ContainsFunc(d.Homes, leavesPool) {
			c.State = plan.CopyRetiring
		}
		return true
	})
}

// renameCopies acts as a server begins to recover. It disowns the copies on it, which
// may have missed invalidations, and the copies of its keys, which may record a
// stand-in's miss. It takes no barrier: until the next step nobody can fill the new names.
func renameCopies(d *feature.Draft, table *routing.Table) {
	for _, o := range d.Next.OutagesByName() {
		sameRound := func(was plan.Outage) bool { return was.ID == o.ID && was.Round == o.Round }
		if o.State != plan.OutageRecovering || slices.ContainsFunc(d.Plan.Outages, sameRound) {
			continue
		}
		editCopies(d, func(key *plan.HotKey, c *plan.Copy) bool {
			if key.Pool == o.Pool && (c.Server == o.Server || d.Next.Routing == d.Plan.Routing && owner(table.Pool(o.Pool), key.Key).Name == o.Server) {
				c.Promotion = o.Round
			}
			return true
		})
	}
}

// withdrawStuckCopies ends the copies that some proxy cannot clear, and all on their
// servers. Writes wait for that, so it does not wait for a plan to drain, which a hung
// server's requests put off for a whole timeout. It is enough that every proxy starts
// its reads under the plan: a read that is in flight began before those writes end.
func withdrawStuckCopies(d *feature.Draft, table *routing.Table) bool {
	if !slices.ContainsFunc(d.Members, func(m plan.Member) bool { return len(m.Copies.Stuck)+len(m.Copies.Unreachable) > 0 }) {
		return false
	}
	stuck, applied := map[string]bool{}, d.Complete
	for _, m := range d.Members {
		for _, promotion := range m.Copies.Stuck {
			stuck[promotion] = true
		}
		applied = applied && (!d.Plan.Awaits(&m) || m.Drained == d.Plan.Generation || m.Copies.Applied == d.Plan.Generation)
	}
	unreachable := newPolicy(d, table).unreachableServers()
	return editCopies(d, func(key *plan.HotKey, c *plan.Copy) bool {
		if !stuck[c.Promotion] && !slices.Contains(unreachable[key.Pool], c.Server) {
			return true
		}
		unread := c.State == plan.CopyRetiring && applied
		c.State = plan.CopyRetiring
		return !unread
	})
}

// withoutPromotions takes the keys and copies that current lacks out of keys.
func withoutPromotions(keys, current []plan.HotKey) []plan.HotKey {
	listed := make(map[Name]bool, len(current))
	for i := range current {
		listed[NameOf(&current[i])] = true
	}
	keys = slices.DeleteFunc(keys, func(key plan.HotKey) bool { return !listed[NameOf(&key)] })
	for i := range keys {
		keys[i].Copies = slices.DeleteFunc(keys[i].Copies, func(c plan.Copy) bool { return c.State == plan.CopyAnnounced })
	}
	return keys
}
