package namespace

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// An edit that adds a pattern hides the plain keys that match it, and one that removes it
// hides the versioned ones. Neither kind hears of writes while it is hidden, so neither
// may ever be seen again. Such an edit takes three plans, with a barrier after each:
//
//	sweep ─▶ hold ─▶ the new document
//
// The sweep deletes what the edit would uncover. The table in force cannot reach those
// keys, so traffic goes on, and none of them is made again. Until the last plan nothing
// has changed for clients, so the leader may give up at any time.

// blocks keeps such an edit waiting for a sweep, and for the servers that it needs.
func blocks(d *feature.Draft, change *diff.Change) bool {
	if len(change.Renamings) == 0 || d.HasPeer {
		return false
	}
	r := current(d)
	return d.Shared || Obstacle(d.Plan, d.Table, change.Renamings) != "" || r != nil && !r.Holding && r.Awaits(d.Members) != ""
}

// current returns the published renaming, unless that is for another document.
func current(d *feature.Draft) *plan.Renaming {
	if r := d.Plan.Renaming; r != nil && r.To == d.Newest.Source() {
		return r
	}
	return nil
}

// Obstacle says why the keys that match the patterns may not all be where a sweep would
// find them, or is empty.
func Obstacle(p *plan.Plan, table *routing.Table, patterns []diff.Renaming) string {
	for _, changed := range patterns {
		pool := table.Pool(changed.Pool)
		for i, server := range pool.Servers {
			if p.Outage(pool.Name, server.Name) != nil || p.Replication.Absence(pool.ServerID(i)) != nil {
				return "namespaces do not change while " + routing.Place{Pool: pool, Server: i}.String() + " is out of service"
			}
		}
		if slices.Contains(p.Replication.Unsynced, pool.Name) {
			return "namespaces do not change while replicas are being refilled"
		}
	}
	return ""
}

func prepare(d *feature.Draft, change *diff.Change) (changed bool) {
	switch r := current(d); {
	case len(change.Renamings) == 0:
		return false
	case d.HasPeer:
		d.Reject("the edit changes namespaces, but another proxy shares these servers, and proxies on routing files " +
			"cannot change a key's name together; use etcd, or stop the others first")
	case r == nil:
		d.Next.Renaming = assigned(d, plan.Renaming{To: d.Newest.Source(), Patterns: change.Renamings})
	case r.Holding:
		return false
	default:
		holding := *r
		holding.Holding, d.Next.Renaming = true, &holding
	}
	return true
}

func assigned(d *feature.Draft, r plan.Renaming) *plan.Renaming {
	r.Sweep, r.Sweeper = d.Nonce, ""
	if able := plan.Sweepers(d.Members); len(able) > 0 {
		r.Sweeper = able[0]
	}
	return &r
}

// advance ends a renaming whose edit is in force or cannot go on, and replaces a sweeper that has left.
func advance(d *feature.Draft) (changed bool) {
	r := d.Next.Renaming
	serving := func(m plan.Member) bool { return m.Fault == "" }
	switch {
	case r == nil || r != d.Plan.Renaming:
		return false
	case r.To != d.Newest.Source() || d.Next.Handled(d.Newest) || d.Next.Routing != d.Plan.Routing || d.Table == nil ||
		Obstacle(d.Next, d.Table, r.Patterns) != "":
		d.Next.Renaming = nil
	case r.Holding && d.BarrierPassed(): // something else keeps the edit waiting, and requests must not wait with it
		released := *r
		released.Holding, d.Next.Renaming = false, &released
	case !r.Holding && slices.ContainsFunc(d.Members, serving) && !slices.ContainsFunc(d.Members, func(m plan.Member) bool { return m.ID == r.Sweeper && serving(m) }):
		d.Next.Renaming = assigned(d, *r)
	default:
		return false
	}
	return true
}
