package daemon

import (
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/pool"
)

func newFailover(*zap.Logger) (agents []agent, breakers func(pool.Target) pool.Breaker) {
	return nil, nil
}
