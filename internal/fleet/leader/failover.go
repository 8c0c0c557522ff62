package leader

import "github.com/cacheproxy/cacheproxy/internal/plan"

// failOver takes servers out of service and readmits them.
func failOver(*Input, *plan.Plan) bool { return false }

// orderServer takes up an order about a held server, or says why not.
func orderServer(*Input, *plan.Plan) error { return nil }
