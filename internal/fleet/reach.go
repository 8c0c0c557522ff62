package fleet

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxFormerWitnesses bounds the servers that a proxy can still stamp after they have left the table.
const maxFormerWitnesses = 64

// A reach is the servers that a proxy can stamp: those of its plan, and the
// witnesses of earlier ones, which a vanished proxy may still be asking.
type reach struct {
	tables    [3]*routing.Table
	servers   stamp.Servers // replaced, never changed
	witnesses []routing.Location
}

func (f *follower) learn(view *plan.View) {
	f.mu.Lock()
	defer f.mu.Unlock()
	r, tables := &f.reach, [3]*routing.Table{view.Table}
	if view.Change != nil {
		tables[1], tables[2] = view.Change.Old, view.Change.New
	}
	r.witnesses = slices.DeleteFunc(r.witnesses, func(at routing.Location) bool { return slices.Contains(view.Plan.Witnesses, at) })
	r.witnesses = append(r.witnesses[max(0, len(r.witnesses)-maxFormerWitnesses):], view.Plan.Witnesses...)
	if tables == r.tables {
		return
	}
	servers := f.links.To(tables[:]...)
	for _, at := range r.witnesses {
		if servers[at] == nil && r.servers[at] != nil {
			servers[at] = r.servers[at]
		}
	}
	r.tables, r.servers = tables, servers
}

func (f *follower) servers() stamp.Servers {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.reach.servers
}
