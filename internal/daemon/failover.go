package daemon

import (
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/failover"
	"github.com/cacheproxy/cacheproxy/internal/pool"
)

func newFailover(log *zap.Logger) (agents []agent, breakers func(pool.Target) pool.Breaker) {
	a := failover.NewAgent(log)
	return []agent{a}, a.Breaker
}
