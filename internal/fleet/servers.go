package fleet

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxFormerWitnesses bounds the servers that a proxy can still stamp after they have left the table.
const maxFormerWitnesses = 64

// knownServers are those that a proxy can stamp: the servers of its plan, and the
// witnesses of earlier ones, which a vanished proxy may still be asking.
type knownServers struct {
	tables    [3]*routing.Table
	servers   stamp.Servers // replaced, never changed
	witnesses []routing.Location
}

// Learn makes a view's servers known. Adopt does so too.
func (f *Follower) Learn(view *plan.View) {
	f.mu.Lock()
	defer f.mu.Unlock()
	k, tables := &f.known, [3]*routing.Table{view.Table}
	if view.Change != nil {
		tables[1], tables[2] = view.Change.Old, view.Change.New
	}
	k.witnesses = slices.DeleteFunc(k.witnesses, func(at routing.Location) bool { return slices.Contains(view.Plan.Witnesses, at) })
	k.witnesses = append(k.witnesses[max(0, len(k.witnesses)-maxFormerWitnesses):], view.Plan.Witnesses...)
	if tables == k.tables {
		return
	}
	servers := f.Links.To(tables[:]...)
	for _, at := range k.witnesses {
		if servers[at] == nil && k.servers[at] != nil {
			servers[at] = k.servers[at]
		}
	}
	k.tables, k.servers = tables, servers
}

// Servers returns those that this proxy can stamp.
func (f *Follower) Servers() stamp.Servers {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.known.servers
}
