package leader

import (
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// relocate gives the outages the names that their stores have in the next table,
// and drops those that have none. It waits for no barrier: no plan may list a
// store that is out under a name that is in service.
func (t *triage) relocate() []plan.Outage {
	var before []plan.Outage
	for _, was := range t.next.Outages {
		if o := was; t.name(&o, t.storeOf(&o)) {
			before, t.out.Outages = append(before, was), append(t.out.Outages, o)
		}
	}
	for i := range t.out.Outages {
		o, was := &t.out.Outages[i], &before[i]
		if t.wasInService(o, was) {
			// Until the barrier, some proxies still use the store by that name.
			o.State, o.Diversion, o.Round, o.Executor = plan.OutageDown, nil, "", ""
		} else if o.Diversion != nil {
			t.carryDiversion(o, was)
		}
	}
	return t.out.Outages
}

// storeOf returns the store that an outage is about from now on, or "".
func (t *triage) storeOf(o *plan.Outage) routing.ServerID {
	was, listed := o.Name().In(t.InForce.Table)
	if !listed {
		return o.Store
	}
	// The fleet may have learned more of the store since, so its ID comes second.
	places, location := t.table.Places(), was.Pool.Location(was.Server)
	if i := slices.IndexFunc(places, func(p routing.Place) bool { return p.Pool.Location(p.Server) == location }); i >= 0 {
		return places[i].ID()
	}
	if id := was.ID(); len(t.table.PlacesOf(id)) > 0 {
		return id
	}
	// A store that is down cannot say whether a new address leads to it, or to its
	// replica. Cleaning another store in its place does no harm.
	for _, name := range o.Names() {
		if is, found := name.In(t.table); found && is.Pool.Protocol == was.Pool.Protocol && len(t.InForce.Table.PlacesOf(is.ID())) == 0 {
			return is.ID()
		}
	}
	return ""
}

// name lists a store's names in its outage, and reports whether it has any. The
// outage keeps its own name, unless only another pool can divert.
func (t *triage) name(o *plan.Outage, store routing.ServerID) bool {
	var names []plan.ServerName
	for _, place := range t.table.PlacesOf(store) {
		names = append(names, plan.NameOf(place))
	}
	if len(names) == 0 {
		return false
	}
	merit := func(name plan.ServerName) (merit int) {
		if t.table.Pool(name.Pool).Failover != nil {
			merit += 2
		}
		if name == o.Name() {
			merit++
		}
		return merit
	}
	own := slices.MaxFunc(names, func(a, b plan.ServerName) int { return merit(a) - merit(b) })
	o.Pool, o.Server, o.Store, o.Aliases = own.Pool, own.Server, store, nil
	if len(names) > 1 {
		o.Aliases = slices.DeleteFunc(names, func(name plan.ServerName) bool { return name == own })
	}
	return true
}

// wasInService reports whether the published plan reaches an outage's store by a
// name that the outage did not cover, or has a member that does.
func (t *triage) wasInService(o, was *plan.Outage) bool {
	covered := was.Names()
	return !t.honoured(o) && o.Diversion != nil || slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		_, listed := name.In(t.InForce.Table)
		return listed && !slices.Contains(covered, name)
	})
}

// carryDiversion keeps the diverted keys through an edit that leaves each of them
// on its stand-in. After any other, keepOut renews the choice.
func (t *triage) carryDiversion(o, was *plan.Outage) {
	current, wanted, old := o.Diversion, t.diversion(o), t.InForce.Table.Pool(was.Pool)
	switch {
	case wanted == nil, wanted.Document == current.Document, current.Document != t.Plan.Routing.Source().Digest:
	case t.next.Reshard != nil, plan.Outdated(t.Members) != nil, old == nil, old.Failover == nil:
	case routing.SameStandIns(old, current.Skip, t.table.Pool(o.Pool), wanted.Skip):
		wanted.Generation, wanted.Pool = current.Generation, cmp.Or(current.Pool, was.Pool)
		o.Diversion = wanted
	}
}
