package plan

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// A View is a plan compiled for the data path. It is immutable, so event loops
// share it without locks.
type View struct {
	Plan  *Plan
	Table *routing.Table
	// Change is set during a reshard. Table is one of its two.
	Change *diff.Change
}

// Compile builds the view of p. It shares what it can with previous, which may be
// nil, and takes a table that it lacks from others if one has it.
func Compile(p *Plan, previous *View, others ...*View) (*View, error) {
	known := append([]*View{previous}, others...)
	table, err := tableOf(p.Routing, p.Identities, known)
	if err != nil {
		return nil, err
	}
	view, r := &View{Plan: p, Table: table}, p.Reshard
	if r == nil {
		return view, nil
	}
	if r.Phase == PhaseMoving {
		return nil, ErrMovingOnAccess
	}
	other, err := tableOf(r.Other, p.Identities, known)
	if err != nil {
		return nil, err
	}
	from, to := table, other
	if r.Switched() {
		from, to = other, table
	}
	if previous != nil && previous.Change != nil && previous.Change.Old == from && previous.Change.New == to &&
		slices.Equal(previous.Plan.Reshard.Homes, r.Homes) {
		view.Change = previous.Change
	} else if view.Change, err = diff.Tables(from, to, r.Homes); err != nil {
		return nil, fmt.Errorf("reshard to revision %d: %w", r.To, err)
	}
	return view, nil
}

func tableOf(document Document, ids routing.Identities, known []*View) (*routing.Table, error) {
	for _, view := range known {
		if table := view.tableOf(document); table != nil {
			return table.Identify(ids), nil
		}
	}
	table, err := routing.Parse([]byte(document.Text))
	if err != nil {
		return nil, fmt.Errorf("routing document at revision %d: %w", document.Revision, err)
	}
	return table.Identify(ids), nil
}

// tableOf returns nil unless v, which may be nil, has the document's table.
func (v *View) tableOf(document Document) *routing.Table {
	switch {
	case v == nil:
	case v.Plan.Routing.Text == document.Text:
		return v.Table
	case v.Change != nil && v.Plan.Reshard.Other.Text == document.Text:
		if v.Table == v.Change.Old {
			return v.Change.New
		}
		return v.Change.Old
	}
	return nil
}

// Resolve returns the view with a topology filled in.
func (v *View) Resolve(topology routing.Topology) (*View, error) {
	if len(topology) == 0 {
		return v, nil
	}
	if v.Change == nil {
		return &View{Plan: v.Plan, Table: v.Table.Resolve(topology)}, nil
	}
	change, err := diff.Tables(v.Change.Old.Resolve(topology), v.Change.New.Resolve(topology), v.Plan.Reshard.Homes)
	if err != nil {
		return nil, err
	}
	if v.Plan.Reshard.Switched() {
		return &View{Plan: v.Plan, Table: change.New, Change: change}, nil
	}
	return &View{Plan: v.Plan, Table: change.Old, Change: change}, nil
}
