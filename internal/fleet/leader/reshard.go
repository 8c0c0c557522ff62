package leader

import "github.com/cacheproxy/cacheproxy/internal/plan"

// orderAbandon takes up an order to give up the reshard, or says why not.
func orderAbandon(*Input, *plan.Plan) error { return nil }
