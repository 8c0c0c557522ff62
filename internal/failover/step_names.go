package failover

import (
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// relocate gives the outages the names that their stores have in the next table,
// and drops those that have none. It waits for no barrier: no plan may list a
// store that is out under a name that is in service.
func (s *step) relocate() []plan.Outage {
	var before []plan.Outage
	for _, was := range s.Next.Outages {
		if o := was; s.name(&o, s.storeOf(&o)) {
			before, s.out.Outages = append(before, was), append(s.out.Outages, o)
		}
	}
	for i := range s.out.Outages {
		o, was := &s.out.Outages[i], &before[i]
		if s.wasInService(o, was) {
			// Until the barrier, some proxies still use the store by that name.
			backToDown(o)
		} else if o.Diversion != nil {
			s.carryDiversion(o, was)
		}
	}
	return s.out.Outages
}

// storeOf returns the store that an outage is about from now on, or "".
func (s *step) storeOf(o *plan.Outage) routing.ServerID {
	was, listed := o.Name().In(s.Table)
	if !listed {
		return o.Store
	}
	// The fleet may have learned more of the store since, so its ID comes second.
	places, location := s.nextTable.DeclaredPlaces(), was.Pool.Location(was.Server)
	if i := slices.IndexFunc(places, func(p routing.Place) bool { return p.Pool.Location(p.Server) == location }); i >= 0 {
		return places[i].ID()
	}
	if id := was.ID(); len(serversOf(s.nextTable, id)) > 0 {
		return id
	}
	// A store that is down cannot say whether a new address leads to it, or to its
	// replica. Cleaning another store in its place does no harm.
	for _, name := range o.Names() {
		if is, found := name.In(s.nextTable); found && is.Pool.Number == 0 && is.Pool.Protocol == was.Pool.Protocol && len(s.Table.PlacesOf(is.ID())) == 0 {
			return is.ID()
		}
	}
	return ""
}

// name lists a store's names in its outage, and reports whether it has any. The
// outage keeps its own name, unless only another pool can divert.
func (s *step) name(o *plan.Outage, store routing.ServerID) bool {
	var names, further []plan.ServerName
	for _, place := range serversOf(s.nextTable, store) {
		names = append(names, plan.NameOf(place))
		for _, database := range s.nextTable.Databases(place.Pool)[1:] {
			further = append(further, plan.NameOf(routing.Place{Pool: database, Server: place.Server}))
		}
	}
	if len(names) == 0 {
		return false
	}
	merit := func(name plan.ServerName) (merit int) {
		if s.nextTable.Pool(name.Pool).Failover != nil {
			merit += 2
		}
		if name == o.Name() {
			merit++
		}
		return merit
	}
	own := slices.MaxFunc(names, func(a, b plan.ServerName) int { return merit(a) - merit(b) })
	o.Pool, o.Server, o.Store, o.Aliases = own.Pool, own.Server, store, nil
	if names = append(names, further...); len(names) > 1 {
		o.Aliases = slices.DeleteFunc(names, func(name plan.ServerName) bool { return name == own })
	}
	return true
}

// wasInService reports whether the published plan reaches an outage's store by a
// name that the outage did not cover, or has a member that does.
func (s *step) wasInService(o, was *plan.Outage) bool {
	covered := was.Names()
	return !s.honoured(o) && o.Diversion != nil || slices.ContainsFunc(o.Names(), func(name plan.ServerName) bool {
		_, listed := name.In(s.Table)
		return listed && !slices.Contains(covered, name)
	})
}

// carryDiversion keeps the diverted keys through an edit that leaves each of them
// on its stand-in. After any other, keepOut renews the choice.
func (s *step) carryDiversion(o, was *plan.Outage) {
	current, wanted, old := o.Diversion, s.diversion(o), s.Table.Pool(was.Pool)
	switch {
	case wanted == nil, wanted.Document == current.Document, current.Document != s.Plan.Routing.Source().Digest:
	case s.Next.Reshard != nil, !s.Next.Upgraded(), old == nil, old.Failover == nil:
	case routing.SameStandIns(old, current.Skip, s.nextTable.Pool(o.Pool), wanted.Skip):
		wanted.Generation, wanted.Pool = current.Generation, cmp.Or(current.Pool, was.Pool)
		o.Diversion = wanted
	}
}
