package plan

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A View is a plan compiled for the data path. It is immutable, so event loops
// share it without locks.
type View struct {
	Plan  *Plan
	Table *routing.Table
	// Change is set during a reshard. Table is one of its two.
	Change *routing.Change
}

// Compile builds the view of p. It shares what it can with previous, which may be nil.
func Compile(p *Plan, previous *View) (*View, error) {
	table, err := previous.tableOf(p.Routing, p.Identities)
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
	other, err := previous.tableOf(r.Other, p.Identities)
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
	} else if view.Change, err = r.change(from, to); err != nil {
		return nil, fmt.Errorf("reshard to revision %d: %w", r.To, err)
	}
	return view, nil
}

func (v *View) tableOf(document Document, ids routing.Identities) (*routing.Table, error) {
	table, err := v.parse(document)
	return table.Identify(ids), err
}

// parse reads a document unless v, which may be nil, has its table.
func (v *View) parse(document Document) (*routing.Table, error) {
	switch {
	case v == nil:
	case v.Plan.Routing.Text == document.Text:
		return v.Table, nil
	case v.Change != nil && v.Plan.Reshard.Other.Text == document.Text:
		if v.Table == v.Change.Old {
			return v.Change.New, nil
		}
		return v.Change.Old, nil
	}
	table, err := routing.Parse([]byte(document.Text))
	if err != nil {
		return nil, fmt.Errorf("routing document at revision %d: %w", document.Revision, err)
	}
	return table, nil
}

// Resolve returns the view with a topology filled in.
func (v *View) Resolve(topology routing.Topology) (*View, error) {
	if len(topology) == 0 {
		return v, nil
	}
	if v.Change == nil {
		return &View{Plan: v.Plan, Table: v.Table.Resolve(topology)}, nil
	}
	change, err := v.Plan.Reshard.change(v.Change.Old.Resolve(topology), v.Change.New.Resolve(topology))
	if err != nil {
		return nil, err
	}
	if v.Plan.Reshard.Switched() {
		return &View{Plan: v.Plan, Table: change.New, Change: change}, nil
	}
	return &View{Plan: v.Plan, Table: change.Old, Change: change}, nil
}
