package leader

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// unanswered reports whether the operator's order is still to be taken up.
func (in *Input) unanswered() bool {
	return in.Order != nil && in.Plan != nil && in.Plan.Receipt.ID != in.Order.ID && in.barrierPassed()
}

// obey answers the order. It has a plan to itself, so that no step undoes it.
func obey(in *Input, next *plan.Plan) {
	var err error
	switch in.Order.Kind {
	case plan.OrderRelease, plan.OrderFlush:
		err = orderServer(in, next)
	case plan.OrderAbandon:
		err = orderAbandon(in, next)
	default:
		err = fmt.Errorf("the leader knows no order %q", in.Order.Kind)
	}
	next.Receipt = plan.Receipt{ID: in.Order.ID}
	if err != nil {
		next.Receipt.Refusal = err.Error()
	}
}
