package reshard

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// answer tries the sources that another proxy's sweep takes for dead.
func (a *agent) answer(ctx context.Context, change *diff.Change, poll plan.Poll) plan.ReshardReport {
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
			func() bool { return a.Answers(ctx, pool.TargetAt(node.Old)) },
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

// awaitReturn reports an abandoned source that answers again. Clients use it until
// the switch, so what it holds is then worth copying after all.
func (w *sweeper) awaitReturn(ctx context.Context, source move.Server) {
	for ping(ctx, source.Place) != nil {
		if pause(ctx); ctx.Err() != nil {
			return
		}
	}
	w.update(func(s *Sweep) { s.report.Revived = append(slices.Clip(s.report.Revived), source.Node.Address) })
}

// ping finds a hung server much sooner than a mover does, which has to allow for
// slow commands. It takes a connection of its own.
func ping(ctx context.Context, place routing.Place) error {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	conn, err := move.Connect(ctx, place)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := conn.Ping(ctx); err != nil {
		return fmt.Errorf("no answer: %w", err)
	}
	return nil
}
