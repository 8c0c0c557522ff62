package rollout

import (
	"cmp"
	"context"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// An Outcome is what came of storing a draft.
type Outcome struct {
	Preview
	// Applied is the revision that holds the draft, whether new or not.
	Applied int64 `json:"applied_revision"`
	// Settled is set once a wait has seen the fleet settle.
	Settled bool `json:"settled"`
}

// Pin fails unless the stored document is at the revision that an operator saw.
// What discovery has changed since is no edit.
func Pin(survey fleet.Survey, revision int64) error {
	if stored := survey.Document.Revision; revision < cmp.Or(survey.WrittenAt, stored) || revision > stored {
		return fmt.Errorf("%w: it is at revision %d, not %d, so nothing was written; run plan again", etcd.ErrConflict, stored, revision)
	}
	return nil
}

// Apply stores a draft, unless the stored document has changed since the survey.
func Apply(ctx context.Context, operator *etcd.Operator, survey fleet.Survey, draft Draft) (Outcome, error) {
	preview, err := Compare(survey, draft)
	if err != nil || !preview.Changed {
		return Outcome{Preview: preview, Applied: preview.Revision}, err
	}
	if err := preview.CheckDatabases(ctx); err != nil {
		return Outcome{}, fmt.Errorf("%s: nothing was written: %w", draft.Name, err)
	}
	leaderless := survey.Leader == ""
	if leaderless && leader.Parse(survey.Document).Err == nil && rejection(survey, survey.Document) == nil {
		if err := operator.Record(ctx, survey.Document); err != nil {
			return Outcome{}, err
		}
	}
	stored, err := operator.Replace(ctx, survey.WrittenAt, routing.Written(draft.Text))
	if err != nil {
		return Outcome{}, err
	}
	outcome := Outcome{Preview: preview, Applied: stored.Revision}
	if leaderless {
		outcome.warn("no proxy is running; the first to start takes this document up")
		if err := operator.Record(ctx, stored); err != nil {
			outcome.warn("it is not in the history yet: %v", err)
		}
	}
	return outcome, nil
}

// Document returns the draft as it is stored.
func (o Outcome) Document(draft Draft) plan.Document {
	return plan.Document{Revision: o.Applied, Text: routing.Written(draft.Text)}
}

func (o Outcome) String() string {
	if !o.Changed {
		return fmt.Sprintf("%sAlready stored as revision %d.\n", o.Preview, o.Applied)
	}
	return fmt.Sprintf("%sStored as revision %d.\n", o.Preview, o.Applied)
}
