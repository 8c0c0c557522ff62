package reshard

import (
	"context"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

func pollOf(view *plan.View) plan.Poll {
	if view == nil || view.Plan.Reshard == nil {
		return plan.Poll{}
	}
	return view.Plan.Reshard.Poll
}

// answer tries the sources that another proxy's sweep takes for dead.
func (a *Agent) answer(ctx context.Context, change *diff.Change, poll plan.Poll) plan.ReshardReport {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	report := plan.ReshardReport{Poll: poll.ID}
	var mu sync.Mutex
	var tries sync.WaitGroup
	for _, node := range change.Nodes {
		if !node.Source || !slices.Contains(poll.Addresses, node.Address) {
			continue
		}
		for _, reaches := range []func() bool{
			func() bool { return ping(ctx, node.Old) == nil },
			func() bool { return a.answers(ctx, pool.TargetOf(node.Old.Pool, node.Old.Server)) },
		} {
			tries.Go(func() {
				if reaches() {
					mu.Lock()
					defer mu.Unlock()
					report.Reached = append(report.Reached, node.Address)
				}
			})
		}
	}
	tries.Wait()
	slices.Sort(report.Reached)
	report.Reached = slices.Compact(report.Reached)
	return report
}

// awaitRevival reports an abandoned source that answers again. Clients use it until
// the switch, so what it holds is then worth copying after all.
func (w *sweeper) awaitRevival(ctx context.Context, source move.Server) {
	for ping(ctx, source.Place) != nil {
		if pause(ctx); ctx.Err() != nil {
			return
		}
	}
	w.tell(func(s *Sweep) { s.report.Revived = append(slices.Clip(s.report.Revived), source.Node.Address) })
}
