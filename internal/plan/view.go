package plan

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A View is a plan compiled for the data path. It is immutable, so event loops
// share it without locks.
type View struct {
	Plan  *Plan
	Table *routing.Table
}

// Compile builds the view of p. If previous, which may be nil, has the same
// document, the two share one table.
func Compile(p *Plan, previous *View) (*View, error) {
	if previous != nil && previous.Plan.Routing.Text == p.Routing.Text {
		return &View{Plan: p, Table: previous.Table}, nil
	}
	table, err := routing.Parse([]byte(p.Routing.Text))
	if err != nil {
		return nil, fmt.Errorf("routing document at revision %d: %w", p.Routing.Revision, err)
	}
	return &View{Plan: p, Table: table}, nil
}
