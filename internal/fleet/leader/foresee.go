package leader

import (
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// Foresee returns the reason that a leader would reject in.Newest on sight, or
// else the change that it would make, which is nil with no table in force. What
// the servers hold can still fail the edit later.
func Foresee(in *Input) (*diff.Change, error) {
	if err := objection(in); err != nil || in.InForce.Table == nil {
		return nil, err
	}
	r := plan.Reshard{Homes: in.homes()}
	return r.Propose(in.InForce.Table, in.Newest.Table)
}
