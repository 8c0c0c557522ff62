package leader

import (
	"cmp"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A Past is a plan that the fleet has lost, as the servers remember it.
type Past struct {
	*plan.Summary
	Table *routing.Table
	// byPool has the newest summary on each pool's servers.
	byPool map[string]*plan.Summary
}

// NewestPast returns the newest of the pools' summaries, or nil if there is none that it can read.
func NewestPast(byPool map[string]*plan.Summary, known ...Parsed) *Past {
	var past *Past
	for _, pool := range slices.Sorted(maps.Keys(byPool)) {
		if summary := byPool[pool]; past == nil || summary.Supersedes(past.Summary) {
			if table := Parse(summary.Routing, known...).Table; table != nil {
				past = &Past{summary, table.Identify(summary.Identities), byPool}
			}
		}
	}
	return past
}

// Moves reports whether keys would have to move between two tables, or cannot.
func Moves(from, to *routing.Table, homes ...string) bool {
	change, err := diff.Propose(from, to, homes)
	return err != nil || change.Moves()
}

// Resume returns the plan with which to go on from the past towards a document.
// If the keys are not where that has them, the past's document is put in force
// first, which makes an ordinary edit of the other.
func Resume(in *Input, past *Past, wanted Parsed) (*plan.Plan, error) {
	ids := in.Findings.Inspection.Identities
	from, to, homes := past.Table.Identify(ids), wanted.Table.Identify(ids), homesIn(wanted.Table, past.Homes, in.Members)
	if past.Foreign {
		homes = nil // its pools are others, whatever their names
	}
	next := &plan.Plan{Published: in.Now.UTC(), Fleet: past.Fleet, Token: cmp.Or(past.Token, in.Nonce), Routing: wanted.Document, Identities: ids, Leftovers: past.Leftovers, Outages: past.Outages}
	next.Replication = past.Replication
	next.Generation = plan.Generation{Number: 1, Nonce: in.Nonce}
	if in.Plan != nil {
		next.Generation.Number += in.Plan.Generation.Number
	}
	// A proxy may have claimed the epoch after the last that reached the servers.
	next.Epoch = max(past.Epoch, in.Findings.Epoch) + 2

	// An outage must end with all the databases that it began with.
	dropped := func(p *routing.Pool) bool {
		_, _, dropped := to.DroppedDatabase(p.Name)
		return p.Number > 0 && dropped
	}
	moves := Moves(from, to, homes...) || len(past.Outages) > 0 && slices.ContainsFunc(from.Pools, dropped)
	// Keys that change names or forms need an ordinary edit as much as those that change servers.
	moves = moves || !past.Foreign && (len(diff.Renamings(from, to)) > 0 || diff.ChangesCounters(from, to))
	if cause := past.objection(from, to, homes, moves); cause != "" {
		return nil, fmt.Errorf("the servers were last used with another routing document, and %s. "+
			"Start with that document and edit it afterwards, or set reshard: swap to let the keys that change servers start cold", cause)
	}
	if moves {
		next.Routing = past.Routing
	} else {
		change, _ := diff.Propose(from, to, homes) // Moves has seen it succeed
		next.Leftovers = plan.WithLeftovers(next.Leftovers, change.Stores(sheds)...)
	}
	next.Homes = homes
	setFirstLevel(next, Parse(next.Routing, wanted, Parsed{Document: past.Routing, Table: from}).Table, in.Members)
	resumed := *in
	resumed.Plan, resumed.InForce, resumed.Newest = next, Parsed{Document: past.Routing, Table: from}, wanted
	d := resumed.newDraft(feature.Low)
	for _, step := range in.Steps {
		if step.Resume != nil {
			step.Resume(d)
		}
	}
	rememberHomes(d)
	resumed.chooseWitnesses(d)
	return d.Next, nil
}

// objection says why keys cannot be brought to table by way of the past. Whoever
// can write to a server can forge a summary, so it counts only for that server's
// own pools, and can never have a secret sent anywhere new.
func (p *Past) objection(past, table *routing.Table, homes []string, moves bool) string {
	for _, pool := range table.DeclaredPools() {
		switch own := p.byPool[pool.Name]; {
		case own != nil && own.Routing.Text == p.Routing.Text:
		case moves && p.Table.Pool(pool.Name) != nil && !alike(past.Pool(pool.Name), pool, past, table):
			return fmt.Sprintf("no server of pool %q bears that document out", pool.Name)
		case own != nil && !own.Foreign && slices.Contains(homes, pool.Name):
			if earlier := Parse(own.Routing).Table; earlier != nil && Moves(earlier, table.Identify(nil), pool.Name) {
				return fmt.Sprintf("those of pool %q with a third", pool.Name)
			}
		}
	}
	for _, place := range p.Table.DeclaredPlaces() {
		if moves && !table.Admits(place) {
			return fmt.Sprintf("moving its keys takes a login to %s that this one does not give", place)
		}
	}
	return ""
}

// alike reports whether a pool sends every key to the same places in two tables.
func alike(was, is *routing.Pool, from, to *routing.Table) bool {
	standIns := func(p *routing.Pool) string {
		if p.Failover == nil {
			return ""
		}
		return p.Failover.Pool.Name
	}
	change, err := diff.Tables(from, to, []string{is.Name})
	return err == nil && was.Protocol == is.Protocol && !change.Affects(is.Name) && reflect.DeepEqual(was.Mirror, is.Mirror) && standIns(was) == standIns(is)
}
