package daemon

import (
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/daemon/handover"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
)

// restartOnRequest tries to start a successor at each request, until one has
// taken over or ctx ends. alone means that the plan is only in this process.
func restartOnRequest(ctx context.Context, requests <-chan os.Signal, process *handover.Process, node fleet.Node, alone bool, log *zap.Logger) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-requests:
		}
		log.Info("restarting")
		var err error
		if plan := node.State().Plan; alone && plan != nil && (plan.Reshard != nil || len(plan.Outages) > 0) {
			err = errors.New("a reshard or failover is under way, which without etcd a successor would not know of")
		} else {
			err = process.Restart(ctx)
		}
		if err == nil || ctx.Err() != nil {
			return
		}
		log.Error("restart failed; this process serves on", zap.Error(err))
		process.RestartFailed(err)
	}
}

// retire leaves new clients to the successor. Those already here get a grace
// period, or one accepted a moment ago would be closed before its first request.
func retire(ctx context.Context, grace time.Duration, admin *adminPort, dataPath *proxy.Proxy) {
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	var retiring sync.WaitGroup
	retiring.Go(func() { admin.retire(ctx) })
	dataPath.Retire(ctx)
	retiring.Wait()
}
